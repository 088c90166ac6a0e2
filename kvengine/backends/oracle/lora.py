"""LoRA, tile by tile."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvengine.models.ops import ExpertLora, LoraParts


class TorchLora(NamedTuple):
    values: Tensor
    table: Tensor
    tile_rows: int = 64

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten()

    def add(self, out: Tensor, x: Tensor, tiles: Tensor, parts: LoraParts[Tensor]) -> None:
        for tile in tiles[tiles[:, 0] >= 0]:
            (expert, slot), rows = divmod(int(tile[0]), len(self.table)), tile[1:][tile[1:] >= 0]
            for index, first_input, inputs, first_output, outputs in parts.spans.tolist():
                rank, start = self.table[slot, index + expert].tolist()
                both = self.values[slot, start : start + rank * (inputs + outputs)].float()
                a, b = both[: rank * inputs].view(rank, inputs), both[rank * inputs :].view(outputs, rank)
                low = a.T[x[rows]] if parts.looks_up else x[rows, first_input : first_input + inputs] @ a.T
                out[rows, first_output : first_output + outputs] += low @ b.T


def tiles_of_expert(lora: ExpertLora[Tensor], expert: int, tokens: Tensor) -> Tensor:
    """The step's tiles, with rows that count among the `tokens` that chose this expert."""
    is_at = lora.tiles[:, 1:, None] == tokens
    rows = is_at.int().argmax(2).masked_fill(~is_at.any(2), -1)
    return torch.cat([lora.tiles[:, :1] + expert * lora.slots, rows], 1)
