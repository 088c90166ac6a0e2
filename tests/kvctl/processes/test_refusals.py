"""What cannot start ends with one clear line and a non-zero exit."""

import json
import os
import re
import socket
import sys

import pytest

from tests.support.hub import mock_hub
from tests.support.processes import FREE_PORTS, run
from tests.support.variants import long

ONE_WORKER = [*FREE_PORTS, "--prefill-workers", 0]  # Each takes seconds to start, and one refusal is enough.


def assert_refused(result, message):
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert re.match(f"error: .*{message}", line)
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("some/gated", "is gated.*HF_TOKEN"),
        ("some/unknown", "neither a folder nor a model on the hub"),
        ("./no/such/folder", "neither a folder nor a model on the hub"),
    ],
)
def test_a_model_that_cannot_be_had(tmp_path, model, message):
    with mock_hub(tmp_path) as hub:
        assert_refused(run("serve", model, *FREE_PORTS, env=hub.env), message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel, which is not supported.*llama"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported"),
        ({"model_type": "llama"}, "no model.safetensors"),
        ([], "cannot read .*config.json"),
    ],
)
def test_a_folder_that_cannot_be_served(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(run("serve", tmp_path, *FREE_PORTS), message)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port(tiny, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert_refused(
            run("serve", tiny, *FREE_PORTS, flag, port), f"{port}: Address already in use; change {flag}"
        )


def test_too_little_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "intermediate_size": 10**9}))
    assert_refused(run("serve", tmp_path, *ONE_WORKER, "--load-format", "dummy"), "too little memory")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--device", "cuda"], "sees 0 GPUs"), long(["--kv-transport", "nccl"], "NCCL needs GPUs.*use auto")],
)
def test_what_needs_a_gpu(tiny, flags, message):
    assert_refused(run("serve", tiny, *ONE_WORKER, *flags, env={"CUDA_VISIBLE_DEVICES": ""}), message)


@pytest.mark.long
def test_a_transfer_library_that_is_not_installed(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['nixl'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run("serve", tiny, *ONE_WORKER, "--kv-transport", "nixl", env={"PYTHONPATH": path})
    assert_refused(result, r"NIXL is not installed .* pip install '.\[nixl\]'.* or use auto")


def test_a_width_that_does_not_divide_the_heads(tiny):
    result = run("serve", tiny, *FREE_PORTS, "--decode-tensor-parallel-size", 3)
    assert_refused(result, "size of 3 does not divide.*these would work: 1, 2, 6")


def test_far_too_many_workers(tiny):
    assert_refused(
        run("serve", tiny, *FREE_PORTS, "--decode-workers", 10**5), "too little memory.*fewer workers"
    )


def test_no_router_to_talk_to():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert_refused(
            run("generate", "Hi", "--address", f"127.0.0.1:{unused.getsockname()[1]}"), "kvrelay serve"
        )
