"""LoRA, tile by tile."""

from typing import NamedTuple

from torch import Tensor

from kvengine.models.ops import LoraParts


class TorchLora(NamedTuple):
    values: Tensor
    table: Tensor
    tile_rows: int = 64

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten()

    def add(self, out: Tensor, x: Tensor, tiles: Tensor, parts: LoraParts[Tensor]) -> None:
        for tile in tiles[tiles[:, 0] >= 0]:
            slot, rows = tile[0], tile[1:][tile[1:] >= 0]
            for index, first_input, inputs, first_output, outputs in parts.spans.tolist():
                rank, start = self.table[slot, index].tolist()
                both = self.values[slot, start : start + rank * (inputs + outputs)].float()
                a, b = both[: rank * inputs].view(rank, inputs), both[rank * inputs :].view(outputs, rank)
                low = a.T[x[rows]] if parts.looks_up else x[rows, first_input : first_input + inputs] @ a.T
                out[rows, first_output : first_output + outputs] += low @ b.T
