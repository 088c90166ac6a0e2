"""`nixl`: the source writes each piece into a staging slot of the receiver's, by RDMA or else by TCP.

The receiver names the slot, and the source says when it has written. Reading would save those messages,
but over TCP, UCX aborts a process whose reader dies.
"""

import asyncio

from torch import Tensor

from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends.base import Endpoint, Header, Offer, Receiver, Sender, ToReceiver, ToSource
from kvtransfer.nixl_agents import WRITE_SECONDS, Agent, import_nixl
from kvtransfer.transfer import TransferError


class NixlSender(Sender):
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None:
        import_nixl(local.host)
        self.slots, self._agents = local.arena.for_sending(on_gpu=local.device.is_gpu), local.nixl_writers
        self.offer = Offer(slots=8, slot_bytes=self.slots.slot_bytes)
        self._writing: asyncio.Task[None] | None = None
        self._agents.add_link()

    async def connect(self, peer: ToReceiver) -> None:
        self._peer = peer
        try:
            await self._write(None)
        except TransferError as error:
            raise TransferError(
                f"{error}; let the workers reach each other on all ports, or use --kv-transport grpc"
            ) from None

    async def push(self, data: Tensor) -> None:
        await self._write(data)

    async def close(self) -> None:
        if self._writing:
            await asyncio.gather(self._writing, return_exceptions=True)
        self._agents.remove_link()

    async def _write(self, data: Tensor | None) -> None:
        """With no `data`, it only tries the connection."""

        async def write(place: pb.LinkRequest.Place) -> None:
            async with self._agents.use() as agent:
                try:
                    await agent.write(agent.probe if data is None else data, place)
                except Exception as error:  # NIXL's have no common base.
                    raise TransferError(f"NIXL cannot reach the receiver ({error})") from None

        # It runs to its end even if the link closes, since giving it up would retire the agent.
        self._writing = asyncio.create_task(write(await self._peer.next_place()))
        await asyncio.shield(self._writing)
        await self._peer.send(pb.LinkResponse(written=pb.LinkResponse.Written()))


class NixlReceiver(Receiver):
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None:
        import_nixl(local.host)
        self.slots, self._agents = local.arena.for_receiving(on_gpu=local.device.is_gpu), local.nixl_targets
        self._in_doubt: Agent | None = None
        self._agents.add_link()

    async def connect(self, peer: ToSource) -> None:
        self._peer = peer
        await self._have_written(None)

    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        assert into is not None
        await self._have_written(into)
        return into

    async def close(self) -> None:
        self._agents.remove_link()
        if self._in_doubt:  # Until then, a frozen source could wake and write.
            await self._in_doubt.gone.wait()

    async def _have_written(self, into: Tensor | None) -> None:
        # The source gives up first, and says why.
        async with self._agents.use() as agent, asyncio.timeout(2 * WRITE_SECONDS):
            self._in_doubt = None if into is None else agent
            self._peer.send(pb.LinkRequest(place=agent.place(agent.probe if into is None else into)))
            if not (await self._peer.next_message()).HasField("written"):
                raise TransferError("the source did not write the piece")
            self._in_doubt = None
