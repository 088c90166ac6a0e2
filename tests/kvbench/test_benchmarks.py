import json

import pytest

from kvbench.figures import Figure
from kvbench.gpu_check import Part, check
from kvbench.kernels import _work
from kvbench.shapes import model_folder
from kvengine.models.spec import read_config, spec_of
from kvengine.plan import GREEDY, Chunk
from tests.support.processes import run


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [("llama-3-8b", 8_030_261_248), ("qwen3-8b", 8_190_735_360), ("smollm2-135m", 134_515_008)],
)
def test_shapes_have_the_published_sizes(shape, parameters):
    with model_folder(shape) as folder:
        assert spec_of(read_config(folder)).parameters == parameters


def test_the_floor_counts_each_weight_and_the_context_once():
    with model_folder("smollm2-135m") as folder:
        spec = spec_of(read_config(folder))
    size, flops = _work(spec, [Chunk("", 999, [0], [], (GREEDY,))] * 2, 2, 23_040)
    assert size == 2 * 134_515_008 + 2 * 1000 * 23_040
    assert flops == 2 * (2 * 134_515_008 + 30 * 4 * 576 * 1000)


def test_bench_kernels_reports_steps_and_transports():
    result = run("bench", "kernels", "tiny", "--device", "cpu", "--batch", 3, "--context", 40, "--json")
    scores = {figure["name"]: figure["score"] for figure in map(json.loads, result.stdout.splitlines())}
    assert scores.pop("nccl transport") is None
    steps, transports = (
        ["decode 3 x 40", "the same, with top-p", "prefill 120"],
        [f"{name} transport" for name in ("grpc", "ipc", "gloo")],
    )
    assert list(scores) == ["memory bandwidth", "matrix rate", *steps, *transports]
    assert all(score > 0 for score in scores.values())


def test_gpu_check_goes_on_past_failures_and_shows_misses(capsys):
    slow = json.dumps(Figure("decode 1", "9 ms", "", 1.4)._asdict())
    parts = [
        Part("crashes", ["-c", "raise SystemExit('no luck')"], 60),
        Part("hangs", ["-c", "import signal; signal.pause()"], 1),
        Part("optional", ["-c", "raise SystemExit('one GPU')"], 60, may_fail=True),
        Part("measures", ["-c", f"print({slow!r})"], 60),
    ]
    assert not check(parts)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "crashes FAILED no luck",
        "hangs FAILED stopped after 1 s",
        "optional not possible here one GPU",
        "measures decode 1 9 ms MISSED: at most 1.35 x",
    ]
    assert check(parts[2:])


def test_bench_router_streams_on_both_apis_and_watches_memory(tiny):
    result = run("bench", "router", tiny, "--streams", 4, "--requests", 20, "--json")
    scores = {figure["name"]: figure["score"] for figure in map(json.loads, result.stdout.splitlines())}
    assert list(scores)[:3] == ["HTTP, 4 streams", "gRPC, 4 streams", "memory after 4 requests"]
    assert all(score > 0 for score in scores.values())
