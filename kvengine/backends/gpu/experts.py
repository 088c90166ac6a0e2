"""A mixture of experts, with no result read by the host. A *pair* is a token and one of its experts.

Grids depend only on the number of tokens: programs find their own work, or end at once. So a step
can be captured in a graph. As in `matmul`, a token's result is the same bits in any batch.
"""

import triton
import triton.language as tl

from kvengine.backends.gpu.codes import load_weights


@triton.jit
def route(
    scores, picks, weights,
    TOTAL: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISE: tl.constexpr,
):  # fmt: skip
    """One token's experts and their weights, best first."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own = tl.load(scores + token * TOTAL + experts, experts < TOTAL, -float("inf")).to(tl.float32)
    odds = tl.exp(own - tl.max(own))
    # A padding token's scores may be NaN, and it must still pick distinct experts that exist.
    odds = tl.where(odds >= 0, odds, 0.0)
    left, place = tl.where(experts < TOTAL, odds, -1.0), tl.full((PADDED,), -1, tl.int32)
    for choice in range(CHOSEN):
        is_best = experts == tl.min(tl.where(left == tl.max(left), experts, PADDED))
        left, place = tl.where(is_best, -1.0, left), tl.where(is_best, choice, place)
    is_chosen = place >= 0
    whole = tl.sum(tl.where(is_chosen, odds, 0.0)) if RENORMALISE else tl.sum(odds)
    tl.store(picks + token * CHOSEN + place, experts, is_chosen)
    tl.store(weights + token * CHOSEN + place, odds / tl.maximum(whole, 1.0), is_chosen)


@triton.jit(do_not_specialize=["tokens"])
def list_pairs(picks, lists, counts, tokens, CHOSEN: tl.constexpr, RUN: tl.constexpr):
    """One expert's pairs, into its row of `lists[expert, token]`."""
    expert, found = tl.program_id(0), 0
    for first in range(0, tokens * CHOSEN, RUN):
        pairs = first + tl.arange(0, RUN)
        is_own = tl.load(picks + pairs, pairs < tokens * CHOSEN, -1) == expert
        tl.store(lists + expert * tokens + found + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        found += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["tokens"])
def multiply_groups(
    x, weight, scales, out, lists, counts, tokens, outputs, inputs, KIND: tl.constexpr, GROUP: tl.constexpr,
    TOTAL: tl.constexpr, PADDED: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`out[pair] = x[pair // PAIRS_PER_ROW] @ weight[expert].T`, for a tile of one expert's pairs."""
    experts = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(counts + experts, experts < TOTAL, 0), ROWS)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(is_before.to(tl.int32))
    if expert < TOTAL:
        places = (tl.program_id(1) - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_live = places < tl.load(counts + expert)
        pair = tl.load(lists + expert * tokens + places, is_live, 0).to(tl.int64)[:, None]
        column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
        lefts = x + pair // PAIRS_PER_ROW * inputs
        own, exists = expert.to(tl.int64) * outputs + column, column < outputs
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, inputs, DEPTH):
            k = first + tl.arange(0, DEPTH)
            left = tl.load(lefts + k[None, :], is_live[:, None] & (k[None, :] < inputs), 0.0)
            right = load_weights(weight, scales, own, exists, first, inputs, left.dtype, KIND, GROUP, DEPTH)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + pair * outputs + column[None, :], sums, is_live[:, None] & exists[None, :])


@triton.jit
def combine(results, weights, out, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        total += tl.load(weights + pair) * result
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
