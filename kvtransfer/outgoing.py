"""The source's end of a link."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from typing import Any

import grpc

from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer import frames
from kvtransfer.backends import BACKENDS
from kvtransfer.backends.base import LENT, Endpoint, Header, Sender
from kvtransfer.pieces import Load, Source, range_of, span_of
from kvtransfer.slots import Lease
from kvtransfer.transfer import TransferError, Want, WithdrawnError


class TransferService:
    def __init__(
        self, local: Endpoint, source: Source, server: grpc.aio.Server, *, allows_nixl: bool
    ) -> None:
        """The receiver chooses the backend, but cannot make this worker open NIXL's port."""
        self._local, self._source, self._allows_nixl = local, source, allows_nixl
        link: Any = grpc.stream_stream_rpc_method_handler(self._link, pb.LinkRequest.FromString)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(frames.SERVICE, {"Link": link})]
        )
        self.closing: set[asyncio.Task[None]] = set()

    async def _link(self, requests: AsyncIterator[pb.LinkRequest], context: Any) -> None:
        requests = aiter(requests)
        opening = (await anext(requests, pb.LinkRequest())).open
        try:
            if opening.transport not in BACKENDS:
                raise TransferError(f"there is no transport {opening.transport!r}")
            if opening.transport == "nixl" and not self._allows_nixl:
                raise TransferError("the source has TLS, or another --kv-transport than nixl or auto")
            sender = BACKENDS[opening.transport][0](self._local, opening)
        except Exception as error:  # Whatever the cause, the receiver can try another transport.
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        try:
            await _OutgoingLink(sender, self._source, context).serve(requests)
        except ExceptionGroup as errors:
            await context.abort(grpc.StatusCode.ABORTED, str(errors.exceptions[0]) or repr(errors))
        finally:
            # In a task of its own, so that the receiver hears of the end without waiting for it.
            self.closing.add(task := asyncio.create_task(sender.close()))
            task.add_done_callback(self.closing.discard)


class _OutgoingLink:
    def __init__(self, sender: Sender, source: Source, context: Any) -> None:
        self._sender, self._source, self._context = sender, source, context
        self._transfers: dict[int, asyncio.Task[None]] = {}
        self._outbox: asyncio.Queue[pb.LinkResponse] = asyncio.Queue()
        self._places: asyncio.Queue[pb.LinkRequest.Place] = asyncio.Queue()
        self._evictions: asyncio.Queue[str] = asyncio.Queue()
        self._leases: dict[int, Lease] = {}  # By the slot in the piece's header.
        # Unless the arena's slots are lent, a header's slot is only a credit, which bounds what is under way.
        self._lends, self._credits = sender.offer.slots == LENT, asyncio.Queue[int]()
        for credit in range(sender.offer.slots):
            self._credits.put_nowait(credit)

    async def serve(self, requests: AsyncIterator[pb.LinkRequest]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                own = tasks.create_task(self._write()), tasks.create_task(self._end_if_evicted())
                async for request in requests:
                    self._handle(request, tasks)
                for task in (*own, *self._transfers.values()):
                    task.cancel()
        finally:
            # The receiver may yet read them, but it gets no `End`, so it will not trust what it reads.
            for slot in list(self._leases):
                self._release(slot)

    async def send(self, message: pb.LinkResponse) -> None:
        await self._context.write(frames.encode(message))

    async def next_place(self) -> pb.LinkRequest.Place:
        return await self._places.get()

    def _handle(self, request: pb.LinkRequest, tasks: asyncio.TaskGroup) -> None:
        match request.WhichOneof("kind"):
            case "pull":
                self._transfers[request.pull.move] = tasks.create_task(self._answer(request.pull))
            case "cancel" if request.cancel in self._transfers:
                self._transfers.pop(request.cancel).cancel()
            case "free":
                for slot in request.free.slots:
                    (self._release if self._lends else self._credits.put_nowait)(slot)
            case "place":
                self._places.put_nowait(request.place)

    async def _end_if_evicted(self) -> None:
        raise TransferError(await self._evictions.get())

    async def _write(self) -> None:
        """The only writer, so that cancelling a transfer can never part a header from its bytes."""
        sender = self._sender
        await self.send(pb.LinkResponse(offer=sender.offer))
        await sender.connect(self)
        while True:
            message = await self._outbox.get()
            if message.HasField("piece"):
                data = self._leases[message.piece.slot].data
                await self._context.write(frames.encode(message, sender.enclose(message.piece, data)))
                await sender.push(data)
                if not self._lends:
                    self._release(message.piece.slot)
            else:
                await self.send(message)

    async def _answer(self, pull: pb.LinkRequest.Pull) -> None:
        end, leases = pb.LinkResponse.End(move=pull.move), list[Lease]()
        tokens, heads = range_of(pull.tokens), range_of(pull.kv_heads) or None
        want = Want(pull.key, pull.kv_id, tokens, heads, pull.cache_group, tuple(pull.block_hashes))
        try:
            async with aclosing(self._source(want, self._sender.offer.slot_bytes)) as loads:
                async for load in loads:
                    leases.append(await self._stage(pull.move, load))
                    await asyncio.sleep(0)  # Lets this piece leave while the next is gathered.
            for lease in leases:  # The `End` vouches that each piece was read while it had its slot.
                await lease.ended.wait()
        except TransferError as error:
            end.error, end.withdrawn = str(error), isinstance(error, WithdrawnError)
        self._outbox.put_nowait(pb.LinkResponse(end=end))
        del self._transfers[pull.move]

    async def _stage(self, transfer: int, load: Load) -> Lease:
        slots = self._sender.slots
        with ExitStack() as undo:
            if not self._lends:
                undo.callback(self._credits.put_nowait, credit := await self._credits.get())
            undo.callback(slots.release, lease := await slots.take(self._evictions.put_nowait, load.size))
            await load.fill(lease.data)
            undo.pop_all()
        slot, region = lease.slots.start if self._lends else credit, load.region
        layers, heads, tokens = map(span_of, (region.layers, region.heads, region.tokens))
        header = Header(
            move=transfer, layers=layers, kv_heads=heads, tokens=tokens, slot=slot, size_bytes=load.size
        )
        self._leases[slot] = lease
        self._outbox.put_nowait(pb.LinkResponse(piece=header))
        return lease

    def _release(self, slot: int) -> None:
        self._sender.slots.release(self._leases.pop(slot))
