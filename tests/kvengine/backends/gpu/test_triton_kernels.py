"""The Triton kernels against the oracle: on a GPU if there is one, otherwise in the interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvengine.backends.gpu import attention_trials, tiler
from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.tiler import AttentionShape, Tiler, Tiling
from kvengine.backends.oracle.attention import from_rows
from kvengine.models.parts import SILU, Attention
from kvengine.models.spec import KV_PEAKS, CacheGroup, Rope
from kvengine.plan import Chunk, Draw
from tests.support.gpu import (
    DEVICE,
    HALF,
    ORACLE,
    TOLERANCES,
    assert_close,
    begin_step,
    each_dtype,
    long_if_interpreted,
    moved,
    poisoned,
    random,
)
from tests.support.kv import assert_copies_in_wire_order, read_kv, write_kv
from tests.support.models import HAS_GPU
from tests.support.variants import crossed


@poisoned
@each_dtype
@pytest.mark.parametrize("width", [1, 72, 2100])
def test_norm_and_activation(dtype, width):
    ops = TritonBackend(DEVICE, dtype, deterministic=False)
    residual, weight = random(3, width, dtype=torch.float32), random(width, dtype=torch.float32)
    for update in (None, random(3, width, dtype=dtype).flip(0)):
        on_device = moved(residual, update, weight)
        assert_close(
            ops.add_rms_norm(*on_device, 1e-5), ORACLE.add_rms_norm(residual, update, weight, 1e-5), dtype
        )
        assert torch.equal(on_device[0].cpu(), residual)
    gate_up = 4 * random(3, 2 * width, dtype=dtype)
    assert_close(ops.activate(*moved(gate_up), SILU), ORACLE.activate(gate_up.float(), SILU), dtype)


def shaped(heads, kv_heads, head_size, window=None, layers=1):
    frequencies = tuple((1e4 ** -(torch.arange(0, head_size, 2) / head_size)).tolist())
    mixer = Attention(
        heads=heads, kv_heads=kv_heads, head_size=head_size, rotary_size=head_size, window=window
    )
    return CacheGroup(mixer, layers, Rope(frequencies), 1e-6)


def attend(cache, plan, block_size, qkv, norms, window=None, sinks=None):
    if begin_step(cache, plan, block_size):
        qkv, norms, sinks = moved(qkv, norms, sinks)
    return cache.attend(0, cache.rotate_and_store(0, qkv, norms), window, sinks)


SHAPES = [
    (1, 1, 8, 5, None, False),
    (9, 3, 64, 16, None, False),
    (4, 1, 128, 32, 70, True),
    (20, 1, 24, 16, 3, True),
]
# In the interpreter each shape runs once, and so does each pair of the other two.
_ONCE_EACH = list(zip(SHAPES, (torch.float32, HALF) * 2, (False, False, True, True), strict=True))


@poisoned
@pytest.mark.parametrize(
    ("shape", "dtype", "deterministic"),
    crossed(SHAPES, TOLERANCES, (False, True), quick=None if HAS_GPU else _ONCE_EACH),
    ids=str,
)
def test_rotation_storage_and_attention(shape, dtype, deterministic):
    heads, kv_heads, head_size, block_size, window, normed = shape
    spec = shaped(heads, kv_heads, head_size, window)
    cache = TritonBackend(DEVICE, dtype, deterministic=deterministic).cache(spec, dtype, block_size, 200)
    oracle = ORACLE.cache(spec, dtype, block_size, 200)
    tables = np.random.default_rng(0).permutation(200).reshape(4, 50).tolist()
    norms = 1 + random(2, head_size, dtype=torch.float32) / 4 if normed else None
    # A ragged prefill; prefill on a cached prefix beside decode; one decode, split along its context.
    for step in (
        [(0, 0, 140), (1, 0, 1), (2, 0, 17)],
        [(0, 140, 1), (2, 17, 50), (1, 1, 1), (3, 0, 2)],
        [(0, 141, 1)],
    ):
        plan = [Chunk("", position, [0] * count, tables[table], ()) for table, position, count in step]
        qkv = random(sum(map(len, plan)), (heads + 2 * kv_heads) * head_size, dtype=dtype)
        got = attend(cache, plan, block_size, qkv, norms, window)
        assert_close(got, attend(oracle, plan, block_size, qkv.float(), norms, window), dtype)
    stored = [read_kv(store, tables[0], cache.geometry.whole(range(142))) for store in (cache, oracle)]
    got, expected = (torch.frombuffer(bytearray(data), dtype=dtype).float() for data in stored)
    assert_close(got, expected, dtype)


def splitting_cache(spec, processors, segment, parts=None):
    cache = TritonBackend(DEVICE, HALF, deterministic=False).cache(spec, HALF, 16, 40)
    tilings = Tiling(64 if segment else 16, 32, 4, 2, segment), Tiling(64, 32, 4, 2, segment)
    cache.tiler = Tiler(AttentionShape.of(spec.mixer), *tilings, processors)
    cache.tiler.max_parts = parts or cache.tiler.max_parts
    return cache


# Two prompts; then a short chunk on a long prefix, beside a stream with draft tokens; then two streams.
SPLIT_STEPS = [(0, 0, 200), (1, 0, 70)], [(0, 200, 70), (1, 70, 3)], [(0, 270, 1), (1, 73, 1)]


def attend_in_steps(cache, spec):
    tables, results = [list(range(39, 15, -1)), list(range(16))], []
    for step in SPLIT_STEPS:
        plan = [Chunk("", position, [0] * count, tables[table], ()) for table, position, count in step]
        qkv = random(sum(map(len, plan)), (spec.mixer.heads + 2) * spec.mixer.head_size, dtype=HALF)
        qkv, sinks = qkv if hasattr(cache, "tiler") else qkv.float(), torch.full((spec.mixer.heads,), 3.0)
        results.append(attend(cache, plan, 16, qkv, None, spec.mixer.window, sinks))
    return torch.cat(results)


@poisoned
@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.long), 100])
def test_long_contexts_are_split_among_programs(monkeypatch, window):
    monkeypatch.setattr(tiler, "_LEAST_PROMPT_KEYS", 32)
    spec = shaped(1, 1, 16, window)
    cache = splitting_cache(spec, 6, 0)
    decode, merges, prefill = cache.tiler.cut(np.array([(0, 70, 200, 0), (70, 3, 70, 24)]))
    assert len(merges) == 73
    assert set(decode[:, 1]) == {3}  # Draft tokens share their reads of the KV.
    assert len(prefill) > 2
    assert_close(attend_in_steps(cache, spec), attend_in_steps(ORACLE.cache(spec, HALF, 16, 40), spec), HALF)


@poisoned
@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.long), 100])
def test_splits_at_fixed_positions_change_no_bit(window):
    spec = shaped(1, 1, 16, window)
    whole = attend_in_steps(splitting_cache(spec, 0, 64), spec)
    assert_close(whole, attend_in_steps(ORACLE.cache(spec, HALF, 16, 40), spec), HALF)
    for processors, parts in ((1, None), (3, 300)):
        cache = splitting_cache(spec, processors, 64, parts)
        assert len(cache.tiler.cut(np.array([(0, 1, 270, 0)]))[1]) == 1
        assert torch.equal(attend_in_steps(cache, spec), whole)


@given(
    st.lists(st.tuples(st.integers(1, 99), st.integers(0, 200_000)), min_size=1, max_size=40), st.booleans()
)
def test_tiles_cover_each_token_within_a_graphs_room(spans, deterministic):
    spec, (counts, positions) = shaped(32, 8, 128), np.array(spans).T
    tilings = (Tiling(rows, 64, 4, 2, 1024 * deterministic) for rows in (16, 128))
    cutter = Tiler(AttentionShape.of(spec.mixer), *tilings, 132)
    decode, merges, prefill = cutter.cut(
        np.column_stack([counts.cumsum() - counts, counts, positions, 0 * counts])
    )
    tiles = np.concatenate([decode, prefill]).tolist()
    firsts = [(row, count, splits) for row, count, _, split, splits, _ in tiles if not split]
    assert sorted(row + i for row, count, _ in firsts for i in range(count)) == list(range(counts.sum()))
    assert sorted(merges[:, 0]) == sorted(row + i for row, count, n in firsts for i in range(count) if n > 1)
    for own in (decode, prefill):
        assert len(own) <= (own[:, 3] == 0).sum() + cutter.spare_tiles
    of_row = np.concatenate([position + np.arange(count) for count, position in spans])
    parts = [
        first + stride * index
        for row, first, stride, splits in merges.tolist()
        for index in range(of_row[row] // 1024 + 1 if deterministic else splits)
    ]
    assert len(set(parts)) == len(parts)
    assert max(parts, default=0) < cutter.max_parts


@pytest.mark.parametrize("segment", [0, 1024])
@pytest.mark.parametrize(("count", "position"), [(128, 32_000), (256, 32_000), (64, 100_000)])
def test_every_tile_of_a_short_chunk_on_a_long_prefix_is_split(segment, count, position):
    cutter = Tiler(
        AttentionShape.of(shaped(32, 8, 128).mixer),
        *(Tiling(rows, 64, 4, 2, segment) for rows in (16, 128)),
        132,
    )
    assert cutter.cut(np.array([(0, count, position, 0)]))[2][:, 4].min() >= 4


@poisoned
@pytest.mark.parametrize("deterministic", [False, long_if_interpreted(True)])
def test_every_tiling_of_attention_passes_its_trial(monkeypatch, deterministic):
    monkeypatch.setattr(attention_trials, "STREAMS", [(140, 2), (9, 1)])
    monkeypatch.setattr(attention_trials, "PROMPT", [(130, 3)])
    monkeypatch.setattr(attention_trials, "SEGMENT", 128)
    ops, checked = TritonBackend(DEVICE, HALF, deterministic=deterministic), []

    def check_all(trial, size):
        inputs, rows = trial.random_inputs(size), torch.tensor([0, 1, 2])
        for one in (candidates := trial.candidates(size)):
            assert_close(one.run(trial, *inputs)[rows], trial.oracle(rows, *inputs).cpu(), HALF)
        checked.append(len(candidates))
        return one

    ops.tuner.best = check_all
    ops.cache(shaped(3, 1, 16), torch.int8, 16, 1)
    assert min(checked) > 3


@poisoned
@each_dtype
@pytest.mark.parametrize("kv_dtype", KV_PEAKS, ids=str)
def test_attention_over_8_bit_kv(dtype, kv_dtype):
    spec, blocks = shaped(6, 3, 24), [3, 0, 9, 4, 7, 1, 2, 8, 5]
    cache = TritonBackend(DEVICE, dtype, deterministic=False).cache(spec, kv_dtype, 16, 10)
    oracle = ORACLE.cache(spec, kv_dtype, 16, 10)
    for position, count in ((0, 40), (40, 1)):
        plan, qkv = [Chunk("", position, [0] * count, blocks, ())], random(count, 12 * 24, dtype=dtype)
        qkv[0, -24:] = torch.logspace(-7, 0, 24)  # Down to fp8's subnormal numbers, and past them.
        got, region = attend(cache, plan, 16, qkv, None), cache.geometry.whole(range(position + count))
        begin_step(oracle, plan, 16)
        queries = oracle.rotate_and_store(0, qkv.float(), None)
        own, expected = (
            from_rows(torch.tensor(list(read_kv(one, blocks, region))).byte().view(-1, 28), kv_dtype)
            for one in (cache, oracle)
        )
        # A value near the middle of two codes may take either.
        assert torch.isclose(own, expected, atol=0, rtol=1e-4).float().mean() > 0.998
        write_kv(oracle, blocks, region, read_kv(cache, blocks, region))
        assert_close(got, oracle.attend(0, queries), dtype)


@poisoned
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_any_region_is_copied_in_wire_order(dtype):
    spec = shaped(2, 2, 12, layers=2)
    assert_copies_in_wire_order(TritonBackend(DEVICE, dtype, deterministic=False).cache(spec, dtype, 24, 10))


def test_blocks_past_two_to_the_31_values_are_reached():
    """Nothing touches the rest of the pool, so on a CPU it takes no memory."""
    spec, dtype, last = shaped(2, 2, 64), torch.float16, 2**31 // (2 * 2 * 16 * 64) + 5
    cache = TritonBackend(DEVICE, dtype, deterministic=False).cache(spec, dtype, 16, last + 1)
    qkv, region = random(9, 6 * 64, dtype=dtype), cache.geometry.whole(range(9))
    far, near = (attend(cache, [Chunk("", 0, [0] * 9, [block], ())], 16, qkv, None) for block in (last, 0))
    assert torch.equal(far, near)
    write_kv(cache, [last - 1], region, read_kv(cache, [last], region))
    assert read_kv(cache, [last - 1], region) == read_kv(cache, [0], region)


@pytest.mark.parametrize("vocabulary", [37, 8192 + 70])
def test_sampling(vocabulary):
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.5, 5, 1, 0), (2, 0, 0.6, 0), (1, 0, 1, 0.2), (1.5, 9, 0.8, 0.1)]
    filters += [(1, 99999, 1e-9, 0), (100, 2, 1, 0)]
    draws = [Draw(*values, uniform) for values in filters for uniform in (0, 0.37, 0.9)]
    logits = 4 * random(len(draws), vocabulary, dtype=torch.float32)
    logits[:, ::7] = -torch.inf
    logits[0, [3, vocabulary - 2]] = 99  # The first of a tie wins.
    out = torch.full((len(draws),), -1, dtype=torch.int32, device=DEVICE.torch)
    cutoffs = TritonBackend(DEVICE, torch.float32, deterministic=False).sample(
        *moved(logits, torch.tensor(draws)), out
    )
    tokens, least = ORACLE.sample(logits, draws)
    assert out.tolist() == tokens
    filtered = [row for row, one in enumerate(draws) if one.top_k or one.top_p < 1 or one.min_p]
    assert cutoffs[filtered].tolist() == least[filtered].tolist()
