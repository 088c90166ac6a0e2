"""A plan on its way to a worker's other ranks: plain tuples, and only the new entries of block tables.

Only the first rank's tokens count, so the others get no logits processor and draw in the cheapest way.
"""

from collections.abc import Sequence

from kvengine.plan import GREEDY, Chunk, Plan, StateSlots
from kvengine.runners.table_rows import Change, TableRows

# Key, position, token ids, table's row, draws, scored tokens, draft tokens, spare draws, continuation, state,
# LoRA slot, and whether it has a draft chunk.
_PackedChunk = tuple[
    str, int, list[int] | None, int, int, Sequence[int], int, int, Sequence[int], StateSlots, int, bool
]
# Then come the changes, and the rows of the windows' tables, if there are any.
PackedPlan = tuple[list[_PackedChunk], list[Change], list[int]]


class PlanPacker:
    """Each rank must unpack every plan that it packs, in order."""

    def __init__(self, most_tables: int) -> None:
        self._rows = TableRows(most_tables)

    def pack(self, plan: Plan) -> PackedPlan:
        rows, changes = self._rows.place(
            [one.blocks for one in plan] + [one.window_blocks for one in plan if one.window_blocks]
        )
        chunks = [
            (
                one.key, one.position, one.token_ids, row, len(one.draws), one.scored,
                one.num_drafts, len(one.spare_draws), one.continuation, one.state, one.lora_slot,
                bool(one.draft_chunk),
            )
            for one, row in zip(plan, rows, strict=False)
        ]  # fmt: skip
        return chunks, changes, rows[len(plan) :]


class PlanUnpacker:
    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def unpack(self, packed: PackedPlan) -> Plan:
        chunks, changes, window_rows = packed
        for row, start, blocks in changes:
            if not start:  # A new list, since an earlier plan may not have been launched yet.
                self._tables[row] = []
            self._tables[row] += blocks
        plan = [
            Chunk(
                key, position, token_ids, self._tables[row], (GREEDY,) * draws, None, None, scored,
                drafts, None, (GREEDY,) * spare_draws, continuation, state=state, lora_slot=lora_slot,
            )
            for key, position, token_ids, row, draws, scored, drafts, spare_draws, continuation, state,
            lora_slot, _ in chunks
        ]  # fmt: skip
        for chunk, own in zip(plan, chunks, strict=True):
            if own[-1]:  # These ranks draft only by an MTP head, which starts from the chunk's first token.
                known = chunk.token_ids and chunk.token_ids[:1]
                chunk.draft_chunk = Chunk(
                    chunk.key, chunk.position, known, chunk.blocks, (GREEDY,), spare_draws=chunk.spare_draws
                )
        for chunk, row in zip(plan, window_rows, strict=False):
            chunk.window_blocks = self._tables[row]
        return plan
