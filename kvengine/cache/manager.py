"""Keeps each sequence's part of every cache group, so that the scheduler knows no architecture.

A *cache group* is the layers that store the same kind of thing. Every model has a first one that grows with
each token: full or latent KV. Only that one can run out, and preempt a sequence.

A model may also have a *bounded* group, of which a sequence needs a fixed amount however long it gets: the KV
of sliding windows, or recurrent state. Its pool has room for `max_sequences`, and the rest is prefix cache.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvengine.cache.block_pool import BlockPool
from kvengine.cache.limits import Limits
from kvengine.cache.states import StateCache
from kvengine.cache.tiers import Copy, Tiers
from kvengine.cache.windows import WindowCache
from kvengine.plan import Chunk, Plan
from kvengine.sequence import SHARED, Sequence
from kvrelay.blocks import DEVICE, DISK, HOST, BlockHash
from kvrelay.step_time import StepTimes

PEER = DISK + 1  # Among the sources of cached tokens.
_RECENT_SEQUENCES = 256


class BoundedCache(Protocol):
    pool: BlockPool

    @property
    def has_room(self) -> bool:
        """For one more sequence. One that has ended counts until it is released."""

    @property
    def can_step(self) -> bool:
        """False if the step in flight must end first."""

    def blocks_to_resume(self, end: int) -> range:
        """Which blocks' hashes it must have cached, to go on after `end` blocks."""

    def admit(self, sequence: Sequence, start: int, kv_end: int, cached: list[int]) -> None:
        """It goes on from position `start`, and holds those. Others share its tokens up to `kv_end`."""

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

    blocks: list[int]  # Those of it that are on the device.
    end: int  # In blocks.
    kv_end: int  # What this worker's first group alone could supply.
    is_from_peer: bool = False  # The bounded group, and the first from `kv_end` on.


class Fetch(NamedTuple):
    """One group's part of a peer's prefix."""

    group: int
    tokens: range
    hashes: list[BlockHash]
    blocks: list[int]  # A block table.


@dataclass
class Load:
    """What must happen before a sequence may write to its blocks."""

    end: int = 0
    copies: set[Copy] = field(default_factory=set)
    fetches: list[Fetch] = field(default_factory=list)  # They follow the copies.
    bounded: list[tuple[int, BlockHash]] = field(default_factory=list)
    tokens: Counter[int] = field(default_factory=Counter)  # By source.
    has_failed: bool = False


class Holding(NamedTuple):
    blocks: list[int]
    bounded: list[int]
    copies: set[Copy]  # They may still read or write the blocks.


