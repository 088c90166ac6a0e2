"""Weights in the panels that `matmul` reads: a matrix, or one layer's experts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.backends.base import ExpertWeights
from kvengine.backends.cpu import experts as kernels
from kvengine.backends.cpu import matmul
from kvengine.backends.cpu.jit import compiled
from kvengine.backends.cpu.memory import Arena, lane_slots, vectors
from kvengine.backends.cpu.simd import LANES
from kvengine.backends.cpu.threads import Threads
from kvengine.models.architectures import Experts

Array = NDArray[Any]


def _packed_shape(weight: torch.Tensor) -> tuple[int, int, int]:
    return vectors(len(weight)), weight.shape[1], LANES


def _pack(weight: torch.Tensor, packed: Array) -> None:
    panels, inputs, _ = packed.shape
    if padding := panels * LANES - len(weight):
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    source, target = weight.view(panels, LANES, inputs), torch.from_numpy(packed).view(weight.dtype)
    for first in range(0, panels, 64):  # In pieces that stay in the cache.
        piece = source[first : first + 64, np.argsort(lane_slots(weight.dtype))]
        target[first : first + 64] = piece.transpose(1, 2)


def _trimmed(out: Array, outputs: int) -> Array:
    return out if out.shape[1] == outputs else out[:, :outputs].copy()


class PackedMatrix:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, arena: Arena, threads: Threads
    ) -> None:
        self._outputs, self._threads = len(weight), threads
        self._packed = arena.zeros(_packed_shape(weight), weight.dtype)
        _pack(weight, self._packed)
        self._bias = np.zeros(len(self._packed) * LANES, np.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias.float().numpy()
        self._multiply = compiled(matmul.multiply, threaded=threads.several, variant=weight.dtype)
        self._look_up = compiled(matmul.look_up, threaded=False, variant=weight.dtype)

    def multiply(self, x: Array) -> Array:
        out = np.empty((len(x), len(self._bias)), np.float32)
        self._multiply(x, self._packed, self._bias, out, self._threads.update())
        return _trimmed(out, self._outputs)

    def look_up(self, indices: Array) -> Array:
        out = np.empty((len(indices), self._packed.shape[1]), np.float32)
        self._look_up(indices, self._packed, out)
        return out


class PackedMixture:
    def __init__(
        self,
        experts: Experts,
        weights: ExpertWeights,
        arena: Arena,
        threads: Threads,
        activate: Callable[[Array], Array],
    ) -> None:
        self._experts, self._threads, self._activate = experts, threads, activate
        for index, (gate_up, down) in enumerate(weights):
            if not index:
                dtype = down.dtype
                self._gate_up, self._down = (
                    arena.zeros((experts.total, *_packed_shape(one)), dtype) for one in (gate_up, down)
                )
            _pack(gate_up.to(dtype), self._gate_up[index])
            _pack(down.to(dtype), self._down[index])
        self._no_bias = np.zeros(max(self._gate_up.shape[1], self._down.shape[1]) * LANES, np.float32)
        self._route = compiled(kernels.route, threaded=False)
        self._multiply_groups = compiled(kernels.multiply_groups, threaded=threads.several, variant=dtype)
        self._combine = compiled(kernels.combine, threaded=False)

    def mix(self, x: Array, scores: Array) -> Array:
        experts, shape = self._experts, (len(x), self._experts.chosen)
        weights, places = np.empty(shape, np.float32), np.empty(shape, np.int64)
        tokens, starts = np.empty(places.size, np.int64), np.zeros(experts.total + 1, np.int64)
        self._route(scores, experts.renormalise, weights, places, tokens, starts)
        gate_up = _trimmed(self._multiply(x[tokens], self._gate_up, starts), 2 * self._down.shape[2])
        out = np.zeros(x.shape, np.float32)
        self._combine(self._multiply(self._activate(gate_up), self._down, starts), weights, places, out)
        return out

    def _multiply(self, x: Array, packed: Array, starts: Array) -> Array:
        out = np.empty((len(x), packed.shape[1] * LANES), np.float32)
        self._multiply_groups(x, packed, self._no_bias, starts, out, self._threads.update())
        return out
