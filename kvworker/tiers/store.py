"""One rank's tiers. One thread copies to and from the device, one reads the disk, and one writes it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from kvengine.cache.tiers import Copy, Place
from kvengine.engine import Engine
from kvrelay.blocks import DEVICE, DISK, HOST, BlockHash, KvRegion
from kvrelay.errors import explained
from kvtransfer.pieces import reached
from kvtransfer.transfer import TransferError, Want
from kvworker.tiers.copies import Copied
from kvworker.tiers.disk import DiskBlocks
from kvworker.tiers.host import HostBlocks

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Even if computing the blocks would be faster, a read gets this long. One for a peer gets no more.
_LEAST_READ_SECONDS = 1.0
_SECONDS_BETWEEN_WARNINGS = 10


class TierStore:
    def __init__(self, engine: Engine) -> None:
        limits, stores = engine.limits, engine.runner.caches
        self.block_size, self._rank = limits.block_size, engine.rank.number
        self._sizes = limits.tier_blocks or ((0, 0),) * len(stores)
        self._host: list[HostBlocks] = []
        with explained("cannot reserve --swap-space"):
            for group, (store, (count, _)) in enumerate(zip(stores, self._sizes, strict=True)):
                is_state = bool(group) and limits.has_state
                self._host.append(
                    HostBlocks(store, 1 if is_state else self.block_size, count, is_state=is_state)
                )
        self.disk: list[DiskBlocks] = []
        self._first_kv_id = engine.kv_id
        self._copier, self._reader, self._writer = (
            ThreadPoolExecutor(1, one) for one in ("copy", "read", "write")
        )
        self._warned_at: dict[str, float] = {}

    def time_loads(self) -> list[Copied]:
        """From host memory, by cache group. It overwrites blocks, so neither tier may be in use yet."""

        def time_load(host: HostBlocks, count: int) -> Copied:
            blocks, slots = [0] * count, [host[slot] for slot in range(count)]
            host.gather(blocks, slots)
            return min(_timed(count, host.scatter, blocks, slots) for _ in range(2))

        counts = (min(host.batch, size, 64) for host, (size, _) in zip(self._host, self._sizes, strict=True))
        return [*self._copier.map(time_load, self._host, counts)]

    def open_disk(self, folder: Path) -> None:
        self.disk = [
            DiskBlocks(folder, group, self._rank, host.block_bytes, count)
            for group, (host, (_, count)) in enumerate(zip(self._host, self._sizes, strict=True))
        ]

    def erase_disk(self, kv_id: str) -> None:
        """Later blocks have that KV id."""

        def erase() -> None:
            for disk in self.disk:  # The folder is named for the first, which a restarted worker has again.
                disk.salt = b"" if kv_id == self._first_kv_id else kv_id.encode()
            try:
                for disk in self.disk:
                    disk.keep_only(0)
            except OSError as error:
                self._warn("erase", error)

        self._writer.submit(erase)

    def close(self) -> None:
        """Its files stay open, since a thread may be stuck in one."""
        for threads in (self._copier, self._reader, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    def copy(self, copy: Copy) -> Awaitable[Copied]:
        host, count = self._host[copy.group], len(copy.sources)
        if copy.source == DISK:
            return self._load_from_disk(copy)
        if copy.target == DISK:
            return _on(self._writer, lambda: self._write(copy))
        blocks, slots = (copy.sources, copy.targets) if copy.target == HOST else (copy.targets, copy.sources)
        move = host.gather if copy.target == HOST else host.scatter
        return _on(self._copier, lambda: _timed(count, move, blocks, [host[slot] for slot in slots]))

    async def read(self, want: Want, places: list[Place], region: KvRegion, out: Tensor) -> None:
        host = self._host[want.group]
        if region.tokens.stop > len(places) * len(host.region.tokens):
            raise TransferError(f"cache group {want.group} has no {region}")
        by_tier = {tier: [at for at, one in enumerate(places) if one.tier == tier] for tier in (DEVICE, DISK)}
        if len(by_tier[DEVICE]) == len(places):
            await reached(host.store.gather([one.block for one in places], region, out))
            return
        slots, hashes = [places[at].block for at in by_tier[DISK]], [want.hashes[at] for at in by_tier[DISK]]
        read = await self._read_disk(want.group, slots, hashes, _LEAST_READ_SECONDS) if slots else []
        if len(read) < len(slots):
            raise TransferError("the source could not read the prefix from its disk")

        def assemble() -> None:
            gathered = host.new_blocks(len(by_tier[DEVICE])).unbind()
            host.gather([places[at].block for at in by_tier[DEVICE]], gathered)
            blocks = dict(zip(by_tier[DEVICE] + by_tier[DISK], [*gathered, *read], strict=True))
            host.join(
                [blocks[at] if at in blocks else host[one.block] for at, one in enumerate(places)],
                region,
                out,
            )

        work = self._copier.submit(assemble)
        try:
            await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if not work.cancel():  # `out` is about to go to another link.
                work.exception()
            raise

    async def _load_from_disk(self, copy: Copy) -> Copied:
        """Only the device's thread writes to the blocks, so a read that hangs can be left behind."""
        host, started, done = self._host[copy.group], time.perf_counter(), 0
        deadline = started + max(_LEAST_READ_SECONDS, copy.most_seconds)
        for first in range(0, len(copy.sources), host.batch):
            part, seconds = slice(first, first + host.batch), deadline - time.perf_counter()
            blocks = await self._read_disk(copy.group, copy.sources[part], copy.hashes[part], seconds)
            await _on(self._copier, partial(host.scatter, copy.targets[part][: len(blocks)], blocks))
            if (done := done + len(blocks)) < min(part.stop, len(copy.sources)):
                break
        return Copied(done, time.perf_counter() - started)

    async def _read_disk(
        self, group: int, slots: list[int], hashes: list[BlockHash], seconds: float
    ) -> list[Tensor]:
        """Up to the first that fails."""
        blocks: list[Tensor] = []

        def read() -> None:
            for slot, hashed, block in zip(
                slots, hashes, self._host[group].new_blocks(len(slots)), strict=True
            ):
                self._disk_of(group).read(slot, hashed, _bytes_of(block))
                blocks.append(block)

        try:
            await asyncio.wait_for(_on(self._reader, read), seconds)
        except OSError as error:  # A time-out is one too.
            self._warn("read", error)
        return blocks[:]

    def _write(self, copy: Copy) -> Copied:
        blocks, done = [_bytes_of(self._host[copy.group][slot]) for slot in copy.sources], 0
        try:
            for _ in self._disk_of(copy.group).write(copy.targets, copy.hashes, blocks):
                done += 1
        except OSError as error:
            self._warn("write", error)
        return Copied(done, 0)

    def _disk_of(self, group: int) -> DiskBlocks:
        if not self.disk:
            raise OSError(f"rank {self._rank} could not open its files")
        return self.disk[group]

    def _warn(self, verb: str, error: OSError) -> None:
        if (now := time.monotonic()) >= self._warned_at.get(verb, -math.inf) + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[verb] = now
            log.warning("cannot %s KV under --kv-disk-path: %s", verb, str(error) or "the disk is too slow")


def _on(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Awaitable[Result]:
    return asyncio.wrap_future(threads.submit(work))


def _timed(count: int, move: Callable[..., None], blocks: Sequence[int], slots: Sequence[Tensor]) -> Copied:
    started = time.perf_counter()
    move(blocks, slots)
    return Copied(count, time.perf_counter() - started)


def _bytes_of(block: Tensor) -> memoryview:
    return block.view(-1).numpy().data
