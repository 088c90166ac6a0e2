"""Sends and receives KV.

Each read or write of the pool happens on the event loop, right after the check that the blocks
are still this sequence's. So a slow move can never touch blocks that have changed hands.
"""

import asyncio
import logging
from contextlib import aclosing

from kvengine.engine import Engine
from kvtransfer.move import MoveError, Piece, Want, WithdrawnError, regions
from kvtransfer.transport import Pieces, Transport
from kvworker.changes import Changes
from kvworker.state import Pull, WorkerState

log = logging.getLogger(__name__)


class Mover:
    def __init__(self, engine: Engine, state: WorkerState, changes: Changes, transport: Transport) -> None:
        self._cache, self._geometry = engine.runner.cache, engine.geometry
        self._state, self._changes, self._transport = state, changes, transport
        self._pulls: dict[str, asyncio.Task[None]] = {}
        transport.offer(self._send)

    def start(self, pull: Pull) -> None:
        task = self._pulls[pull.key] = asyncio.create_task(self._receive(pull))
        task.add_done_callback(lambda _: self._pulls.pop(pull.key))

    def cancel_released(self) -> None:
        for key in self._pulls.keys() - self._state.incoming.keys():
            self._pulls[key].cancel()

    async def _send(self, want: Want) -> Pieces:
        """Follows the prefill, sending each chunk's KV as its step ends."""
        sent = want.tokens.start
        while sent < want.tokens.stop:
            stored = min(self._state.offered(want).computed, want.tokens.stop)
            if stored <= sent:
                await self._changes.wait()
                continue
            for region in regions(self._geometry, range(sent, stored)):
                piece = Piece.of(region, self._cache.read(self._state.offered(want).blocks, region))
                self._state.kv_bytes_sent += len(piece.data)
                yield piece
            sent = stored

    async def _receive(self, pull: Pull) -> None:
        try:
            async with aclosing(self._transport.pull(pull.address, pull.want)) as pieces:
                async for piece in pieces:
                    self._cache.write(self._state.accept_piece(pull.key, piece), piece.region, piece.data)
            self._state.pull_ended(pull.key)
        except Exception as error:  # Whatever went wrong, the router must hear of it.
            if not isinstance(error, WithdrawnError):
                log.warning(
                    "move of %s failed: %s", pull.key, error, exc_info=not isinstance(error, MoveError)
                )
            self._state.pull_failed(pull.key)
        self._changes.announce()
