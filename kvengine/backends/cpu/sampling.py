"""Picks one token per row of logits, with no sort and no random state."""

from typing import Any

import numpy as np

from kvengine.backends.cpu.elementwise import exponentiate
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import helper, share
from kvengine.backends.cpu.simd import address, at, lane_sum, load, splat, where_at_least

_BITS_OF_ONE = 0x3F800000


@helper
def _amount_above(weights: Any, floor: Any, count: bool) -> Any:
    """The number, or else the sum, of the weights that are at least `floor`."""
    totals, zero, one = splat(0.0), splat(0.0), splat(1.0)
    for i in range(0, len(weights), LANES):
        values = load(at(address(weights), i))
        totals = totals + where_at_least(values, splat(floor), one if count else values, zero)
    return lane_sum(totals)


@helper
def _highest_floor(weights: Any, needed: float, count: bool) -> Any:
    """Bisects over the bit patterns of floats in [0, 1], which sort as the floats do."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _amount_above(weights, np.int32(middle).view(np.float32), count) >= needed:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@helper
def _most_likely(logits: Any) -> int:
    best, peak = 0, -np.inf
    for token in range(len(logits)):
        if logits[token] > peak:
            best, peak = token, logits[token]
    return best


@helper
def _draw(
    logits: Any, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> tuple[int, float]:
    """Also gives the least logit that the filters kept."""
    vocabulary = len(logits)
    weights = np.empty((vocabulary + LANES - 1) & -LANES, np.float32)
    for token in range(len(weights)):
        weights[token] = logits[token] if token < vocabulary else -np.inf
    exponentiate(address(weights), 0, len(weights), 1 / temperature)

    floor = _highest_floor(weights, top_k, True) if top_k else np.float32(0)
    if top_p < 1:
        floor = max(floor, _highest_floor(weights, top_p * _amount_above(weights, floor, False), False))
    floor = max(floor, np.float32(min_p))

    total, cutoff = 0.0, np.inf
    for token in range(vocabulary):
        total += weights[token] if weights[token] >= floor else 0.0
        cutoff = min(cutoff, logits[token] if weights[token] >= floor else np.inf)
    passed = 0.0
    for token in range(vocabulary):
        passed += weights[token] if weights[token] >= floor else 0.0
        if passed > uniform * total:
            return token, cutoff
    return 0, cutoff  # Only logits that hold no finite number get here.


def sample(logits: Any, draws: Any, out: Any, cutoffs: Any, part: int, parts: int) -> None:
    """A row of `draws` is a `Draw`'s fields."""
    for row in range(*share(len(logits), part, parts)):
        if draws[row, 0] == 0:
            out[row], cutoffs[row] = _most_likely(logits[row]), -np.inf
        else:
            out[row], cutoffs[row] = _draw(
                logits[row], draws[row, 0], draws[row, 1], draws[row, 2], draws[row, 3], draws[row, 4]
            )
