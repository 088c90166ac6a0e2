"""Stands in for a `TierStore`. A copy touches its blocks as it ends, when a mistake does most harm."""

import asyncio
from collections.abc import Awaitable
from typing import Any, cast

from kvengine.cache.limits import Limits
from kvengine.cache.tiers import Copy, Place
from kvrelay.blocks import DEVICE, DISK, BlockHash, KvRegion
from kvsim.cluster.fake_device import FakeDevice, Kv
from kvsim.cluster.network import Node
from kvtransfer.transfer import TransferError, Want
from kvworker.tiers.copies import Copied

# By cache group and slot. It outlives the worker.
FakeDisk = dict[tuple[int, int], tuple[BlockHash, list[Kv]]]


class FakeTiers:
    def __init__(self, node: Node, device: FakeDevice, limits: Limits, disk: FakeDisk) -> None:
        self.block_size, self.disk = limits.block_size, disk
        self.fails_writes = False
        self._node, self._pools, self._host = node, device.pools, FakeDisk()
        self._positions = [range(limits.block_size), range(1 if limits.has_state else limits.block_size)]
        self._device_busy_until = self._disk_busy_until = 0.0

    def copy(self, copy: Copy) -> Awaitable[Copied]:
        node, done = self._node, asyncio.get_running_loop().create_future()
        node.hooks.copy_began.fire(cast(Any, node), copy)
        end = node.clock.now
        seconds = node.timing.copy(node.address, copy)
        if DISK in (copy.source, copy.target):
            end = self._disk_busy_until = max(end, self._disk_busy_until) + seconds
        if DEVICE in (copy.source, copy.target):
            end = self._device_busy_until = (
                max(end, self._device_busy_until) + (copy.source != DISK) * seconds + 1e-9
            )
        node.clock.at(end, node.do, lambda: done.set_result(Copied(self._make(copy), seconds)))
        return done

    async def read(self, want: Want, places: list[Place], region: KvRegion, out: Any) -> None:
        node, passed = self._node, asyncio.Event()
        if any(place.tier != DEVICE for place in places):
            node.after(node.timing.report(), passed.set)
            await passed.wait()
        blocks = [
            self._get(want.group, one.tier, one.block, hashed)
            for one, hashed in zip(places, want.hashes, strict=True)
        ]
        if None in blocks:
            raise TransferError("a block is damaged")
        out[:] = [value for block in blocks for value in block or ()][
            region.tokens.start : region.tokens.stop
        ]

    def _make(self, copy: Copy) -> int:
        group = copy.group
        for count, (source, target, hashed) in enumerate(
            zip(copy.sources, copy.targets, copy.hashes, strict=True)
        ):
            values = self._get(group, copy.source, source, hashed)
            if values is None or (copy.target == DISK and self.fails_writes):
                return count
            if copy.target == DEVICE:
                self._pools[group].write([target], self._positions[group], values)
            else:
                (self.disk if copy.target == DISK else self._host)[group, target] = hashed, values
        return len(copy.sources)

    def _get(self, group: int, tier: int, block: int, hashed: BlockHash) -> list[Kv] | None:
        """Only the disk has checksums."""
        if tier == DEVICE:
            return self._pools[group].read([block], self._positions[group])
        stored, values = (
            self.disk.get((group, block), (b"", [])) if tier == DISK else self._host[group, block]
        )
        return values if tier != DISK or stored == hashed else None
