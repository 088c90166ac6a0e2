"""One layer's experts on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvengine.backends.base import ExpertWeights
from kvengine.backends.gpu import experts as kernels
from kvengine.backends.gpu.launch import launch
from kvengine.backends.gpu.stack import Stack
from kvengine.device import Device
from kvengine.models.architectures import Experts

_RUN = 1024


class TritonMixture:
    def __init__(
        self,
        experts: Experts,
        weights: ExpertWeights,
        device: Device,
        dtype: torch.dtype,
        activate: Callable[[Tensor], Tensor],
    ) -> None:
        self._experts, self._activate = experts, activate
        self._sizes = {"TOTAL": experts.total, "PADDED": next_power_of_2(experts.total)}
        for index, pair in enumerate(weights):
            if not index:
                self._gate_up, self._down = (Stack(experts.total, one, dtype, device.torch) for one in pair)
            self._gate_up.put(index, pair[0])
            self._down.put(index, pair[1])

    def mix(self, x: Tensor, scores: Tensor) -> Tensor:
        (tokens, width), total, chosen = x.shape, self._experts.total, self._experts.chosen
        if not tokens:
            return x
        picks, weights = (x.new_empty(tokens * chosen, dtype=kind) for kind in (torch.int32, torch.float32))
        lists, counts, out = picks.new_empty(total, tokens), picks.new_empty(total), torch.empty_like(x)
        launch(
            kernels.route, (tokens,), scores, picks, weights,
            **self._sizes, CHOSEN=chosen, RENORMALISE=self._experts.renormalise, num_warps=1,
        )  # fmt: skip
        launch(kernels.list_pairs, (total,), picks, lists, counts, tokens, CHOSEN=chosen, RUN=_RUN)
        hidden = self._activate(self._multiply(x, self._gate_up, lists, counts))
        results = self._multiply(hidden, self._down, lists, counts)
        grid = tokens, cdiv(width, _RUN)
        launch(kernels.combine, grid, results, weights, out, WIDTH=width, CHOSEN=chosen, COLUMNS=_RUN)
        return out

    def _multiply(self, x: Tensor, stack: Stack, lists: Tensor, counts: Tensor) -> Tensor:
        """`x` has a row for each token or for each pair."""
        (total, tokens), outputs = lists.shape, stack.outputs
        pairs = tokens * self._experts.chosen
        # With few pairs to an expert the weights' bytes are the limit, and narrow tiles use more processors.
        rows, columns, depth = (16, 32, 256) if pairs <= 8 * total else (64, 128, 128)
        out = x.new_empty(pairs, outputs)
        launch(
            kernels.multiply_groups, (cdiv(outputs, columns), min(total, pairs) + pairs // rows),
            x, stack.values, stack.scales, out, lists, counts, tokens, outputs, stack.inputs,
            **self._sizes, **stack.constants,
            PAIRS_PER_ROW=pairs // len(x), ROWS=rows, COLUMNS=columns, DEPTH=depth // x.itemsize,
            num_stages=4,
        )  # fmt: skip
        return out
