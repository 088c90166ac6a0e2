"""Carries out a `Draw` for each row of logits, with no sort and nothing read by the host."""

import triton
import triton.language as tl

BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _weights(row, first, peak, sharpness, floor, VOCABULARY: tl.constexpr, RUN: tl.constexpr):
    """Unnormalised probabilities of a run of tokens, zero where they are below `floor`."""
    tokens = first + tl.arange(0, RUN)
    logits = tl.load(row + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    weights = tl.exp((logits - peak) * sharpness)
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _amount_above(
    row, peak, sharpness, floor, COUNT: tl.constexpr, VOCABULARY: tl.constexpr, RUN: tl.constexpr
):
    totals = tl.zeros((RUN,), tl.float32)
    for first in range(0, VOCABULARY, RUN):
        weights = _weights(row, first, peak, sharpness, floor, VOCABULARY, RUN)
        if COUNT:
            weights = (weights > 0).to(tl.float32)
        totals += weights
    return tl.sum(totals)


@triton.jit
def _highest_floor(
    row, peak, sharpness, needed, COUNT: tl.constexpr, VOCABULARY: tl.constexpr, RUN: tl.constexpr
):
    """Bisects over the bit patterns of floats in [0, 1], which sort as the floats do."""
    low, high = tl.full((), 0, tl.int32), tl.full((), BITS_OF_ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        floor = middle.to(tl.float32, bitcast=True)
        enough = _amount_above(row, peak, sharpness, floor, COUNT, VOCABULARY, RUN) >= needed
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _least_kept(row, peak, sharpness, floor, VOCABULARY: tl.constexpr, RUN: tl.constexpr):
    least = tl.full((RUN,), float("inf"), tl.float32)
    for first in range(0, VOCABULARY, RUN):
        is_kept = _weights(row, first, peak, sharpness, floor, VOCABULARY, RUN) > 0
        least = tl.minimum(
            least, tl.load(row + first + tl.arange(0, RUN), is_kept, float("inf")).to(tl.float32)
        )
    return tl.min(least)


@triton.jit
def apply_masks(logits, rows, masks, VOCABULARY: tl.constexpr, RUN: tl.constexpr):
    """Writes -inf over each token whose bit is clear. It reads no logit."""
    index, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    words = tl.load(masks + index * ((VOCABULARY + 31) // 32) + tokens // 32, tokens < VOCABULARY, -1)
    row = logits + tl.load(rows + index) * VOCABULARY
    tl.store(row + tokens, float("-inf"), (words >> (tokens % 32)) & 1 == 0)


@triton.jit
def sample(logits, draws, out, cutoffs, VOCABULARY: tl.constexpr, RUN: tl.constexpr):
    """`cutoffs` gets the least logit that each row's filters kept."""
    index = tl.program_id(0).to(tl.int64)
    row, draw = logits + index * VOCABULARY, draws + index * 5
    temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2)
    min_p, uniform = tl.load(draw + 3), tl.load(draw + 4)

    lanes = tl.arange(0, RUN)
    peaks, peak_tokens = tl.full((RUN,), float("-inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for first in range(0, VOCABULARY, RUN):
        values = tl.load(row + first + lanes, first + lanes < VOCABULARY, float("-inf")).to(tl.float32)
        peak_tokens = tl.where(values > peaks, first + lanes, peak_tokens)
        peaks = tl.where(values > peaks, values, peaks)
    peak = tl.max(peaks)
    choice = tl.min(tl.where(peaks == peak, peak_tokens, VOCABULARY - 1))
    cutoff = tl.full((), float("-inf"), tl.float32)

    if temperature > 0:
        sharpness, floor = 1 / temperature, tl.full((), 0, tl.float32)
        if top_k > 0:
            floor = _highest_floor(row, peak, sharpness, top_k, True, VOCABULARY, RUN)
        if top_p < 1:
            needed = top_p * _amount_above(row, peak, sharpness, floor, False, VOCABULARY, RUN)
            floor = tl.maximum(floor, _highest_floor(row, peak, sharpness, needed, False, VOCABULARY, RUN))
        floor = tl.maximum(floor, min_p)
        if floor > 0:
            cutoff = _least_kept(row, peak, sharpness, floor, VOCABULARY, RUN)

        # The last kept token that starts at or before the target, so rounding cannot miss them all.
        remaining = uniform * _amount_above(row, peak, sharpness, floor, False, VOCABULARY, RUN)
        for first in range(0, VOCABULARY, RUN):
            if remaining >= 0:
                weights = _weights(row, first, peak, sharpness, floor, VOCABULARY, RUN)
                reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= remaining)
                last = tl.max(tl.where(reached, first + lanes, -1))
                choice = tl.where(last >= 0, last, choice)
                remaining -= tl.sum(weights)
    tl.store(out + index, choice)
    tl.store(cutoffs + index, cutoff)
