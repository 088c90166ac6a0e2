"""Launches LoRA's kernels. Their grids depend only on a step's shapes, so they can be in a graph."""

import torch
from torch import Tensor
from triton import cdiv

from kvengine.backends.gpu import lora_kernels
from kvengine.backends.gpu.launch import launch
from kvengine.models.ops import ExpertLora, LoraParts

# A decode step has few tiles, so only a split of the inputs spreads A over the GPU.
_INPUTS_PER_SPLIT, _MOST_SPLITS = 512, 8
_DEPTH, _COLUMNS, _PAIRS_AT_ONCE = 128, 256, 128


class TritonLora:
    tile_rows: int = lora_kernels.ROWS.value

    def __init__(self, values: Tensor, table: Tensor) -> None:
        self._pool = values, table, values.shape[1], *table.shape[:2]

    def pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten()

    def add(self, out: Tensor, x: Tensor, tiles: Tensor, parts: LoraParts[Tensor]) -> None:
        splits = 1 if parts.looks_up else min(_MOST_SPLITS, cdiv(parts.inputs, _INPUTS_PER_SPLIT))
        grid = len(tiles), len(parts.spans)
        low = out.new_empty(*grid, splits, self.tile_rows, parts.most_rank, dtype=torch.float32)
        shared = low, tiles, parts.spans, *self._pool
        sizes = {"INPUTS": parts.inputs, "SPLITS": splits, "MOST_RANK": parts.most_rank}
        launch(
            lora_kernels.shrink, (*grid, splits * parts.most_rank // lora_kernels.RANKS.value), x, *shared,
            x.stride(0), LOOKS_UP=parts.looks_up, DEPTH=_DEPTH, **sizes,
        )  # fmt: skip
        launch(
            lora_kernels.expand, (*grid, cdiv(parts.most_outputs, _COLUMNS)), out, *shared, out.stride(0),
            ALIGNMENT=parts.alignment, COLUMNS=_COLUMNS, **sizes,
        )  # fmt: skip


class PairTiles:
    """One step's pairs of a token and an expert, in tiles by expert and adapter."""

    def __init__(self, lora: ExpertLora[Tensor], lists: Tensor, counts: Tensor, chosen: int) -> None:
        """`lists` and `counts` are from `experts.route`."""
        self._lora, self._chosen, (experts, tokens) = lora, chosen, lists.shape
        slot_of = lists.new_full((tokens + 1,), -1)  # The last takes the tiles' padding.
        slot_of[lora.tiles[:, 1:]] = lora.tiles[:, :1]
        self._tiles = lists.new_full((lora.most_tiles(tokens * chosen, experts), lora.tiles.shape[1]), -1)
        launch(
            lora_kernels.group_pairs, (experts, lora.slots), lists, counts, slot_of, self._tiles,
            lists.new_zeros(1), tokens, CHOSEN=chosen, PAIRS=_PAIRS_AT_ONCE,
        )  # fmt: skip

    def gate_up(self, x: Tensor) -> Tensor:
        """What each pair's adapter adds to that product, given each token's input."""
        return self._terms(x.repeat_interleave(self._chosen, 0), self._lora.gate_up)

    def down(self, hidden: Tensor) -> Tensor:
        return self._terms(hidden, self._lora.down)

    def _terms(self, x: Tensor, parts: LoraParts[Tensor]) -> Tensor:
        terms = x.new_zeros(len(x), parts.most_outputs)
        self._lora.kernels.add(terms, x, self._tiles, parts)
        return terms
