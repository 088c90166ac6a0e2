"""Keeps each sequence's part of every cache group, so that the scheduler knows no architecture.

A *cache group* is the layers that store the same kind of thing. Every model has a first one that grows with
each token: full or latent KV. Only that one can run out, and preempt or swap a sequence.

A model may also have a *bounded* group, of which a sequence needs a fixed amount however long it gets: the KV
of sliding windows, or recurrent state. Its pool has room for `max_sequences`, and the rest is prefix cache.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from kvengine.cache.block_pool import BlockPool
from kvengine.cache.limits import Limits
from kvengine.cache.states import StateCache
from kvengine.cache.swap import Swap
from kvengine.cache.windows import WindowCache
from kvengine.plan import Chunk, Plan
from kvengine.sequence import Sequence
from kvrelay.blocks import BlockHash


class BoundedCache(Protocol):
    pool: BlockPool

    @property
    def has_room(self) -> bool:
        """For one more sequence. One that has ended counts until it is released."""

    @property
    def can_step(self) -> bool:
        """False if the step in flight must end first."""

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """The most blocks of tokens, up to `most`, after which it could go on from the cache."""

    def admit(self, sequence: Sequence, start: int, kv_end: int) -> None:
        """It goes on from position `start`. Others share its tokens up to `kv_end`."""

    def prepare(self, sequence: Sequence, chunk: Chunk) -> None:
        """Tells a chunk that has just been planned where to read and write."""

    def confirm(self, sequence: Sequence, computed: int) -> None: ...

    def tokens_to_send(self, computed: int) -> range:
        """What another worker needs, to go on from there."""

    def receive(self, sequence: Sequence) -> None:
        """Makes room for that, for one that was admitted at position 0."""

    def blocks_of(self, sequence: Sequence) -> list[int]: ...

    def detach(self, sequence: Sequence) -> list[int]:
        """Forgets the sequence, and returns what to `release` once no step uses it."""

    def release(self, blocks: list[int]) -> None: ...


class Hit(NamedTuple):
    """The longest prefix that every group can supply."""

    blocks: list[int]  # Those of it that are in the pool. The rest are in swap space.
    end: int  # In blocks.
    kv_end: int  # What the first group alone could supply.


class Holding(NamedTuple):
    blocks: list[int]
    bounded: list[int]


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.pool, self.swap, self._size = (
            BlockPool(limits.num_blocks),
            Swap(limits.swap_blocks),
            limits.block_size,
        )
        self.bounded: BoundedCache | None = None
        if limits.bounded_blocks:
            self.bounded = WindowCache(limits) if limits.window else StateCache(limits)

    @property
    def has_room(self) -> bool:
        return not self.bounded or self.bounded.has_room

    @property
    def can_step(self) -> bool:
        return not self.bounded or self.bounded.can_step

    def longest_hit(self, sequence: Sequence) -> Hit:
        """A token that needs logits is always computed."""
        tokens = 0 if sequence.scores_prompt else len(sequence) - 1
        blocks = self.pool.cached_prefix(self._hashes(sequence, 0, tokens))
        end = kv_end = len(blocks) + self.swap.count(self._hashes(sequence, len(blocks), tokens))
        if self.bounded:
            end = self.bounded.longest_hit(sequence, kv_end)
        return Hit(blocks[:end], end, kv_end)

    def hit_for_transfer(self, sequence: Sequence) -> Hit:
        """The transfer brings the bounded group, so only the first counts."""
        blocks = self.pool.cached_prefix(
            self._hashes(sequence, 0, len(sequence) * (not sequence.scores_prompt))
        )
        return Hit(blocks, 0, 0)

    def allocate(self, sequence: Sequence, count: int, hit: Hit) -> None:
        size, cached = self._size, len(hit.blocks)
        sequence.blocks, sequence.computed = self.pool.allocate(count, hit.blocks), cached * size
        if self.bounded:
            self.bounded.admit(sequence, hit.end * size, hit.kv_end * size)
        if hit.end > cached:
            self.swap.restore(sequence.blocks[cached:], self._hashes(sequence, cached, hit.end * size))
            self.confirm(sequence, hit.end * size)

    def grow(self, sequence: Sequence, count: int) -> None:
        sequence.blocks += self.pool.allocate(count)

    def prepare(self, plan: Plan, running: Mapping[str, Sequence]) -> None:
        if self.bounded:
            for chunk in plan:
                self.bounded.prepare(running[chunk.key], chunk)

    def confirm(self, sequence: Sequence, computed: int) -> None:
        """The steps that have ended have stored that many of its tokens."""
        size = self._size
        for index in range(sequence.computed // size, computed // size):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index, size))
        if self.bounded:
            self.bounded.confirm(sequence, computed)
        sequence.computed = computed

    def blocks_of(self, sequence: Sequence, group: int) -> list[int]:
        return self.bounded.blocks_of(sequence) if group and self.bounded else sequence.blocks

    def blocks_to_swap(self, sequence: Sequence) -> int:
        """The bounded group stays in its own prefix cache, so KV is of use only as far as that reaches."""
        count = sequence.computed // self._size * (not sequence.scores_prompt)
        return self.bounded.longest_hit(sequence, count) if self.bounded else count

    def swap_out(self, sequence: Sequence, count: int) -> None:
        self.swap.save(sequence.blocks, list(self._hashes(sequence, 0, count * self._size)))

    def detach(self, sequence: Sequence) -> Holding:
        holding = Holding(sequence.blocks, self.bounded.detach(sequence) if self.bounded else [])
        sequence.blocks = []
        return holding

    def release(self, holding: Holding) -> None:
        self.pool.release(holding.blocks)
        if self.bounded:
            self.bounded.release(holding.bounded)

    def forget_cache(self) -> None:
        self.pool.forget_cache()
        self.swap.forget_cache()
        if self.bounded:
            self.bounded.pool.forget_cache()

    def _hashes(self, sequence: Sequence, first_block: int, tokens: int) -> Iterator[BlockHash]:
        return (sequence.block_hash(index, self._size) for index in range(first_block, tokens // self._size))
