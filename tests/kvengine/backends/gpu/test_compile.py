import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.variants import long

OF_EVERY_MODEL = {
    "add_rms_norm",
    "multiply",
    "rotate_and_store",
    "copy_tokens",
    "attend",
    "merge_splits",
    "apply_masks",
    "sample",
}
OF_EXPERTS = {"route", "multiply_gate_up", "multiply_down", "combine"}
# An A100 allows 163 KiB, but the other cards that run sm_80 code allow 99.
SHARED_MEMORY_KIB = {80: 99, 89: 99, 90: 227}
# Weights are named by their kind and the inputs to a scale.
FIRST_CANDIDATES = [
    ("llama-3-8b", 1, 90, "int4/32", "int8"),
]
FURTHER_SHAPES = [
    ("qwen3-30b-a3b", 2, 90, "fp8/128", "fp8"),
    ("llama-3-70b", 4, 80, "none", "bfloat16"),
    ("llama-3-8b", 1, 90, "fp8", "bfloat16"),
]
ALL_CANDIDATES = [
    (shape, 1, capability, weights, "bfloat16")
    for shape in ("llama-3-8b", "qwen3-30b-a3b")
    for capability in (80, 90)
    for weights in ("none", "fp8", "fp8/128", "int4/128")
] + [("llama-3-8b", 1, 89, "fp8", "fp8"), ("llama-3-8b", 1, 80, "int8", "int8")]


def compiled(shape, tp_size, capability, *choices):
    arguments = map(str, (shape, tp_size, capability, SHARED_MEMORY_KIB[capability], *choices))
    command = [sys.executable, "-m", "tests.kvengine.backends.gpu.compile_kernels", *arguments]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[4], env=env, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("shape", "tp_size", "capability", "weights", "kv", "candidates"),
    [(*one, "first") for one in FIRST_CANDIDATES]
    + [long(*one, "first") for one in FURTHER_SHAPES]
    + [long(*one, "all") for one in ALL_CANDIDATES],
)
def test_every_launch_compiles_in_bf16_and_none_waits_for_a_request(
    shape, tp_size, capability, weights, kv, candidates
):
    kernels = compiled(shape, tp_size, capability, weights, kv, candidates)
    has_fp8, has_experts = weights.startswith("fp8") and capability >= 89, "a3b" in shape
    expected = OF_EVERY_MODEL | (OF_EXPERTS if has_experts else {"gate"})
    expected |= {"quantise"} if has_fp8 else set()
    expected |= {"widen"} if candidates == "all" and weights != "none" else set()
    assert {kernel["name"] for kernel in kernels} == expected
    products = {name for name in expected if name.startswith("multiply")}
    assert {kernel["name"] for kernel in kernels if kernel["takes_fp8"]} == (products if has_fp8 else set())
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= SHARED_MEMORY_KIB[capability] << 10, kernel
        uses_tensor_cores = kernel["name"] in products | {"attend"}
        assert kernel["products"] == ["fp8" if kernel["takes_fp8"] else "16 bits"] * uses_tensor_cores, kernel
        assert not kernel["while_serving"], kernel


# Two layers of each, with transformers' default sizes, which are those of published models.
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_moe_text": (
        {"layer_types": ["linear_attention", "full_attention"], "num_experts": 16},
        {"convolve", "delta_rule"},
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, {"convolve"}),
    "gemma4_text": (
        _WINDOWED | {"final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 4096},
        {"soft_cap", "add"},
    ),
    "gpt_oss": (_WINDOWED | {"num_local_experts": 8}, OF_EXPERTS),
    "deepseek_v3": (
        {"first_k_dense_replace": 0, "n_routed_experts": 32, "moe_intermediate_size": 256},
        {"store_latent", "multiply_heads"},
    ),
    "minimax_m2": ({"num_local_experts": 8}, {"sum_squares", "normalise"}),
    "ministral3": ({}, {"rotate_and_store"}),
}


@pytest.mark.long
@pytest.mark.parametrize(("capability", "kv"), [(80, "bfloat16"), (90, "fp8")])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_other_families_compile(tmp_path, model_type, capability, kv):
    config, names = FAMILIES[model_type]
    config = config | {
        "model_type": model_type,
        "num_hidden_layers": 2,
        "vocab_size": 4096,
        "pad_token_id": 0,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    kernels = compiled(tmp_path, 2, capability, "none", kv, "first")
    assert names <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[capability] << 10, kernel
        assert not kernel["while_serving"], kernel


@pytest.mark.long
@pytest.mark.parametrize("shape", ["llama-3-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize(("capability", "weights", "rank"), [(90, "fp8", 16), (80, "none", 64)])
def test_loras_kernels_compile_for_tensor_cores_before_any_request(shape, capability, weights, rank):
    kernels = compiled(shape, 1, capability, weights, "bfloat16", "first", rank)
    assert {one["name"] for one in kernels if one["products"] == ["16 bits"]} >= {"shrink", "expand"}
    assert ("group_pairs" in {one["name"] for one in kernels}) == ("a3b" in shape)
    assert not [
        one for one in kernels if one["while_serving"] or one["shared"] > SHARED_MEMORY_KIB[capability] << 10
    ]
