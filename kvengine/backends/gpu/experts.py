"""A mixture of experts, with no result read by the host. A *pair* is a token and one of its experts.

Grids depend only on the number of tokens: programs find their own work, or end at once. So a step
can be captured in a graph. A token's result is the same bits in any batch.
"""

import triton
import triton.language as tl

from kvengine.backends.gpu.elementwise import gated, quantise
from kvengine.backends.gpu.weight_tiles import count_arrival, sum_products


@triton.jit
def _in_best_groups(merits, experts, TOTAL: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Whether each expert's group is among those with the best two."""
    kept, own = tl.zeros(experts.shape, tl.int32), tl.zeros(experts.shape, tl.float32)
    group = experts // (TOTAL // GROUPS)
    for index in tl.static_range(GROUPS):
        members = tl.where(group == index, merits, -float("inf"))
        pair = tl.max(members) + tl.max(tl.where(experts == tl.argmax(members, 0), -float("inf"), members))
        own = tl.where(group == index, pair, own)
    for index in tl.static_range(GROUPS):
        other = tl.max(tl.where(group == index, own, -float("inf")))
        kept += ((other > own) | ((other == own) & (index < group))).to(tl.int32)
    return kept < KEPT


@triton.jit(do_not_specialize=["tokens"])
def route(
    scores, bias, gains, weights, lists, counts, tokens, x, codes, x_scales, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, TOTAL: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """Weighs one token's experts, best first, and adds its pairs to their rows of `lists[expert, token]`.

    `counts` must start at zero. Given `x_scales`, it also writes the token's `x` as FP8 `codes`.
    """
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    own = tl.load(scores + token * TOTAL + experts, experts < TOTAL, -float("inf")).to(tl.float32)
    odds = tl.sigmoid(own) if SIGMOID else tl.exp(own - tl.max(own))
    # A padding token's scores may be NaN, and it must still pick distinct experts that exist.
    odds = tl.where(odds >= 0, odds, 0.0)
    left = odds if bias is None else odds + tl.load(bias + experts, experts < TOTAL, 0.0)
    left, choice = tl.where(experts < TOTAL, left, -float("inf")), tl.full((PADDED,), -1, tl.int32)
    if KEPT < GROUPS:
        left = tl.where(_in_best_groups(left, experts, TOTAL, GROUPS, KEPT), left, -float("inf"))
    for rank in range(CHOSEN):
        is_best = experts == tl.argmax(left, 0)
        left, choice = tl.where(is_best, -float("inf"), left), tl.where(is_best, rank, choice)
    is_chosen, pairs = choice >= 0, token * CHOSEN + choice
    whole = tl.sum(tl.where(is_chosen, odds, 0.0)) if RENORMALISE else tl.sum(odds)
    if not SIGMOID:
        odds /= tl.maximum(whole, 1.0)
    elif RENORMALISE:
        odds /= whole + 1e-20
    tl.store(
        weights + pairs, odds if gains is None else odds * tl.load(gains + experts, is_chosen, 0.0), is_chosen
    )
    place = tl.atomic_add(counts + experts, 1, is_chosen, sem="relaxed")
    tl.store(lists + experts * tokens + place, pairs, is_chosen)
    if x_scales is not None:
        quantise(x, codes, x_scales, WIDTH, COLUMNS)


@triton.jit
def _own_tile(counts, TOTAL: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, which is `TOTAL` or more if it has none, and its places in that one's list."""
    experts = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(counts + experts, experts < TOTAL, 0), ROWS)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(1)
    first = (tl.program_id(1) - tl.sum(tl.where(is_before, tiles, 0))) * ROWS
    return tl.sum(is_before.to(tl.int64)), first + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["tokens"])
def multiply_gate_up(
    x, x_scales, weight, weight_stride, scales, scale_stride, out, lists, counts, tokens, size, inputs,
    bias, lora,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr, BARE: tl.constexpr,
    TOTAL: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`out[pair]` is its gated up projection, for a tile of one expert's pairs.

    `lora[pair]` is what its adapter adds to the product. For a token with none it is 0, which changes no bit.
    """
    expert, places = _own_tile(counts, TOTAL, PADDED, ROWS)
    if expert >= TOTAL:
        return
    is_live = places < tl.load(counts + expert)
    pair = tl.load(lists + expert * tokens + places, is_live, 0)
    # Gate and up alternate in runs of 8 outputs, which puts a value's two halves in one thread.
    first, index = tl.program_id(0) * (COLUMNS // 2), tl.arange(0, COLUMNS)
    columns = (first + index // 16 * 8 + index % 8) % size + index // 8 % 2 * size
    sums = sum_products(
        x, x_scales, pair // CHOSEN, is_live, weight + expert * weight_stride,
        scales + expert * scale_stride if KIND is not None else scales, columns, 0, inputs, 2 * size, inputs,
        KIND, GROUP, DEPTH,
    )  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + expert * 2 * size + columns)[:, None]
    if lora is not None:
        sums += tl.load(lora + pair.to(tl.int64)[None, :] * 2 * size + columns[:, None])
    gate, up = tl.split(tl.permute(tl.reshape(sums, (COLUMNS // 16, 2, 8, ROWS)), (0, 2, 3, 1)))
    column = first + tl.arange(0, COLUMNS // 2)[:, None]
    hidden = tl.reshape(gated(gate, up, SLOPE, CUBIC, LIMIT, OFFSET, BARE), (COLUMNS // 2, ROWS))
    tl.store(out + pair.to(tl.int64)[None, :] * size + column, hidden, is_live[None, :] & (column < size))


@triton.jit(do_not_specialize=["tokens"])
def multiply_down(
    x, x_scales, weight, weight_stride, scales, scale_stride, results, lists, counts, tokens, outputs, inputs,
    bias, lora, weights, arrivals, out, TOTAL: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Fills `results[pair]`. Given zeros in `arrivals[token, tile]`, a token's last program also combines."""
    expert, places = _own_tile(counts, TOTAL, PADDED, ROWS)
    if expert >= TOTAL:
        return
    is_live = places < tl.load(counts + expert)
    pair = tl.load(lists + expert * tokens + places, is_live, 0).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = sum_products(
        x, x_scales, pair, is_live, weight + expert * weight_stride,
        scales + expert * scale_stride if KIND is not None else scales, column % outputs, 0, inputs, outputs,
        inputs, KIND, GROUP, DEPTH,
    )  # fmt: skip
    if bias is not None:
        sums += tl.load(bias + expert * outputs + column % outputs)[:, None]
    column = column[:, None]
    if lora is not None:
        sums += tl.load(lora + pair[None, :] * outputs + column % outputs)
    tl.store(results + pair[None, :] * outputs + column, sums, is_live[None, :] & (column < outputs))
    if arrivals is not None:
        token = pair // CHOSEN
        before = count_arrival(arrivals + token * tl.num_programs(0) + tl.program_id(0), is_live)
        is_last = is_live & (before == CHOSEN - 1)
        _combine(results, None, weights, out, token[None, :], is_last[None, :], column, outputs, CHOSEN)


@triton.jit
def _combine(results, places, weights, out, token, is_live, column, width, CHOSEN: tl.constexpr):
    """A token's results are added best expert first. `places[pair]` is its row, if not its own."""
    live = is_live & (column < width)
    total = tl.zeros(live.shape, tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        row = pair if places is None else tl.load(places + pair)
        result = tl.load(results + row * width + column, live, 0.0, cache_modifier=".cg").to(tl.float32)
        total = tl.fma(tl.broadcast_to(tl.load(weights + pair, is_live, 0.0), live.shape), result, total)
    tl.store(out + token * width + column, total, live)


@triton.jit
def combine(results, places, weights, out, width, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    _combine(results, places, weights, out, token, token >= 0, column, width, CHOSEN)
