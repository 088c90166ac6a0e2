"""Products on a CPU: with a matrix, or with one layer's experts."""

from collections.abc import Callable

import numpy as np
import torch

from kvengine.backends.base import ExpertWeights
from kvengine.backends.cpu import experts as kernels
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import compiled
from kvengine.backends.cpu.memory import Arena, vectors
from kvengine.backends.cpu.panels import Array, panels_for
from kvengine.backends.cpu.threads import Threads
from kvengine.models.architectures import Experts
from kvengine.quantised import Weight


class PackedMatrix:
    def __init__(
        self, like: Weight, bias: torch.Tensor | None, arena: Arena, threads: Threads, count: int = 1
    ) -> None:
        """It is blank until weights are `put` in its `panels`."""
        self.panels, self._outputs = panels_for(count, like, arena, threads), len(like)
        self._bias, self._all_rows = np.zeros(vectors(len(like)) * LANES, np.float32), np.zeros(2, np.int64)
        if bias is not None:
            self._bias[: self._outputs] = bias.float().numpy()

    def multiply(self, x: Array, starts: Array | None = None) -> Array:
        """Where there are several, the rows from `starts[i]` take matrix i."""
        out, self._all_rows[1] = np.empty((len(x), len(self._bias)), np.float32), len(x)
        self.panels.multiply(x, self._bias, self._all_rows if starts is None else starts, out)
        return out if len(self._bias) == self._outputs else out[:, : self._outputs].copy()

    def look_up(self, indices: Array) -> Array:
        return self.panels.look_up(indices)


class PackedMixture:
    def __init__(
        self,
        experts: Experts,
        weights: ExpertWeights,
        arena: Arena,
        threads: Threads,
        activate: Callable[[Array], Array],
    ) -> None:
        self._experts, self._activate = experts, activate
        for index, (gate_up, down) in enumerate(weights):
            if not index:
                self._gate_up, self._down = (
                    PackedMatrix(one, None, arena, threads, experts.total) for one in (gate_up, down)
                )
            self._gate_up.panels.put(index, gate_up)
            self._down.panels.put(index, down)
        self._route = compiled(kernels.route, threaded=False)
        self._combine = compiled(kernels.combine, threaded=False)

    def mix(self, x: Array, scores: Array) -> Array:
        experts, shape = self._experts, (len(x), self._experts.chosen)
        weights, places = np.empty(shape, np.float32), np.empty(shape, np.int64)
        tokens, starts = np.empty(places.size, np.int64), np.zeros(experts.total + 1, np.int64)
        self._route(scores, experts.renormalise, weights, places, tokens, starts)
        hidden, out = self._activate(self._gate_up.multiply(x[tokens], starts)), np.zeros(x.shape, np.float32)
        self._combine(self._down.multiply(hidden, starts), weights, places, out)
        return out
