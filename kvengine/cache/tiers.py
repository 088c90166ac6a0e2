"""Which cached blocks are in host memory and on disk. No tensor: it only orders copies.

Each tier of each cache group is a `BlockPool`. The blocks that the device will evict next are saved to host
memory ahead of time, and go on from there to the disk. So a step never waits for a copy. If it takes a block
that is still being saved, that save is thrown away.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvengine.cache.block_pool import BlockPool
from kvengine.cache.limits import Limits
from kvrelay.blocks import DEVICE, DISK, HOST, TIERS, BlockHash

# What is left of a tier's past timings after each new one, and after a load that they advised against.
_MEMORY, _DOUBT = 0.75, 0.9


@dataclass(eq=False, slots=True)
class Copy:
    """Of blocks in a prefix's order. Those that touch the device must be made in the order given."""

    group: int
    source: int  # A tier.
    target: int
    hashes: list[BlockHash]
    sources: list[int]
    targets: list[int]
    most_seconds: float = 0  # For a load: beyond this, computing the blocks would have been faster.


class Place(NamedTuple):
    """While a block's place stays the same, so do the bytes there."""

    tier: int
    block: int
    generation: int


@dataclass
class _Timing:
    seconds: float = 0
    blocks: float = 0


@dataclass
class _Saving:
    copy: Copy
    generation: int  # The save stands if the block still has this one at the end.


@dataclass
class _Group:
    pools: tuple[BlockPool, ...]  # By tier.
    lead: int  # How many of the device's free blocks should be saved or blank.
    saving: dict[int, _Saving] = field(default_factory=dict)  # By the device's block.
    timings: list[_Timing] = field(default_factory=lambda: [_Timing() for _ in TIERS])
    unwritten: OrderedDict[BlockHash, None] = field(default_factory=OrderedDict)  # In host memory alone.
    writing: int = 0  # Blocks on their way to the disk.
    flushed: int = 0
    unwritable: list[int] = field(default_factory=list)

    @property
    def to_flush(self) -> int:
        """More would only push out the blocks that were flushed first."""
        device, _, disk = self.pools
        return max(0, min(device.free - device.expendable, disk.total - self.flushed)) if disk.free else 0


