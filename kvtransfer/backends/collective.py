"""`nccl` between GPUs, and `gloo`, which is the same code on host memory.

A link has a communicator of two ranks to itself, so workers can join and leave. NCCL matches
sends to receives by order alone: both ends follow the order of the link's headers, on one thread
each. Every wait has a deadline, and closing aborts whatever still waits.
"""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kvengine.distributed.launch_order import launching
from kvengine.distributed.process_groups import gloo_group, host_store, join_store, nccl_group
from kvengine.distributed.ranks import Rank
from kvengine.platform.device import CPU
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends.base import Endpoint, Header, Offer, Receiver, Sender, ToReceiver, ToSource
from kvtransfer.transfer import TransferError

_SENDER, _RECEIVER = 0, 1
_CONNECT_DEADLINE = timedelta(seconds=30)
_PIECE_DEADLINE = timedelta(seconds=8)


def why_no_nccl(local: Endpoint) -> str | None:
    if not local.device.is_gpu:
        return "NCCL needs GPUs, and this worker is on the CPU"
    return None if dist.is_nccl_available() else f"torch {torch.__version__} was built without NCCL"


class _Channel:
    def __init__(self, local: Endpoint, transport: str, rank: int) -> None:
        if transport == "nccl" and (reason := why_no_nccl(local)):
            raise TransferError(reason)
        self._local, self._transport, self._rank = local, transport, rank
        self._device = local.device if transport == "nccl" else CPU
        self._stream, self._thread = self._device.new_stream(urgency=1), ThreadPoolExecutor(1, transport)
        self._group: Any = None
        self._piece: Future[None] | None = None

    async def connect(self, store: Callable[[], Any]) -> None:
        def meet() -> None:
            self._group = self._new_group(store())
            # NCCL connects at the first use, inside the call. Taking a turn for that could deadlock.
            self._transfer(self._device.shared_buffer(1), _CONNECT_DEADLINE, nullcontext())

        async with asyncio.timeout(_CONNECT_DEADLINE.total_seconds()):
            await asyncio.wrap_future(self._thread.submit(meet))

    async def transfer(self, data: Tensor) -> None:
        turn = launching(self._device.torch)
        self._piece = self._thread.submit(self._transfer, data, _PIECE_DEADLINE, turn)
        await asyncio.wrap_future(self._piece)

    async def close(self) -> None:
        def drop() -> None:
            self._group = None  # Its destructor can block, so not on the event loop.
            self._local.device.synchronize()

        try:
            await asyncio.to_thread(lambda: self._group is None or self._group.abort())
        finally:
            self._thread.submit(drop)
            self._thread.shutdown(wait=False)
            if self._piece:  # Until its deadline, Gloo may still write to the slot.
                await asyncio.gather(asyncio.wrap_future(self._piece), return_exceptions=True)

    def _transfer(self, data: Tensor, deadline: timedelta, turn: AbstractContextManager[object]) -> None:
        with self._device.on(self._stream):
            start = self._group.send if self._rank == _SENDER else self._group.recv
            with turn:
                work = start([data], 1 - self._rank, 0)
            work.wait(deadline)
            self._device.mark().synchronize()

    def _new_group(self, store: Any) -> Any:
        rank = Rank(self._rank, 2)
        if self._transport == "gloo":
            return gloo_group(store, rank, self._local.host, _CONNECT_DEADLINE)
        return nccl_group(store, rank, self._device, _CONNECT_DEADLINE, is_abortable=True)


class CollectiveSender(Sender):
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None:
        is_nccl = opening.transport == "nccl"
        self._channel = _Channel(local, opening.transport, _SENDER)
        if is_nccl and not opening.gpu:
            raise TransferError("NCCL needs GPUs, and the receiver is on the CPU")
        # With a host id of its own, a process looks to NCCL like another machine.
        if is_nccl and opening.gpu == local.gpu and "NCCL_HOSTID" not in os.environ:
            raise TransferError("NCCL refuses two ranks on one GPU")
        self._store = host_store(local.host, _CONNECT_DEADLINE)
        self.slots = local.arena.for_sending(on_gpu=is_nccl)
        self.offer = Offer(
            slots=4, slot_bytes=self.slots.slot_bytes, store_host=local.host, store_port=self._store.port
        )

    async def connect(self, peer: ToReceiver) -> None:
        await self._channel.connect(lambda: self._store)

    async def push(self, data: Tensor) -> None:
        await self._channel.transfer(data)

    async def close(self) -> None:
        await self._channel.close()


class CollectiveReceiver(Receiver):
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None:
        self._offer, self._channel = offer, _Channel(local, transport, _RECEIVER)
        self.slots = local.arena.for_receiving(on_gpu=transport == "nccl")

    async def connect(self, peer: ToSource) -> None:
        host, port = self._offer.store_host, self._offer.store_port
        await self._channel.connect(lambda: join_store(host, port, _CONNECT_DEADLINE))

    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        assert into is not None
        await self._channel.transfer(into)
        return into

    async def close(self) -> None:
        await self._channel.close()
