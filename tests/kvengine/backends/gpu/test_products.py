"""Every candidate for a matrix or a mixture against the oracle."""

import numpy as np
import pytest
import torch

from kvengine.backends.gpu import activations, matrix
from kvengine.backends.gpu.activations import Activations
from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.stack import Stack
from kvengine.backends.oracle.backend import TorchBackend, rounded_to_fp8
from kvengine.batch import tiles_by_slot
from kvengine.models.ops import ExpertLora, LoraParts
from kvengine.models.parts import SILU, Experts
from kvengine.quantization.matrices import fp8_rows, quantise
from tests.support.gpu import (
    DEVICE,
    HALF,
    ORACLE,
    TOLERANCES,
    assert_close,
    assert_rows_close,
    each_dtype,
    moved,
    needs_fp8,
    poisoned,
    random,
    stored,
)
from tests.support.models import HAS_GPU

FP8_ORACLE = TorchBackend(fp8_activations=True)


def backend(dtype, *, fp8=False):
    return TritonBackend(DEVICE, dtype, deterministic=False, fp8_activations=fp8)


def results_of(operation, size, *inputs):
    return {one.name: one.run(operation, *inputs) for one in operation.candidates(size)}


@poisoned
@each_dtype
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (70, 133, 100), (600, 70, 40)])
def test_a_product_of_floats(dtype, rows, outputs, inputs):
    x, weight = random(rows, inputs, dtype=dtype), random(outputs, inputs, dtype=dtype) / inputs**0.5
    for bias in (None, random(outputs, dtype=dtype)):
        own, expected = backend(dtype).matrix(weight, bias), ORACLE.matrix(weight, bias).multiply(x.float())
        for result in results_of(own, rows, Activations(*moved(x))).values():
            assert_close(result, expected, dtype)


@poisoned
@each_dtype
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group"),
    [(1, 1, 1, 0), (130, 70, 100, 0), (3, 44, 300, 96), (20, 16, 384, 128)],
)
def test_a_product_with_quantised_weights(dtype, kind, rows, outputs, inputs, group):
    x, bias = random(rows, inputs, dtype=dtype), random(outputs, dtype=dtype)
    weight = stored(random(outputs, inputs, dtype=dtype) / inputs**0.5, kind, group)
    own, expected = backend(dtype).matrix(weight, bias), ORACLE.matrix(weight, bias).multiply(x.float())
    for result in results_of(own, rows, prepared := Activations(*moved(x))).values():
        assert_close(result, expected, dtype)
    assert_close(own.oracle(*moved(torch.arange(rows)), prepared), expected, dtype)
    if kind == "int8" and not group:
        assert torch.equal(own.look_up(*moved(torch.arange(outputs))).cpu(), weight.float())


@poisoned
@needs_fp8
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group"),
    [(1, 1, 1, 0), (70, 80, 96, 0), (3, 44, 300, 96), (18, 32, 384, 128)],
)
def test_a_product_on_fp8_tensor_cores(rows, outputs, inputs, group):
    x, bias = (
        random(rows, inputs, dtype=HALF) * torch.logspace(-2, 1, rows)[:, None],
        random(outputs, dtype=HALF),
    )
    weight = stored(random(outputs, inputs, dtype=HALF) / inputs**0.5, "fp8", group)
    own, expected = backend(HALF, fp8=True).matrix(weight, bias), FP8_ORACLE.matrix(weight, bias).multiply(x)
    prepared = Activations(*moved(*fp8_rows(x)))
    for one in own.candidates(rows):
        if HAS_GPU or one.name != "_scaled_mm":
            assert_close(one.run(own, prepared), expected, HALF)
    assert_close(own.oracle(*moved(torch.arange(rows)), prepared), expected, HALF)


@poisoned
@needs_fp8
@pytest.mark.parametrize("width", [1, 72, 2100])
def test_fp8_is_written_by_the_norm_and_the_activation(width):
    def assert_rounded(got, exact):
        own, expected = got.widened(torch.float32).cpu(), rounded_to_fp8(exact)
        # A value near the middle of two codes may take either.
        assert torch.isclose(own, expected, atol=0, rtol=1e-4).float().mean() > 0.99
        torch.testing.assert_close(own, expected, atol=1e-3, rtol=0.13)

    residual, update, gate_up = (
        random(3, n * width, dtype=torch.float32) * m for n, m in ((1, 1), (1, 3), (2, 4))
    )
    weight, residual[1] = torch.logspace(-6, 0, width), -update[1]  # Down to subnormal codes; a row of zeros.
    normed = activations.normed(*moved(residual, update, weight), 1e-5, HALF, fp8=True)
    assert_rounded(normed, ORACLE.add_rms_norm(residual, update, weight, 1e-5))
    assert_rounded(activations.activated(*moved(gate_up), SILU, fp8=True), ORACLE.activate(gate_up, SILU))
    assert_rounded(activations.quantised(*moved(gate_up)), gate_up)


