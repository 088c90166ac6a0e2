"""The receiver's end of a link."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple, cast

import grpc

from kvrelay.blocks import KvRegion
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer import frames
from kvtransfer.backends import BACKENDS
from kvtransfer.backends.base import Endpoint, Receiver
from kvtransfer.machine import this_machine
from kvtransfer.pieces import Piece, Pieces, range_of, span_of
from kvtransfer.slots import Lease
from kvtransfer.transfer import TransferError, Want, WithdrawnError

log = logging.getLogger(__name__)

# Opening a link again takes milliseconds, or with NCCL about a second.
_IDLE_SECONDS = 60.0


class _Arrival(NamedTuple):
    piece: Piece
    slot: int  # The source's.
    lease: Lease | None


class UnreachableError(TransferError):
    """The source did not answer, so no other transport would do better."""


def describe(error: BaseException) -> str:
    text = (error.details() or error.code().name) if isinstance(error, grpc.aio.AioRpcError) else str(error)
    return (text or type(error).__name__).splitlines()[0]


class IncomingLink:
    """`open` it, keep `run` running, and `close` it however either ends."""

    def __init__(self, local: Endpoint, address: str, transport: str) -> None:
        self.transport, self._local = transport, local
        self._channel = local.network.channel(address)
        self._call: Any = self._channel.stream_stream(
            f"/{frames.SERVICE}/Link", pb.LinkRequest.SerializeToString, frames.decode
        )(metadata=local.network.metadata)
        self._receiver: Receiver | None = None
        self._inboxes: dict[int, asyncio.Queue[_Arrival | TransferError | None]] = {}  # None: all has come.
        self._outbox: asyncio.Queue[pb.LinkRequest] = asyncio.Queue()
        self._slot_count, self._finished_slots = 0, list[int]()
        self._transfer_numbers = itertools.count()
        self._failure: str | None = None
        self._reader: asyncio.Task[None] | None = None
        self._writer: asyncio.Task[None] | None = None
        self._landing: Lease | None = None  # Of the piece that is being received.
        self._last_used = time.monotonic()

    async def open(self) -> None:
        machine = this_machine(for_cuda=bool(gpu := self._local.gpu))
        opening = pb.LinkRequest.Open(transport=self.transport, gpu=gpu, machine=machine)
        try:
            with suppress(asyncio.InvalidStateError):  # The call has ended; reading says why.
                await self._call.write(pb.LinkRequest(open=opening))
            offer = (await self._call.read())[0].offer
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            raise (TransferError if refused else UnreachableError)(describe(error)) from error
        self._slot_count, self._writer = offer.slots, asyncio.create_task(self._write())
        self._receiver = BACKENDS[self.transport][1](self._local, self.transport, offer)
        await self._receiver.connect(self)

    async def run(self) -> None:
        """Returns when the link is idle, or is lost and has failed its transfers."""
        reader = self._reader = asyncio.create_task(self._read())
        self._last_used = time.monotonic()
        try:
            while not reader.done() and (patience := _IDLE_SECONDS - self._idle_seconds()) > 0:
                await asyncio.wait([reader], timeout=patience)
        finally:
            self._end("the link was closed")
            for inbox in self._inboxes.values():
                inbox.put_nowait(TransferError(self._failure))

    async def close(self) -> None:
        """Never raises, so that a broken backend cannot keep the next one from being tried."""
        tasks = [task for task in (self._reader, self._writer) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._channel.close()
        try:
            if self._receiver:
                await self._receiver.close()
        except Exception as error:
            log.warning("closing a link by %s: %s", self.transport, describe(error))
        self._release(self._landing)

    def send(self, request: pb.LinkRequest) -> None:
        self._outbox.put_nowait(request)

    async def next_message(self) -> pb.LinkResponse:
        return (await self._next_frame())[0]

    async def pull(self, want: Want) -> Pieces:
        if self._failure:
            raise TransferError(self._failure)
        transfer = next(self._transfer_numbers)
        inbox = self._inboxes[transfer] = asyncio.Queue()
        pull = pb.LinkRequest.Pull(
            move=transfer, key=want.key, kv_id=want.kv_id, tokens=span_of(want.tokens), cache_group=want.group
        )
        pull.block_hashes.extend(want.hashes)
        if want.heads:
            pull.kv_heads.CopyFrom(span_of(want.heads))
        self.send(pb.LinkRequest(pull=pull))
        try:
            while isinstance(delivery := await inbox.get(), _Arrival):
                try:
                    yield delivery.piece
                finally:
                    self._free(delivery)
            if delivery:
                raise delivery
        finally:
            del self._inboxes[transfer]
            self._last_used = time.monotonic()
            self.send(pb.LinkRequest(cancel=transfer))
            while not inbox.empty():
                if isinstance(delivery := inbox.get_nowait(), _Arrival):
                    self._free(delivery)

    def _idle_seconds(self) -> float:
        return 0 if self._inboxes else time.monotonic() - self._last_used

    def _end(self, reason: str) -> None:
        assert self._reader
        self._failure = self._failure or reason
        self._reader.cancel()

    async def _next_frame(self) -> tuple[pb.LinkResponse, memoryview]:
        if (frame := await self._call.read()) is grpc.aio.EOF:
            raise TransferError("the link was closed")
        return cast(tuple[pb.LinkResponse, memoryview], frame)

    async def _read(self) -> None:
        try:
            while True:
                await self._deliver(*await self._next_frame())
        except Exception as error:  # Each backend has errors of its own.
            self._failure = describe(error)

    async def _deliver(self, message: pb.LinkResponse, enclosed: memoryview) -> None:
        assert self._receiver
        if message.HasField("piece"):
            header, slots = message.piece, self._receiver.slots
            region = KvRegion(*map(range_of, (header.layers, header.kv_heads, header.tokens)))
            lease = self._landing = await slots.take(self._end, header.size_bytes) if slots else None
            data = await self._receiver.receive(header, enclosed, lease.data if lease else None)
            arrival, self._landing = _Arrival(Piece(region, data), header.slot, lease), None
            if header.move in self._inboxes:
                self._inboxes[header.move].put_nowait(arrival)
            else:
                self._free(arrival)
        elif (end := message.end).move in self._inboxes:
            kind = WithdrawnError if end.withdrawn else TransferError
            self._inboxes[end.move].put_nowait(kind(end.error) if end.error else None)

    def _free(self, arrival: _Arrival) -> None:
        """Half the source's slots at a time, since a small message costs as much as copying a megabyte."""
        self._release(arrival.lease)
        self._finished_slots.append(arrival.slot)
        if 2 * len(self._finished_slots) >= self._slot_count:
            self.send(pb.LinkRequest(free=pb.LinkRequest.Free(slots=self._finished_slots)))
            self._finished_slots.clear()

    def _release(self, lease: Lease | None) -> None:
        if lease:
            assert self._receiver
            assert self._receiver.slots
            self._receiver.slots.release(lease)

    async def _write(self) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The reading side reports it.
            while True:
                await self._call.write(await self._outbox.get())
