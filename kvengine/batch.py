"""A plan as flat index arrays, with no padding tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvengine.plan import Plan
from kvrelay.blocks import blocks_for

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Indices  # [token]
    positions: Indices  # [token]
    token_blocks: Indices  # [token] the block that stores its KV
    spans: Indices  # [sequence, (first row, row count, first position)]
    block_tables: Indices  # [sequence, block]
    logit_rows: Indices  # [draw, then scored token]
    guesses: Indices  # [sequence]

    @classmethod
    def of(cls, plan: Plan, block_size: int, last_sampled: Mapping[str, int]) -> "Batch":
        token_ids: list[int] = []
        logit_rows: list[int] = []
        scored_rows: list[int] = []
        spans = np.empty((len(plan), 3), np.int64)
        tables = np.zeros((len(plan), max(len(chunk.blocks) for chunk in plan)), np.int64)
        for index, chunk in enumerate(plan):
            spans[index] = len(token_ids), len(chunk), chunk.position
            tables[index, : len(chunk.blocks)] = chunk.blocks
            scored_rows += range(len(token_ids), len(token_ids) + len(chunk.scored))
            token_ids += [last_sampled[chunk.key]] if chunk.token_ids is None else chunk.token_ids
            logit_rows += range(len(token_ids) - len(chunk.draws), len(token_ids))
        owners = np.repeat(np.arange(len(plan)), spans[:, 1])
        positions = np.arange(len(token_ids)) + (spans[:, 2] - spans[:, 0])[owners]
        token_blocks = tables[owners, positions // block_size]
        return cls(
            np.array(token_ids, np.int64),
            positions,
            token_blocks,
            spans,
            tables,
            np.array(logit_rows + scored_rows, np.int64),
            np.array([chunk.guesses for chunk in plan], np.int64),
        )

    def slots(self, block_size: int) -> Indices:
        """Where each token's KV goes."""
        return self.token_blocks * block_size + self.positions % block_size


def slots_of(
    blocks: Sequence[int], tokens: range, block_size: int, block_stride: int | None = None
) -> Indices:
    """The same for some tokens of the sequence that holds `blocks`, if a block has `block_stride` slots."""
    first, skipped = divmod(tokens.start, block_size)
    own = np.array(blocks[first : blocks_for(tokens.stop, block_size)], np.int64)
    slots = own[:, None] * (block_stride or block_size) + np.arange(block_size)
    return slots.ravel()[skipped : skipped + len(tokens)].copy()  # Aligned, as kernels expect.
