"""Products on a CPU: with a matrix, or with one layer's experts."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from kvengine.backends.cpu import elementwise
from kvengine.backends.cpu import experts as kernels
from kvengine.backends.cpu.calls import writer
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.launcher import Array, Launcher
from kvengine.backends.cpu.lora import group_pairs
from kvengine.backends.cpu.memory import Arena, vectors
from kvengine.backends.cpu.panels import panels_for
from kvengine.models.ops import ExpertExtras, ExpertLora, ExpertWeights
from kvengine.models.parts import Activation, Experts
from kvengine.quantization.matrices import Weight


def take_rows(launcher: Launcher, x: Array, rows: Array) -> Array:
    out = launcher.empty(len(rows), x.shape[1])
    launcher.call(writer(elementwise.take_rows), x, rows, out)
    return out


def take_columns(launcher: Launcher, x: Array, columns: Array) -> Array:
    out = launcher.empty(len(x), len(columns))
    launcher.call(writer(elementwise.take_columns), x, columns, out)
    return out


@cache
def _span_of_all(rows: int) -> Array:
    return np.array([0, rows], np.int64)


class PackedMatrix:
    def __init__(self, like: Weight, arena: Arena, launcher: Launcher, count: int = 1) -> None:
        """It is blank until weights are `put` in it."""
        self._panels, self._launcher = panels_for(count, like, arena, launcher), launcher
        self._bias = np.zeros((count, vectors(len(like)) * LANES), np.float32)
        self._unpadded = np.arange(len(like)) if len(like) % LANES else None

    def put(self, weight: Weight, bias: torch.Tensor | None, index: int = 0) -> None:
        self._panels.put(index, weight)
        if bias is not None:
            self._bias[index, : len(weight)] = bias.float().numpy()

    def multiply(self, x: Array, starts: Array | None = None) -> Array:
        """Where there are several, the rows from `starts[i]` take matrix i."""
        out = self._launcher.empty(len(x), self._bias.shape[1])
        self._panels.multiply(x, self._bias, _span_of_all(len(x)) if starts is None else starts, out)
        return out if self._unpadded is None else take_columns(self._launcher, out, self._unpadded)

    def look_up(self, indices: Array) -> Array:
        return self._panels.look_up(indices)


class PackedHeadMatrices:
    def __init__(self, weights: torch.Tensor, arena: Arena, launcher: Launcher) -> None:
        self._heads, self._launcher = len(weights), launcher
        self._matrices = PackedMatrix(weights[0], arena, launcher, len(weights))
        self.put(weights)

    def put(self, weights: torch.Tensor) -> None:
        for head, weight in enumerate(weights):
            self._matrices.put(weight.contiguous(), None, head)

    def multiply(self, x: Array) -> Array:
        by_head, by_token, starts = _head_orders(len(x), self._heads)
        rows = take_rows(self._launcher, x.reshape(len(by_head), -1), by_head)
        return take_rows(self._launcher, self._matrices.multiply(rows, starts), by_token).reshape(len(x), -1)


@cache
def _head_orders(tokens: int, heads: int) -> tuple[Array, Array, Array]:
    rows = np.arange(tokens * heads)
    return (
        rows.reshape(tokens, heads).T.flatten(),
        rows.reshape(heads, tokens).T.flatten(),
        np.arange(heads + 1) * tokens,
    )


class PackedMixture:
    def __init__(
        self,
        experts: Experts,
        weights: ExpertWeights,
        extras: ExpertExtras,
        arena: Arena,
        launcher: Launcher,
        activate: Callable[[Array, Activation], Array],
    ) -> None:
        self._experts, self._activate, self._launcher = experts, activate, launcher
        self._rule = bool(experts.renormalise), experts.by_sigmoid, *experts.groups
        self._bias, self._gains = np.zeros(experts.total), np.ones(experts.total)
        self._arena, self._matrices = arena, list[PackedMatrix]()  # Gate and up, and then down.
        self.put(experts, weights, extras)

    def put(self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras) -> None:
        for own, given in ((self._bias, extras.choice_bias), (self._gains, extras.gains)):
            if given is not None:
                own[:] = given.double().numpy()
        for index, pair in enumerate(weights):
            if not self._matrices:
                self._matrices = [
                    PackedMatrix(one, self._arena, self._launcher, experts.total) for one in pair
                ]
            for matrix, weight, bias in zip(self._matrices, pair, extras[2:], strict=True):
                matrix.put(weight, None if bias is None else bias[index], index)

    def mix(self, x: Array, scores: Array, lora: ExpertLora[Array] | None = None) -> Array:
        experts, empty, call = self._experts, self._launcher.empty, self._launcher.call
        weights, places = empty(len(x), experts.chosen), empty(len(x), experts.chosen, dtype=np.int64)
        tokens, starts = empty(places.size, dtype=np.int64), empty(experts.total + 1, dtype=np.int64)
        call(
            writer(kernels.route),
            scores,
            self._rule,
            self._bias,
            self._gains,
            weights,
            places,
            tokens,
            starts,
        )
        gate_up = self._matrices[0].multiply(inputs := take_rows(self._launcher, x, tokens), starts)
        if lora:
            tiles = empty(lora.most_tiles(len(tokens), experts.total), lora.tiles.shape[1], dtype=np.int64)
            call(writer(group_pairs), lora.tiles, tokens, starts, lora.slots, tiles)
            lora.kernels.add(gate_up, inputs, tiles, lora.gate_up)
        del inputs  # The results may have its memory.
        results = self._matrices[1].multiply(hidden := self._activate(gate_up, experts.activation), starts)
        if lora:
            lora.kernels.add(results, hidden, tiles, lora.down)
        out = empty(*x.shape)
        call(writer(kernels.combine), results, weights, places, out)
        return out
