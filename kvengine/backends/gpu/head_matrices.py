"""A product in which each head has its own matrix. `torch.bmm` would pick its method by the batch's size."""

import torch
import triton
from torch import Tensor

from kvengine.backends.gpu import matmul
from kvengine.backends.gpu.launch import launch

_COLUMNS, _DEPTH = 64, 64


class HeadMatrices:
    def __init__(self, weights: Tensor, dtype: torch.dtype, place: torch.device) -> None:
        self._weights = weights.to(place, dtype, copy=True, memory_format=torch.contiguous_format)
        self.memory = [self._weights]

    def put(self, weights: Tensor) -> None:
        self._weights.copy_(weights)

    def multiply(self, x: Tensor) -> Tensor:
        (heads, outputs, inputs), rows = self._weights.shape, 64
        out = x.new_empty(len(x), heads * outputs)
        launch(
            matmul.multiply_heads, (triton.cdiv(len(x), rows), triton.cdiv(outputs, _COLUMNS), heads), x,
            self._weights, out, len(x), OUTPUTS=outputs, INPUTS=inputs, ROWS=rows, COLUMNS=_COLUMNS,
            DEPTH=_DEPTH,
        )  # fmt: skip
        return out
