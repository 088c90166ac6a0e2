"""Sends and receives KV.

Each copy to or from the pool is started on the event loop, right after the check that the blocks
are still this sequence's. So a slow move can never touch blocks that have changed hands.
"""

import asyncio
import logging
from contextlib import aclosing
from functools import partial
from typing import cast

from torch import Tensor

from kvengine.backends.base import KvStore
from kvrelay.blocks import KvRegion
from kvtransfer.move import MoveError, Want, WithdrawnError, regions
from kvtransfer.pieces import Load, Loads, reached
from kvtransfer.transport import Transport
from kvworker.changes import Changes
from kvworker.state import Pull, WorkerState

log = logging.getLogger(__name__)


class Mover:
    def __init__(self, store: KvStore, state: WorkerState, changes: Changes, transport: Transport) -> None:
        self._store = store
        self._state, self._changes, self._transport = state, changes, transport
        self._pulls: dict[asyncio.Task[None], str] = {}
        transport.offer(self._send)

    def start(self, pull: Pull) -> None:
        self._pulls[task := asyncio.create_task(self._receive(pull))] = pull.key
        task.add_done_callback(self._pulls.pop)

    def cancel_released(self) -> None:
        for task, key in self._pulls.items():
            if key not in self._state.incoming:
                task.cancel()

    async def _send(self, want: Want, piece_bytes: int) -> Loads:
        """Follows the prefill, sending each chunk's KV as its step ends."""
        geometry, sent = self._store.geometry, want.tokens.start
        while sent < want.tokens.stop:
            stored = min(self._state.offered(want).computed, want.tokens.stop)
            if stored <= sent:
                await self._changes.wait()
                continue
            for region in regions(geometry, range(sent, stored), piece_bytes):
                yield Load(region, geometry.wire_bytes(region), partial(self._gather, want, region))
            sent = stored

    async def _gather(self, want: Want, region: KvRegion, out: Tensor) -> None:
        await reached(self._store.gather(self._state.offered(want).blocks, region, out))
        self._state.offered(want)  # A GPU copies later, when the blocks may have been released.
        self._state.kv_bytes_sent += len(out)

    async def _receive(self, first: Pull) -> None:
        key, pull = first.key, cast(Pull | None, first)
        try:
            while pull:
                async with aclosing(self._transport.pull(pull.address, pull.want)) as pieces:
                    async for region, data in pieces:
                        blocks = self._state.accept_piece(key, region, len(data))
                        await reached(self._store.scatter(blocks, region, data))
                pull = self._state.pull_ended(key)
        except Exception as error:  # Whatever went wrong, the router must hear of it.
            if not isinstance(error, WithdrawnError):
                log.warning("move of %s failed: %s", key, error, exc_info=not isinstance(error, MoveError))
            self._state.pull_failed(key)
        self._changes.announce()
