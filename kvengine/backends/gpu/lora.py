"""Launches LoRA's kernels. Their grids depend only on a step's shapes, so they can be in a graph."""

import torch
from torch import Tensor
from triton import cdiv

from kvengine.backends.gpu import lora_kernels
from kvengine.backends.gpu.launch import launch
from kvengine.models.ops import LoraParts

# A decode step has few tiles, so only a split of the inputs spreads A over the GPU.
_INPUTS_PER_SPLIT, _MOST_SPLITS = 512, 8
_DEPTH, _COLUMNS = 128, 256


class TritonLora:
    tile_rows: int = lora_kernels.ROWS.value

    def __init__(self, values: Tensor, table: Tensor, most_rank: int) -> None:
        self._pool, self._most_rank = (values, table, values.shape[1], table.shape[1]), most_rank

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten()

    def add(self, out: Tensor, x: Tensor, tiles: Tensor, parts: LoraParts[Tensor]) -> None:
        splits = 1 if parts.looks_up else min(_MOST_SPLITS, cdiv(parts.inputs, _INPUTS_PER_SPLIT))
        grid = len(tiles), len(parts.spans)
        low = out.new_empty(*grid, splits, self.tile_rows, self._most_rank, dtype=torch.float32)
        shared = low, tiles, parts.spans, *self._pool
        sizes = {"INPUTS": parts.inputs, "SPLITS": splits, "MOST_RANK": self._most_rank}
        launch(
            lora_kernels.shrink, (*grid, splits * self._most_rank // lora_kernels.RANKS.value), x, *shared,
            x.stride(0), LOOKS_UP=parts.looks_up, DEPTH=_DEPTH, **sizes,
        )  # fmt: skip
        launch(
            lora_kernels.expand, (*grid, cdiv(parts.most_outputs, _COLUMNS)), out, *shared, out.stride(0),
            ALIGNMENT=parts.alignment, COLUMNS=_COLUMNS, **sizes,
        )  # fmt: skip
