"""The small operations between matrix products. Each works on one row at a time."""

from typing import Any

import numpy as np

from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import helper, share
from kvengine.backends.cpu.simd import (
    address,
    at,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    nearest_integer,
    power_of_two,
    splat,
    store,
    where_at_least,
)

# Flushing smaller results to zero keeps subnormal numbers, which are slow, out of later products.
_EXP_FLOOR = -64.0
_EXP_CEILING = 88.0
_LOG2_E = float(np.log2(np.e))
# ln 2 in two parts; the first has few enough bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = float(np.log(2)) - _LN2_HIGH
_TAYLOR = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


@helper
def exp(x: Any) -> Any:
    """e^x as 2^n * e^r with |r| <= ln(2) / 2, to about one unit in the last place."""
    bounded = maximum(x, splat(_EXP_FLOOR))
    bounded = where_at_least(bounded, splat(_EXP_CEILING), splat(_EXP_CEILING), bounded)
    n = nearest_integer(bounded * splat(_LOG2_E))
    r = fma(n, splat(-_LN2_LOW), fma(n, splat(-_LN2_HIGH), bounded))
    series = splat(1 / 5040)
    for coefficient in _TAYLOR:
        series = fma(series, r, splat(coefficient))
    return where_at_least(x, splat(_EXP_FLOOR), series * power_of_two(n), splat(0.0))


@helper
def exponentiate(values: Any, start: int, end: int, scale: float) -> Any:
    """Replaces values with `exp((value - max) * scale)` and returns their sum.

    The bounds are multiples of 16, so an index always joins the sum in the same lane, and
    widening the bounds over masked values changes no bit of it.
    """
    peaks = splat(-np.inf)
    for i in range(start, end, LANES):
        peaks = maximum(load(at(values, i)), peaks)
    peak, totals = splat(lane_max(peaks)), splat(0.0)
    for i in range(start, end, LANES):
        weights = exp((load(at(values, i)) - peak) * splat(scale))
        store(at(values, i), weights)
        totals = totals + weights
    return lane_sum(totals)


@helper
def largest_size(x: Any, width: int) -> Any:
    whole = width - width % LANES
    peaks = splat(0.0)
    for i in range(0, whole, LANES):
        values = load(at(x, i))
        peaks = maximum(maximum(values, splat(0.0) - values), peaks)
    peak = lane_max(peaks)
    for i in range(whole, width):
        peak = max(peak, abs(x[i]))
    return peak


@helper
def rms_norm_row(x: Any, weight: Any, out: Any, width: int, epsilon: float) -> None:
    whole = width - width % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        values = load(at(x, i))
        squares = fma(values, values, squares)
    total = lane_sum(squares)
    for i in range(whole, width):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / width + epsilon))
    for i in range(width):
        out[i] = x[i] * scale * weight[i]


@helper
def _add_row(total: Any, update: Any, width: int) -> None:
    for i in range(width):
        total[i] += update[i]


def add_rms_norm(
    residual: Any, update: Any, weight: Any, epsilon: float, out: Any, part: int, parts: int
) -> None:
    """`residual += update; out = rms_norm(residual) * weight`. `update` may be empty."""
    rows, width = residual.shape
    for row in range(*share(rows, part, parts)):
        start = row * width
        total = at(address(residual), start)
        if update.size:
            _add_row(total, at(address(update), start), width)
        rms_norm_row(total, address(weight), at(address(out), start), width, epsilon)


@helper
def _silu_multiply_row(gate: Any, up: Any, out: Any, width: int) -> None:
    for start in range(0, width, LANES):
        i = min(start, width - LANES)  # A ragged last vector overlaps the one before.
        gates = load(at(gate, i))
        store(at(out, i), gates / (splat(1.0) + exp(splat(0.0) - gates)) * load(at(up, i)))


def silu_multiply(gate_up: Any, out: Any, part: int, parts: int) -> None:
    """`out = silu(gate) * up`, where a row of `gate_up` is the gate and then up, each >= 16 wide."""
    rows, width = out.shape
    for row in range(*share(rows, part, parts)):
        start = row * width
        gate = at(address(gate_up), 2 * start)
        _silu_multiply_row(gate, at(gate, width), at(address(out), start), width)


def take_rows(x: Any, rows: Any, out: Any, part: int, parts: int) -> None:
    for row in range(*share(len(out), part, parts)):
        source, target = x[rows[row]], out[row]
        for i in range(len(target)):
            target[i] = source[i]


def take_columns(x: Any, columns: Any, out: Any, part: int, parts: int) -> None:
    for row in range(*share(len(out), part, parts)):
        for i in range(len(columns)):
            out[row, i] = x[row, columns[i]] if columns[i] < x.shape[1] else 0