@poisoned
@pytest.mark.parametrize(
    ("kind", "fp8"), [(None, False), ("int4", False), pytest.param("fp8", True, marks=needs_fp8)]
)
def test_split_k_adds_every_part_and_can_run_again(monkeypatch, kind, fp8):
    monkeypatch.setattr(matrix, "_LEAST_INPUTS", 64)
    x, bias = random(5, 600, dtype=HALF), random(70, dtype=HALF)
    weight = stored(random(70, 600, dtype=HALF) / 25, kind)
    own = backend(HALF, fp8=fp8).matrix(weight, bias)
    expected = TorchBackend(fp8_activations=fp8).matrix(weight, bias).multiply(x.float())
    prepared = Activations(*moved(*(fp8_rows(x.float()) if fp8 else [x])))
    split = [one for one in own.candidates(5) if ", split-K" in one.name]
    assert {one.name[-1] for one in split} == set("248")
    for one in split:  # They share their counters.
        assert_close(one.run(own, prepared), expected, HALF)


@poisoned
def test_a_large_matrix_is_widened_in_slabs(monkeypatch):
    monkeypatch.setattr(matrix, "_SLAB_VALUES", 256 * 40)
    x, weight = random(128, 40, dtype=HALF), quantise(random(600, 40, dtype=HALF) / 6, "int4")
    own, expected = backend(HALF).matrix(weight, None), ORACLE.matrix(weight, None).multiply(x.float())
    [widening] = (one for one in own.candidates(128) if "cuBLAS" in one.name)
    assert_close(widening.run(own, prepared := Activations(*moved(x))), expected, HALF)
    assert_close(own.oracle(*moved(torch.arange(128)), prepared), expected, HALF)


