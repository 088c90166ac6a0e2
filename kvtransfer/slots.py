"""Staging slots that all of a rank's links share, and who gets the next one."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvtransfer.transfer import TransferError

# A piece takes milliseconds. This is as long as a link waits for a frozen peer.
_OVERDUE_SECONDS = 4.0

# Stands for a link, and ends it for the reason given.
Holder = Callable[[str], None]


@dataclass(eq=False)
class Lease:
    """One piece's slots. It has several only if its source's slots are larger."""

    holder: Holder
    slots: range
    data: Tensor
    since: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class _Waiter(NamedTuple):
    holder: Holder
    size: int
    lease: asyncio.Future[Lease]


class Slots:
    """A link gets a slot only while it holds fewer than are free, so a stuck one leaves half for the rest.

    If stuck links do take them all, those that are overdue are ended.
    """

    def __init__(self, memory: Tensor) -> None:
        """`memory` is `[slot, byte]`."""
        self.memory, self.slot_bytes = memory.view(-1), memory.shape[1]
        self._leases: list[Lease | None] = [None] * len(memory)
        self._waiters: list[_Waiter] = []

    @property
    def used(self) -> int:
        return len(self._leases) - self._leases.count(None)

    async def take(self, holder: Holder, size: int) -> Lease:
        if not 0 < size <= len(self.memory):
            raise TransferError(f"a piece of {size} bytes does not fit the staging arena")
        waiter = _Waiter(holder, size, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._grant()
        try:
            while not waiter.lease.done():
                await asyncio.wait([waiter.lease], timeout=_OVERDUE_SECONDS / 8)
                if not (waiter.lease.done() or self._held_by(holder)):
                    self._evict_overdue()
        except BaseException:
            if waiter.lease.done():
                self.release(waiter.lease.result())
            else:
                self._waiters.remove(waiter)
                self._grant()
            raise
        return waiter.lease.result()

    def release(self, lease: Lease) -> None:
        assert not lease.ended.is_set()
        lease.ended.set()
        for slot in lease.slots:
            self._leases[slot] = None
        self._grant()

    def _held_by(self, holder: Holder) -> int:
        return sum(lease is not None and lease.holder == holder for lease in self._leases)

    def _grant(self) -> None:
        for waiter in self._waiters[:]:
            free, count = self._leases.count(None), -(-waiter.size // self.slot_bytes)
            if (held := self._held_by(waiter.holder)) and held + count > free:
                continue
            starts = range(len(self._leases) - count + 1)
            first = next((at for at in starts if not any(self._leases[at : at + count])), None)
            if first is None:  # Smaller pieces must not keep overtaking it.
                return
            start = first * self.slot_bytes
            lease = Lease(
                waiter.holder, range(first, first + count), self.memory[start : start + waiter.size]
            )
            self._leases[first : first + count] = [lease] * count
            self._waiters.remove(waiter)
            waiter.lease.set_result(lease)

    def _evict_overdue(self) -> None:
        cutoff = time.monotonic() - _OVERDUE_SECONDS
        for holder in {lease.holder for lease in self._leases if lease and lease.since < cutoff}:
            holder(f"the link kept a staging slot for {_OVERDUE_SECONDS:g} s while others waited")