class CacheManager:
    def __init__(self, limits: Limits, times: StepTimes | None = None) -> None:
        """`times` says what computing a prefix would cost."""
        self.pool, self._size, self._times = (
            BlockPool(limits.num_blocks),
            limits.block_size,
            times or StepTimes(),
        )
        self.bounded: BoundedCache | None = None
        if limits.bounded_blocks:
            self.bounded = WindowCache(limits) if limits.window else StateCache(limits)
        self.tiers = Tiers(limits, [self.pool, self.bounded.pool] if self.bounded else [self.pool])
        self.loads: dict[Sequence, Load] = {}
        self.unreleased: list[Holding] = []
        self.tokens_reused = Counter[int]()  # By source.
        self.recent = deque[list[BlockHash]](
            maxlen=_RECENT_SEQUENCES
        )  # The prefixes of those that have left.

    @property
    def has_room(self) -> bool:
        return not self.bounded or self.bounded.has_room

    @property
    def can_step(self) -> bool:
        return not self.bounded or self.bounded.can_step

    def cached_blocks(self, sequence: Sequence) -> list[int]:
        """Of the first group, on the device."""
        return self.pool.cached_prefix(self._hashes(sequence, 0, self._most_cached(sequence)))

    def longest_hit(self, sequence: Sequence) -> Hit:
        """Lower tiers count as far as loading from them is faster than computing."""
        blocks, most = self.cached_blocks(sequence), self._most_cached(sequence)
        may_load = self.tiers.is_on and sequence.isolation is SHARED
        kv_end = self._loadable_end(sequence, len(blocks), most) if may_load else len(blocks)
        end = self.resumable(lambda index: sequence.block_hash(index, self._size), kv_end, may_load)
        if (peers := min(sequence.peer_blocks, most)) > end:
            return Hit(blocks[:peers], peers, min(kv_end, peers), is_from_peer=True)
        return Hit(blocks[:end], end, kv_end)

    def awaits_twin(self, sequence: Sequence, cached: int) -> bool:
        """Whether its next block is being loaded for another, with which it could then share the blocks."""
        size = self._size
        return cached < self._most_cached(sequence) and any(
            other.computed <= cached * size < load.end * size
            and other.block_hash(cached, size) == sequence.block_hash(cached, size)
            for other, load in self.loads.items()
        )

    def hit_for_transfer(self, sequence: Sequence) -> Hit:
        """The transfer brings the bounded group, so only the first counts."""
        most = len(sequence) // self._size * (not sequence.scores_prompt)
        return Hit(self.pool.cached_prefix(self._hashes(sequence, 0, most)), 0, 0)

    def resumable(self, hash_at: Callable[[int], BlockHash], most: int, may_load: bool = True) -> int:
        """The most blocks, up to `most`, after which the bounded group could go on too."""
        end = index = most
        while self.bounded and index > self.bounded.blocks_to_resume(end).start:
            index -= 1
            tier = self.tiers.tier_of(1, hash_at(index))
            if tier is None or (tier != DEVICE and not (may_load and self._is_faster(1, tier, 0, end))):
                end = index
        return end

    def would_load(self, sequence: Sequence) -> bool:
        """If it were preempted, and its blocks evicted."""
        count = sequence.computed // self._size
        return 0 < count <= self.tiers.pools(0)[HOST].total and self._is_faster(0, HOST, count // 2, 1)

    def allocate(self, sequence: Sequence, count: int, hit: Hit) -> None:
        """If it is then in `loads`, it must wait."""
        size, cached, load = self._size, len(hit.blocks), Load(hit.end)
        sequence.computed = cached * size
        hashes = list(self._hashes(sequence, cached, hit.end))
        own, after = hashes[: max(0, hit.kv_end - cached)], self._most_cached(sequence)
        if hit.kv_end < after and (
            tier := self.tiers.lower_tier_of(0, sequence.block_hash(hit.kv_end, size))
        ):
            self.tiers.doubt_timing(0, tier)
        sequence.blocks = self.pool.allocate(cached, hit.blocks)
        sequence.blocks += self._fill(0, sequence, count - cached, own, load)
        load.tokens[DEVICE] = cached * size
        if len(own) < len(hashes):
            tokens = range(hit.kv_end * size, hit.end * size)
            load.fetches.append(Fetch(0, tokens, hashes[len(own) :], sequence.blocks))
            load.tokens[PEER] = len(tokens)
        if self.bounded:
            blocks = self._hold_bounded(self.bounded, sequence, hit, load)
            self.bounded.admit(sequence, hit.end * size, max(hit.end, hit.kv_end) * size, blocks)
        self.loads[sequence] = load
        if not (load.copies or load.fetches):
            self.finish_load(sequence)

    def finish_copy(self, copy: Copy, count: int, seconds: float) -> list[Sequence]:
        """Returns those for which it was the last."""
        self.tiers.finish(copy, count, seconds)
        unreleased, self.unreleased = self.unreleased, []
        for holding in unreleased:
            self.release(holding)
        waiters = [(sequence, load) for sequence, load in self.loads.items() if copy in load.copies]
        for _, load in waiters:
            load.copies.remove(copy)
            load.has_failed |= copy.target == DEVICE and count < len(copy.targets)
        return [sequence for sequence, load in waiters if not load.copies]

    def finish_load(self, sequence: Sequence) -> None:
        load = self.loads.pop(sequence)
        self.tokens_reused.update(load.tokens)
        for block, hashed in load.bounded:
            self.tiers.pools(1)[DEVICE].publish(block, hashed)
        if load.end * self._size > sequence.computed:
            self.confirm(sequence, load.end * self._size)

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

    def detach(self, sequence: Sequence) -> Holding:
        bounded, load = self.bounded.detach(sequence) if self.bounded else [], self.loads.pop(sequence, None)
        holding, sequence.blocks = Holding(sequence.blocks, bounded, load.copies if load else set()), []
        if hashes := sequence.block_hashes[: sequence.computed // self._size]:
            self.recent.append(hashes)
        return holding

    def release(self, holding: Holding) -> None:
        if any(copy in self.tiers.copies for copy in holding.copies):
            self.unreleased.append(holding)
            return
        self.pool.release(holding.blocks)
        if self.bounded:
            self.bounded.release(holding.bounded)

    def _most_cached(self, sequence: Sequence) -> int:
        """In blocks. A token that needs logits is always computed."""
        return 0 if sequence.scores_prompt else (len(sequence) - 1) // self._size

    def _hashes(self, sequence: Sequence, start: int, end: int) -> Iterator[BlockHash]:
        return (sequence.block_hash(index, self._size) for index in range(start, end))

    def _is_faster(self, group: int, tier: int, start: int, blocks: int) -> bool:
        """Whether loading one block is, than computing so many."""
        return self.tiers.block_seconds(group, tier) <= self._compute_seconds(start, blocks)

    def _compute_seconds(self, start: int, blocks: int) -> float:
        cost, position = self._times.cost, start * self._size
        return cost.chunk(position, blocks * self._size) - cost.chunk(position, 0)

    def _loadable_end(self, sequence: Sequence, start: int, most: int) -> int:
        fast_enough = [tier for tier in (HOST, DISK) if self._is_faster(0, tier, (start + most) // 2, 1)]
        for index, hashed in enumerate(self._hashes(sequence, start, most), start):
            if self.tiers.lower_tier_of(0, hashed) not in fast_enough:
                return index
        return most

    def _fill(
        self, group: int, sequence: Sequence, count: int, hashes: list[BlockHash], load: Load
    ) -> list[int]:
        """Takes free blocks, and loads `hashes` from lower tiers into the first of them."""
        tiers = self.tiers
        if not (tiers.is_on and sequence.isolation is SHARED):
            return tiers.pools(group)[DEVICE].allocate(count)
        sources, most_seconds = (
            [tiers.lower_tier_of(group, one) for one in hashes],
            self._compute_seconds(0, load.end),
        )
        indices = {tier: [index for index, one in enumerate(sources) if one == tier] for tier in (HOST, DISK)}
        # First, or the saves that make room could evict the very blocks.
        copies = [
            tiers.load(group, tier, [hashes[one] for one in own], most_seconds)
            for tier, own in indices.items()
            if own
        ]
        blocks = tiers.allocate(group, count, load.copies)
        for copy in copies:
            copy.targets = [blocks[index] for index in indices[copy.source]]
            load.copies.add(copy)
            load.tokens[copy.source] += len(copy.targets) * self._size * (not group)
        return blocks

    def _hold_bounded(self, bounded: BoundedCache, sequence: Sequence, hit: Hit, load: Load) -> list[int]:
        wanted = bounded.blocks_to_resume(hit.end)
        hashes = list(self._hashes(sequence, wanted.start, wanted.stop))
        found = (
            {}
            if hit.is_from_peer
            else {one: at for one in hashes if (at := bounded.pool.find(one)) is not None}
        )
        bounded.pool.allocate(len(found), list(found.values()))
        missing = [one for one in hashes if one not in found]
        blocks = self._fill(1, sequence, len(missing), [] if hit.is_from_peer else missing, load)
        load.bounded = list(zip(blocks, missing, strict=True))
        if hit.is_from_peer and blocks:
            tokens = bounded.tokens_to_send(hit.end * self._size)
            load.fetches.append(Fetch(1, tokens, hashes, blocks[:1] * wanted.start + blocks))
        found.update(zip(missing, blocks, strict=True))
        return [found[one] for one in hashes]
