"""Matrices of one shape and format on a GPU, as `codes.load_weights` reads them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvengine.quantised import BITS, RUN, Quantised, Weight


class Stack:
    """`values` is `[matrix, output, input]`. Codes are padded to whole runs, and int4 has two to a byte.

    `scales` is `[matrix, output, group, scale or zero]`.
    """

    def __init__(self, count: int, like: Weight, dtype: torch.dtype, place: torch.device) -> None:
        self.outputs, self.inputs = like.shape
        self.scales: Tensor | None = None
        self.constants: dict[str, Any] = {"KIND": None, "GROUP": 0}
        width = self.inputs
        if isinstance(like, Quantised):
            self.scales = like.scales.new_empty(count, *like.scales.shape, 2, device=place)
            self.constants = {"KIND": like.kind, "GROUP": like.group}
            dtype, width = torch.uint8, (width + -width % RUN) * BITS[like.kind] // 8
        self.values = torch.empty(count, self.outputs, width, dtype=dtype, device=place)

    def put(self, index: int, weight: Weight) -> None:
        if isinstance(weight, Quantised):
            assert self.scales is not None
            self.scales[index] = torch.stack([weight.scales, weight.zeros], 2)
            codes = functional.pad(weight.codes, (0, -self.inputs % RUN))
            weight = codes[:, ::2] | codes[:, 1::2] << 4 if weight.kind == "int4" else codes
        self.values[index] = weight

    def look_up(self, indices: Tensor) -> Tensor:
        """Only for floats, and for int8 with a scale for each row, which is how embeddings are quantised."""
        rows = self.values[0].index_select(0, indices)[:, : self.inputs].float()
        if self.scales is None:
            return rows
        scale, zero = self.scales[0].index_select(0, indices).unbind(2)
        return (rows - zero) * scale