class Tiers:
    def __init__(self, limits: Limits, device_pools: Sequence[BlockPool]) -> None:
        self.is_on = any(host for host, _ in limits.tier_blocks)
        self.copies: dict[Copy, bool] = {}  # Those under way, with whether they are still wanted.
        self.blocks_out = self.blocks_in = 0
        # Told of a block's group, its hash and its fastest tier, whenever that may have changed.
        self.on_change: Callable[[int, BlockHash, int | None], None] = lambda group, hashed, tier: None
        self._unstarted: list[Copy] = []
        self._sizes, self._groups = limits.tier_blocks or ((0, 0),) * len(device_pools), list[_Group]()
        # In one step every stream may need a block, and prompts may need their windows or checkpoints.
        leads = 2 * limits.max_sequences, limits.blocks_for_prompts + 2
        for group, (pool, (host, disk), lead) in enumerate(
            zip(device_pools, self._sizes, leads, strict=False)
        ):
            lead = min(max(lead, pool.total // 16), -(-host // 4))
            self._groups.append(_Group((pool, BlockPool(host), BlockPool(disk)), lead))
            for tier, one in enumerate(self.pools(group)):
                one.on_cache_change = partial(self._note_change, group, tier)

    def pools(self, group: int) -> tuple[BlockPool, ...]:
        return self._groups[group].pools

    def tier_of(self, group: int, hashed: BlockHash) -> int | None:
        for tier, pool in enumerate(self._groups[group].pools):
            if pool.find(hashed) is not None:
                return tier
        return None

    def place_of(self, group: int, hashed: BlockHash) -> Place | None:
        for tier, pool in enumerate(self._groups[group].pools):
            if (block := pool.find(hashed)) is not None:
                return Place(tier, block, pool.generations[block])
        return None

    def lower_tier_of(self, group: int, hashed: BlockHash) -> int | None:
        _, host, disk = self._groups[group].pools
        return HOST if host.find(hashed) is not None else DISK if disk.find(hashed) is not None else None

    def block_seconds(self, group: int, tier: int) -> float:
        """To load one. 0 until that has been timed."""
        timing = self._groups[group].timings[tier]
        return timing.seconds / (timing.blocks or 1)

    def time_load(self, group: int, tier: int, blocks: int, seconds: float) -> None:
        timing = self._groups[group].timings[tier]
        timing.seconds, timing.blocks = _MEMORY * timing.seconds + seconds, _MEMORY * timing.blocks + blocks

    def doubt_timing(self, group: int, tier: int) -> None:
        """So that a tier that was slow once is tried again."""
        self._groups[group].timings[tier].seconds *= _DOUBT

    def restore_disk(self, group: int, blocks: Sequence[tuple[int, BlockHash]]) -> None:
        """What an earlier process left there, oldest first."""
        pool = self.pools(group)[DISK]
        held = set(pool.allocate(max((block + 1 for block, _ in blocks), default=0)))
        for block, hashed in blocks:
            pool.publish(block, hashed)
            pool.release([block])
        pool.release(sorted(held.difference(block for block, _ in blocks)))

    def give_up_disk(self) -> None:
        self._sizes = tuple((host, 0) for host, _ in self._sizes)
        self.retry_disk()

    def save_ahead(self) -> None:
        for group, one in enumerate(self._groups):
            device, host, _ = one.pools
            if 4 * (short := one.lead - device.expendable) >= one.lead:  # So that copies come in batches.
                self._save(group, min(short, host.free))

    def flush(self) -> None:
        """Moves the device's cache to the disk, newest first in case time runs out. Repeat it until done."""
        for group, one in enumerate(self._groups):
            while not (one.saving or one.writing) and (
                count := min(one.to_flush, -(-one.pools[HOST].free // 2))
            ):
                self._save(group, count, newest=True)
                one.flushed += count

    @property
    def is_flushed(self) -> bool:
        return not (self.copies or any(one.to_flush for one in self._groups))

    def allocate(self, group: int, count: int, waits_for: set[Copy]) -> list[int]:
        """Free blocks of the device. Nothing may write to them until the copies in `waits_for` end."""
        one = self._groups[group]
        device = one.pools[DEVICE]
        self._save(group, count - device.expendable)
        blocks = device.allocate(count)
        for block in blocks if one.saving else ():
            if (saving := one.saving.get(block)) and saving.generation + 1 == device.generations[block]:
                saving.generation += 1
                waits_for.add(saving.copy)
        return blocks

    def load(self, group: int, tier: int, hashes: list[BlockHash], most_seconds: float) -> Copy:
        """The caller gives the copy its `targets`."""
        pool = self.pools(group)[tier]
        sources = pool.allocate(len(hashes), pool.cached_prefix(hashes))
        return self._order(Copy(group, tier, DEVICE, hashes, sources, [], most_seconds))

    def take_copies(self) -> list[Copy]:
        copies, self._unstarted = self._unstarted, []
        return sorted(copies, key=lambda copy: copy.target == DEVICE)  # A load may go to a block being saved.

    def finish(self, copy: Copy, count: int, seconds: float) -> None:
        """Its first `count` blocks have been copied."""
        one, is_wanted = self._groups[copy.group], self.copies.pop(copy)
        if copy.target == HOST:
            self._saved(one, copy, count * is_wanted)
        elif copy.target == DISK:
            self._written(one, copy, count, is_wanted)
        else:
            self._loaded(one, copy, count, seconds)

    def retry_disk(self) -> None:
        """After a failed write, the disk tier keeps to the blocks that it has written, until this."""
        for one, (_, size) in zip(self._groups, self._sizes, strict=False):
            one.pools[DISK].release(one.unwritable)
            one.pools[DISK].total, one.unwritable = size, []

    def forget_cache(self) -> None:
        self.copies = dict.fromkeys(self.copies, False)
        for one in self._groups:
            for pool in one.pools[::-1]:
                pool.forget_cache()

    def _save(self, group: int, count: int, *, newest: bool = False) -> None:
        one = self._groups[group]
        device, host, _ = one.pools
        if not host.total:
            return
        aside = device.set_aside(count, newest=newest)
        wanted = [pair for pair in aside if not self._is_being_saved(one, pair[0])]
        if copy := self._copy_down(group, DEVICE, wanted, host.free):
            one.saving |= {block: _Saving(copy, device.generations[block]) for block in copy.sources}

    def _is_being_saved(self, one: _Group, block: int) -> bool:
        saving = one.saving.get(block)
        return saving is not None and saving.generation == one.pools[DEVICE].generations[block]

    def _copy_down(
        self, group: int, tier: int, blocks: Iterable[tuple[int, BlockHash]], most: int
    ) -> Copy | None:
        """Those that the next tier has already only count as used."""
        below, sources, hashes, known = (
            self.pools(group)[tier + 1],
            list[int](),
            list[BlockHash](),
            list[int](),
        )
        for block, hashed in blocks:
            if (twin := below.find(hashed)) is not None:
                known.append(twin)
            elif len(sources) < most:
                sources.append(block)
                hashes.append(hashed)
        below.release(below.allocate(len(known), known))
        if not sources:
            return None
        return self._order(Copy(group, tier, tier + 1, hashes, sources, below.allocate(len(sources))))

    def _order(self, copy: Copy) -> Copy:
        self.copies[copy] = True
        self._unstarted.append(copy)
        return copy

    def _saved(self, one: _Group, copy: Copy, count: int) -> None:
        device, host, disk = one.pools
        for index, (block, slot, hashed) in enumerate(
            zip(copy.sources, copy.targets, copy.hashes, strict=True)
        ):
            if (saving := one.saving.get(block)) and saving.copy is copy:
                del one.saving[block]
                if index < count and saving.generation == device.generations[block]:
                    host.publish(slot, hashed)
                    self.blocks_out += 1
                    if disk.total:
                        one.unwritten[hashed] = None
        self._write(copy.group)
        host.release(copy.targets)

    def _write(self, group: int) -> None:
        """A slow disk may hold up only half of host memory."""
        one = self._groups[group]
        _, host, disk = one.pools
        while (count := min(len(one.unwritten), disk.free, -(-host.total // 2) - one.writing)) > 0:
            hashes = [one.unwritten.popitem(last=False)[0] for _ in range(count)]
            if copy := self._copy_down(
                group, HOST, zip(host.cached_prefix(hashes), hashes, strict=True), count
            ):
                host.allocate(len(copy.sources), copy.sources)
                one.writing += len(copy.sources)

    def _written(self, one: _Group, copy: Copy, count: int, is_wanted: bool) -> None:
        _, host, disk = one.pools
        for slot, hashed in zip(copy.targets[: count * is_wanted], copy.hashes, strict=False):
            disk.publish(slot, hashed)
        disk.release(copy.targets[:count])
        if count < len(copy.targets):  # On a full disk, old blocks can still be overwritten.
            one.unwritable += copy.targets[count:]
            disk.total = len(disk.generations)
        host.release(copy.sources)
        one.writing -= len(copy.sources)
        self._write(copy.group)

    def _loaded(self, one: _Group, copy: Copy, count: int, seconds: float) -> None:
        pool = one.pools[copy.source]
        for slot in copy.sources[count:]:
            pool.unpublish(slot)
        pool.release(copy.sources)
        self.blocks_in += count
        self.time_load(copy.group, copy.source, max(1, count), seconds)
        if copy.source == HOST:  # The device has them now, and will save them again if it must.
            for slot in copy.sources:
                pool.evict_first(slot)

    def _note_change(self, group: int, tier: int, hashed: BlockHash, is_stored: bool) -> None:
        if tier == HOST and not is_stored:
            self._groups[group].unwritten.pop(hashed, None)
        is_plain = tier == DEVICE and (is_stored or not self.is_on)
        self.on_change(
            group, hashed, (DEVICE if is_stored else None) if is_plain else self.tier_of(group, hashed)
        )
