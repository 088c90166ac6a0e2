"""The bounded cache of sliding windows: a sequence gives up each block as its window leaves it."""

from dataclasses import dataclass

from kvengine.cache.block_pool import BlockPool
from kvengine.cache.limits import Limits
from kvengine.plan import Chunk
from kvengine.sequence import Sequence
from kvrelay.blocks import blocks_for


@dataclass(slots=True)
class _Table:
    # One for each block of tokens. Those before `first` are no longer its own, and no kernel reads them.
    blocks: list[int]
    first: int
    published: int
    resume_points: tuple[int, ...]  # Positions from which other sequences are likely to go on.


class WindowCache:
    def __init__(self, limits: Limits) -> None:
        self.pool, self._size, self._window = (
            BlockPool(limits.bounded_blocks),
            limits.block_size,
            limits.window,
        )
        self._margin = limits.prompt_margin
        self._places = (limits.bounded_blocks - limits.blocks_for_prompts) // limits.blocks_per_place
        self._tables: dict[Sequence, _Table] = {}
        self._per_place, self._unreleased_prompts = limits.blocks_per_place, 0

    @property
    def has_room(self) -> bool:
        return self._places > 0

    @property
    def can_step(self) -> bool:
        """A cancelled prompt may still hold two steps' chunks, and there is no room for a third's."""
        return not self._unreleased_prompts

    def blocks_to_resume(self, end: int) -> range:
        return range(self._first_block(end * self._size), end)

    def admit(self, sequence: Sequence, start: int, kv_end: int, cached: list[int]) -> None:
        first, end = self._first_block(start), start // self._size
        blocks = [0] * first + cached
        self._tables[sequence] = _Table(blocks, first, end, (start, kv_end, sequence.prompt_length))
        self._places -= 1

    def prepare(self, sequence: Sequence, chunk: Chunk) -> None:
        chunk.window_blocks = self._grown(self._tables[sequence], sequence.scheduled + sequence.in_doubt)

    def confirm(self, sequence: Sequence, computed: int) -> None:
        table, size = self._tables[sequence], self._size
        for index in range(table.published, computed // size):
            self.pool.publish(table.blocks[index], sequence.block_hash(index, size))
        table.published, reach = computed // size, self._window + self._margin + size
        first = self._first_block(computed)
        for index, block in enumerate(table.blocks[table.first : first], table.first):
            self.pool.release([block])
            # Or one long sequence would push every other's last window out of the cache.
            if not any(0 < point - index * size <= reach for point in table.resume_points):
                self.pool.evict_first(block)
        table.first = first

    def tokens_to_send(self, computed: int) -> range:
        return range(self._first_block(computed) * self._size, computed)

    def receive(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        table.first = table.published = self._first_block(len(sequence))
        table.blocks += [0] * table.first
        self._grown(table, len(sequence))

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence].blocks

    def detach(self, sequence: Sequence) -> list[int]:
        table = self._tables.pop(sequence)
        self._unreleased_prompts += len(table.blocks) - table.first > self._per_place
        return table.blocks[table.first :]

    def release(self, blocks: list[int]) -> None:
        self.pool.release(blocks)
        self._places += 1
        self._unreleased_prompts -= len(blocks) > self._per_place

    def _first_block(self, computed: int) -> int:
        """That the token after the last whole block sees, so that the prefix cache can go on from there."""
        return max(0, computed - computed % self._size - self._window + 1) // self._size

    def _grown(self, table: _Table, tokens: int) -> list[int]:
        if (needed := blocks_for(tokens, self._size) - len(table.blocks)) > 0:
            table.blocks += self.pool.allocate(needed)
        return table.blocks
