import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    "add_rms_norm",
    "silu_multiply",
    "multiply",
    "rotate_and_store",
    "copy_tokens",
    "attend",
    "merge_splits",
    "sample",
}
OF_EXPERTS = {"route", "list_pairs", "multiply_groups", "combine"}
# An A100 allows 163 KiB, but the other cards that run sm_80 code allow 99.
SHARED_MEMORY_KIB = {80: 99, 90: 227}


@pytest.mark.parametrize(
    ("shape", "width", "capability", "weights", "kv"),
    [
        ("llama-3-8b", 1, 80, "none", "bfloat16"),
        ("llama-3-8b", 1, 90, "int4", "int8"),
        ("llama-3-70b", 4, 90, "none", "bfloat16"),
        ("qwen3-30b-a3b", 2, 80, "fp8", "fp8"),
    ],
)
def test_every_launch_compiles_in_bf16_and_none_waits_for_a_request(shape, width, capability, weights, kv):
    command = [sys.executable, "-m", "tests.kvengine.gpu.compile_kernels", shape, str(width), str(capability)]
    command += [str(SHARED_MEMORY_KIB[capability]), weights, kv]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=env, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS | (OF_EXPERTS if "a3b" in shape else set())
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= SHARED_MEMORY_KIB[capability] << 10, kernel
        assert kernel["mma"] == (kernel["name"] in ("attend", "multiply", "multiply_groups")), kernel
        assert not kernel["while_serving"], kernel
