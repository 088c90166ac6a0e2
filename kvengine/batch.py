"""A plan as flat index arrays, with no padding tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvengine.cache.limits import Limits
from kvengine.plan import Plan
from kvrelay.blocks import blocks_for

Indices = NDArray[np.int64]


def runs(starts: Indices, counts: Indices) -> Indices:
    """`counts[i]` consecutive numbers from each `starts[i]`."""
    offsets: Indices = (starts + counts - counts.cumsum()).repeat(counts)
    offsets += np.arange(len(offsets))
    return offsets


def indices(values: Sequence[int]) -> Indices:
    return np.fromiter(values, np.int64, len(values))


class Layout(NamedTuple):
    """A plan's rows, apart from its blocks."""

    token_ids: Indices  # [token]
    positions: Indices  # [token]
    spans: Indices  # [sequence, (first row, row count, first position)]
    logit_rows: Indices  # [draw, then scored token]

    @classmethod
    def of(cls, plan: Plan, token_ids: Sequence[Sequence[int]]) -> "Layout":
        """`token_ids` has each chunk's."""
        counts, starts = indices([*map(len, token_ids)]), indices([chunk.position for chunk in plan])
        ends, draws = counts.cumsum(), indices([len(chunk.draws) for chunk in plan])
        logit_rows = runs(ends - draws, draws)
        if any(scored := [chunk.scored for chunk in plan]):
            logit_rows = np.concatenate([logit_rows, runs(ends - counts, indices([*map(len, scored)]))])
        flat = np.fromiter(chain.from_iterable(token_ids), np.int64, ends[-1])
        return cls(flat, runs(starts, counts), np.array([ends - counts, counts, starts]).T, logit_rows)


class StateSpan(NamedTuple):
    """A chunk, as the kernels of recurrent layers read it. One with no tokens is padding."""

    first_row: int
    count: int  # type: ignore[assignment]
    known: int  # `target` gets the state after so many of its tokens. The rest are drafts.
    source: int
    target: int
    # Two checkpoints, each a count of the sequence's tokens and a slot.
    first_at: int = 0
    first_slot: int = 0
    second_at: int = 0
    second_slot: int = 0


def state_spans(plan: Plan, spans: Indices) -> tuple[Indices, Indices]:
    """A `StateSpan` for each chunk, and the rows of the draft tokens."""
    found, drafts = (
        np.zeros((len(plan), len(StateSpan._fields)), np.int64),
        indices([one.num_drafts for one in plan]),
    )
    found[:, :2], found[:, 2] = spans[:, :2], spans[:, 1] - drafts
    found[:, 3], found[:, 4] = [one.state.source for one in plan], [one.state.target for one in plan]
    for row, chunk in enumerate(plan):
        if checkpoints := chunk.state.checkpoints:
            found[row, 5 : 5 + 2 * len(checkpoints)] = [*chain.from_iterable(checkpoints)]
    return found, runs(found[:, 0] + found[:, 2], drafts)


def draft_spans(plan: Plan) -> Indices:
    """One for the draft tokens of each chunk that has any, by their numbers among the step's."""
    drafting = [chunk for chunk in plan if chunk.num_drafts]
    found, counts = (
        np.zeros((len(drafting), len(StateSpan._fields)), np.int64),
        indices([one.num_drafts for one in drafting]),
    )
    found[:, 0], found[:, 1], found[:, 2] = counts.cumsum() - counts, counts, counts
    found[:, 3] = found[:, 4] = [one.state.target for one in drafting]
    return found


def lora_tiles(plan: Plan, layout: Layout, size: int) -> list[Indices]:
    """As `ops.LoraKernels` takes them, of `size` rows each: for the tokens, and for the logit rows."""
    slots = indices([chunk.lora_slot for chunk in plan]).repeat(layout.spans[:, 1])
    return [tiles_by_slot(slots, size), tiles_by_slot(slots[layout.logit_rows], size)]


def tiles_by_slot(slots: Indices, size: int) -> Indices:
    rows = slots.argsort(kind="stable")[np.count_nonzero(slots < 0) :]
    counts = np.bincount(slots[rows])
    each = -(-counts // size)
    tiles, places = np.full((each.sum(), 1 + size), -1), runs((each.cumsum() - each) * size, counts)
    tiles[:, 0], tiles[places // size, 1 + places % size] = np.arange(len(each)).repeat(each), rows
    return tiles


class Tables(NamedTuple):
    token_blocks: Indices  # [token] the block that stores its KV
    blocks: Indices  # [sequence, block]

    @classmethod
    def of(cls, lists: list[list[int]], layout: Layout, block_size: int) -> "Tables":
        lists = [one.copy() for one in lists]  # The scheduler's thread may add to them.
        tables = np.zeros((len(lists), max(map(len, lists))), np.int64)
        for table, blocks in zip(tables, lists, strict=True):
            table[: len(blocks)] = blocks
        owners = np.arange(len(lists)).repeat(layout.spans[:, 1])
        return cls(tables[owners, layout.positions // block_size], tables)


_NONE = indices([])
_NO_TABLES = Tables(_NONE, _NONE)


@dataclass(frozen=True, slots=True)
class Batch:
    """For back ends that compute on the host: a `Layout`, and all that each cache group needs."""

    token_ids: Indices
    positions: Indices
    spans: Indices
    logit_rows: Indices
    tables: Tables
    window_tables: Tables
    state_spans: Indices
    draft_rows: Indices
    lora_tiles: list[Indices]

    @classmethod
    def of(cls, plan: Plan, limits: Limits, lora_tile_rows: int = 0) -> "Batch":
        """The plan must be settled."""
        layout, size = Layout.of(plan, [chunk.token_ids or () for chunk in plan]), limits.block_size
        tables, windows, states = (
            Tables.of([one.blocks for one in plan], layout, size),
            _NO_TABLES,
            (_NONE, _NONE),
        )
        if limits.window:
            windows = Tables.of([one.window_blocks or one.blocks for one in plan], layout, size)
        elif limits.has_state:
            states = state_spans(plan, layout.spans)
        return cls(
            layout.token_ids,
            layout.positions,
            layout.spans.copy(),
            layout.logit_rows,
            tables,
            windows,
            *states,
            lora_tiles(plan, layout, lora_tile_rows) if lora_tile_rows else [],
        )

    def arrays(self) -> list[Indices]:
        plain = self.token_ids, self.positions, self.spans, self.logit_rows, self.state_spans, self.draft_rows
        return [*plain, *self.tables, *self.window_tables, *self.lora_tiles]


def slots_of(
    blocks: Sequence[int], tokens: range, block_size: int, block_stride: int | None = None
) -> Indices:
    """The same for some tokens of the sequence that holds `blocks`, if a block has `block_stride` slots."""
    first, skipped = divmod(tokens.start, block_size)
    own = np.array(blocks[first : blocks_for(tokens.stop, block_size)], np.int64)
    slots = own[:, None] * (block_stride or block_size) + np.arange(block_size)
    return slots.ravel()[skipped : skipped + len(tokens)].copy()  # Aligned, as kernels expect.
