"""LoRA's two small products. A tile is up to six rows of one adapter, whose matrices are in panels.

Each result is one chain in input order, so the other rows of a step change no bit of it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvengine.backends.cpu.calls import writer
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import helper, share
from kvengine.backends.cpu.launcher import NO_ROWS, Array, Launcher
from kvengine.backends.cpu.memory import as_storage, lane_slots
from kvengine.backends.cpu.simd import address, at, fma, load, prefetch, splat, store
from kvengine.models.ops import LoraParts

_ROWS = 6
_AHEAD = 4096  # Values.


@helper
def _sums(x: Any, panel: Any, depth: int) -> Any:
    """Always for six rows: the chains' latency leaves time for those that a tile lacks."""
    a = b = c = d = e = f = splat(0.0)
    for k in range(depth):
        prefetch(at(panel, k * LANES + _AHEAD))
        weights = load(at(panel, k * LANES))
        a, b = fma(splat(x[0][k]), weights, a), fma(splat(x[1][k]), weights, b)
        c, d = fma(splat(x[2][k]), weights, c), fma(splat(x[3][k]), weights, d)
        e, f = fma(splat(x[4][k]), weights, e), fma(splat(x[5][k]), weights, f)
    return a, b, c, d, e, f


@helper
def _starts(first: Any, rows: Any, stride: int) -> Any:
    """Of six rows. Row 0 stands in for a missing one."""
    return (
        at(first, max(0, rows[0]) * stride), at(first, max(0, rows[1]) * stride),
        at(first, max(0, rows[2]) * stride), at(first, max(0, rows[3]) * stride),
        at(first, max(0, rows[4]) * stride), at(first, max(0, rows[5]) * stride),
    )  # fmt: skip


@helper
def _add(out: Any, row: int, stride: int, sums: Any, count: int, spare: Any) -> None:
    if row < 0:
        return
    target = at(out, row * stride)
    if count >= LANES:
        store(target, load(target) + sums)
        return
    store(spare, sums)
    for lane in range(count):
        target[lane] += spare[lane]


@helper
def _expand(low: Any, rank: int, b: Any, rows: Any, out: Any, stride: int, outputs: int) -> None:
    """`low` is `[row, rank]`, and then has room for a vector."""
    x, spare = _starts(low, (0, 1, 2, 3, 4, 5), rank), at(low, _ROWS * rank)
    for first in range(0, outputs, LANES):
        sums, target, left = _sums(x, at(b, first * rank), rank), at(out, first), outputs - first
        _add(target, rows[0], stride, sums[0], left, spare)
        _add(target, rows[1], stride, sums[1], left, spare)
        _add(target, rows[2], stride, sums[2], left, spare)
        _add(target, rows[3], stride, sums[3], left, spare)
        _add(target, rows[4], stride, sums[4], left, spare)
        _add(target, rows[5], stride, sums[5], left, spare)


def add_products(
    x: Any, token_ids: Any, tiles: Any, spans: Any, values: Any, table: Any, most_rank: int, out: Any,
    part: int, parts: int,
) -> None:  # fmt: skip
    """With `token_ids` in place of `x`, the first product is a look-up."""
    memory = np.zeros(_ROWS * most_rank + LANES, np.float32)
    low = address(memory)
    used = len(tiles)
    while used and tiles[used - 1, 0] < 0:  # So that the threads share the real ones evenly.
        used -= 1
    for item in range(*share(used * len(spans), part, parts)):
        tile, own = divmod(item, len(spans))
        expert, slot = divmod(tiles[tile, 0], len(table))
        rows = at(address(tiles), tile * (1 + _ROWS) + 1)
        index, first_input, inputs = spans[own, 0] + expert, spans[own, 1], spans[own, 2]
        rank, a = table[slot, index, 0], at(address(values), slot * values.shape[1] + table[slot, index, 1])
        if not rank:
            continue
        for first in range(0, rank, LANES):
            panel = at(a, first * inputs)
            if len(token_ids):
                for row in range(_ROWS):
                    store(at(low, row * rank + first), load(at(panel, token_ids[max(0, rows[row])] * LANES)))
            else:
                sums = _sums(_starts(at(address(x), first_input), rows, x.shape[1]), panel, inputs)
                for row in range(_ROWS):
                    store(at(low, row * rank + first), sums[row])
        target = at(address(out), spans[own, 3])
        _expand(low, rank, at(a, rank * inputs), rows, target, out.shape[1], spans[own, 4])
    memory[0] = 0  # Or it would be freed while only the pointer is in use.


def group_pairs(
    token_tiles: Any, tokens: Any, starts: Any, slots: int, tiles: Any, part: int, _: int
) -> None:
    """Fills `tiles` with the pairs of `experts.route`, by expert and adapter."""
    if part:
        return
    slot_of, used = np.full(len(tokens), -1), 0
    for tile in range(len(token_tiles)):
        for row in range(1, 1 + _ROWS):
            if token_tiles[tile, row] >= 0:
                slot_of[token_tiles[tile, row]] = token_tiles[tile, 0]
    for tile in range(len(tiles)):
        for row in range(1 + _ROWS):
            tiles[tile, row] = -1
    latest = np.full(slots, -1)  # Each slot's last tile.
    filled = np.zeros(slots, np.int64)
    for expert in range(len(starts) - 1):
        first_tile = used
        for pair in range(starts[expert], starts[expert + 1]):
            slot = slot_of[tokens[pair]]
            if slot < 0:
                continue
            if latest[slot] < first_tile or filled[slot] == _ROWS:
                tiles[used, 0], latest[slot], filled[slot] = slot + expert * slots, used, 0
                used += 1
            filled[slot] += 1
            tiles[latest[slot], filled[slot]] = pair


_NO_IDS = np.empty(0, np.int64)


class PackedLora:
    tile_rows = _ROWS

    def __init__(self, values: Tensor, table: Tensor, launcher: Launcher) -> None:
        self._pool, self._launcher = (as_storage(values), table.numpy()), launcher
        self._kernel = writer(add_products, values.dtype)
        self._lanes = torch.from_numpy(np.argsort(lane_slots(values.dtype)))

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix.view(-1, LANES, matrix.shape[1])[:, self._lanes].mT.flatten()

    def add(self, out: Array, x: Array, tiles: Array, parts: LoraParts[Array]) -> None:
        inputs = (NO_ROWS, x) if parts.looks_up else (x, _NO_IDS)
        self._launcher.call(self._kernel, *inputs, tiles, parts.spans, *self._pool, parts.most_rank, out)
