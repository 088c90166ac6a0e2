"""Programs that know nothing of kvrelay's Python package."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.cluster import seeded, two_workers
from tests.support.processes import output_of, program

ROOT = Path(__file__).parents[3]
FRESH_CLIENT = """
import sys, grpc
from kvrelay.v1 import inference_pb2 as pb, inference_pb2_grpc as stubs

stub = stubs.InferenceServiceStub(grpc.insecure_channel(sys.argv[1]))
sampling = pb.SamplingParams(max_tokens=9, seed=1, ignore_eos=True)
request = pb.GenerateStreamRequest(prompts=[pb.Prompt(text="Hello")], sampling=sampling)
print([token for response in stub.GenerateStream(request) for token in response.completion.token_ids])
"""


@pytest.fixture(scope="module")
async def cluster(tiny):
    async with two_workers(tiny, max_model_len=64) as cluster:
        yield cluster


async def test_grpcurl_by_reflection(cluster):
    grpcurl = (program("grpcurl"), "-plaintext")
    services = (await output_of(*grpcurl, cluster.address, "list")).split()
    assert {"kvrelay.v1.InferenceService", "grpc.health.v1.Health"} < set(services)
    messages = [{"role": "user", "content": "hi"}]
    sampling = {"max_tokens": 9, "seed": 1, "ignore_eos": True, "n": 2}
    request = json.dumps({"prompts": [{"chat": {"messages": messages}}], "sampling": sampling})
    output = await output_of(*grpcurl, "-d", request, cluster.address, "kvrelay.v1.InferenceService/Generate")
    expected = await cluster.client.generate_many([messages], seeded(9, n=2))
    assert [one["token_ids"] for one in json.loads(output)["completions"]] == [
        one.token_ids for one in expected
    ]


async def test_stubs_generated_afresh(cluster, tmp_path):
    python, proto = program(ROOT / ".venv-protoc/bin/python"), ROOT / "proto"
    outputs = (f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    await output_of(
        python, "-m", "grpc_tools.protoc", f"-I{proto}", *outputs, proto / "kvrelay/v1/inference.proto"
    )
    output = await output_of(python, "-c", FRESH_CLIENT, cluster.address, cwd=tmp_path, env={})
    assert json.loads(output) == (await cluster.client.generate("Hello", seeded(9))).token_ids


@pytest.mark.long
async def test_schemathesis_finds_no_server_error(cluster, tmp_path):
    spec = (await cluster.http.get("/openapi.json")).json()
    for schema in spec["components"]["schemas"].values():
        schema.get("properties", {}).pop(
            "model", None
        )  # A random one is refused before anything else is read.
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "spec.json", "--url", cluster.url]
    options = ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "25", "--seed", "1"]
    operations = sum(map(len, spec["paths"].values()))
    assert f"Tested: {operations}\n" in await output_of(
        *command, *options, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}
    )