def test_int4_is_stored_as_a_tensor_cores_threads_hold_it():
    weight = quantise(random(16, 256, dtype=torch.float32), "int4")
    (stack := Stack(1, weight, torch.bfloat16, DEVICE.torch)).put(0, weight)
    for block, run, thread, word in torch.cartesian_prod(*map(torch.arange, stack.values.shape[1:])).tolist():
        first = 128 * run + 32 * word + 2 * (thread % 4)
        codes = [int(weight.codes[8 * block + thread // 4, first + k]) for k in (0, 8, 16, 24, 1, 9, 17, 25)]
        packed = int(stack.values[0, block, run, thread, word]) % 2**32
        assert packed == sum(code << 4 * place for place, code in enumerate(codes))
    if HAS_GPU:
        pairs = weight.codes[:, ::2] << 4 | weight.codes[:, 1::2]
        assert torch.equal(stack.values[0], torch._convert_weight_to_int4pack(*moved(pairs), 8))


@pytest.mark.parametrize(
    ("kind", "group", "name"),
    [("fp8", 0, "_scaled_mm"), ("fp8", 128, "_scaled_mm"), ("int4", 128, "_weight_int4pack_mm")],
)
def test_torchs_gpu_products_accept_the_shapes_that_they_are_given(kind, group, name):
    """All that can be checked without a GPU."""
    ops = backend(torch.bfloat16, fp8=True)
    ops.dtype = torch.bfloat16
    own = ops.matrix(stored(random(256, 384, dtype=torch.float32), kind, group), None)
    if not (found := [one for one in own.candidates(5) if one.name == name]):
        pytest.skip("this GPU does not have it")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        result = found[0].run(own, *own.random_inputs(5))
    assert (result.shape, result.dtype) == ((5, 256), torch.bfloat16)


def mixture_case(dtype, tokens, total, chosen, renormalise, kind, group=0, width=70, size=20):
    x, scores = random(tokens, width, dtype=dtype), random(tokens, total, dtype=dtype).round()  # With ties.
    pairs = zip(
        random(total, 2 * size, width, dtype=dtype) / 8,
        random(total, width, size, dtype=dtype) / 5,
        strict=True,
    )
    weights = [[stored(one, kind, group) for one in pair] for pair in pairs]
    return Experts(total, chosen, size, renormalise, ()), weights, x, scores


@poisoned
@each_dtype
@pytest.mark.parametrize(
    "case",
    [(1, 11, 3, False, None), (9, 1, 1, True, None), (24, 3, 2, True, None), (5, 3, 2, True, "int4")],
    ids=str,
)
def test_a_mixture_of_experts(monkeypatch, dtype, case):
    monkeypatch.setattr("kvengine.backends.gpu.mixture._COMBINED_COLUMNS", 64)
    experts, weights, x, scores = mixture_case(dtype, *case)
    own, expected = (
        backend(dtype).mixture(experts, weights),
        ORACLE.mixture(experts, weights).mix(x.float(), scores.float()),
    )
    # As in a graph, where the padding after the tokens may hold anything.
    padded = moved(*(torch.cat([one, torch.full_like(one[:1], torch.nan)]) for one in (x, scores)))
    for result in results_of(own, len(x) + 1, *padded).values():
        assert_close(result[:-1], expected, dtype)
    assert_close(own.oracle(*moved(torch.arange(len(x))), *padded), expected, dtype)


@poisoned
@needs_fp8
@pytest.mark.parametrize("group", [0, 32])
def test_experts_on_fp8_tensor_cores(group):
    experts, weights, x, scores = mixture_case(HALF, 3, 3, 2, True, "fp8", group, size=64)
    own = backend(HALF, fp8=True).mixture(experts, weights)
    expected = FP8_ORACLE.mixture(experts, weights).mix(x.float(), scores.float())
    results = results_of(own, 3, *moved(x, scores))
    assert any("fused sum" in name for name in results)
    for name, result in results.items():
        assert_rows_close(result, expected, own.tolerance if HAS_GPU else 0.015, name)


@poisoned
def test_experts_by_torchs_grouped_product():
    experts, weights, x, scores = mixture_case(HALF, 9, 5, 2, False, None, width=64, size=24)
    scores[:, 1] = -9  # An expert with no token.
    expected = ORACLE.mixture(experts, weights).mix(x.float(), scores.float())
    result = backend(HALF).mixture(experts, weights)._grouped_mm(*moved(x, scores))
    assert_rows_close(result, expected, TOLERANCES[HALF])


@poisoned
@pytest.mark.parametrize("kind", [None, pytest.param("fp8", marks=[needs_fp8, pytest.mark.long])])
def test_every_candidate_for_experts_adds_their_adapters(monkeypatch, kind):
    """One adapter has enough pairs for several tiles, and for several runs of an expert's list."""
    monkeypatch.setattr("kvengine.backends.gpu.lora._PAIRS_AT_ONCE", 16)
    slots, rank, width = np.array([1] * 22 + [-1, 0] * 2), 16, 64
    experts, weights, x, scores = mixture_case(HALF, len(slots), 2, 2, True, kind, width=width, size=width)
    sizes = [3 * rank * width] * 2 + [2 * rank * width] * 2
    table = torch.tensor([[[rank, sum(sizes[:part])] for part in range(4)]] * 2)
    values, tiles = (torch.randn(2, sum(sizes)) / 8).to(HALF), torch.tensor(tiles_by_slot(slots, 16)).int()
    spans = torch.tensor([[[0, 0, width, 0, 2 * width]], [[2, 0, width, 0, width]]]).int()

    def adapters(ops, values, table, tiles, spans):
        parts = [LoraParts(one, width, int(one[0, 4]), rank, 16, False) for one in spans]
        return ExpertLora(ops.lora_kernels(values, table), 2, tiles, *parts)

    oracle, ops = FP8_ORACLE if kind else ORACLE, backend(HALF, fp8=bool(kind))
    inputs = x.float(), scores.float(), adapters(oracle, values, table, tiles, spans)
    expected, plain = (oracle.mixture(experts, weights).mix(*inputs[:count]) for count in (3, 2))
    assert (expected - plain).norm() > 0.5 * plain.norm()
    own = ops.mixture(experts, weights)
    inputs = *moved(x, scores), adapters(ops, *moved(values, table, tiles, spans))
    results = results_of(own, len(x), *inputs) | ({} if kind else {"torch": own._grouped_mm(*inputs)})
    for name, result in results.items():
        assert_rows_close(result, expected, own.tolerance, name)
