"""`ipc`: on one host, the receiver reads the source's staging slots where they lie.

Between GPUs they are device memory, shared by CUDA IPC. Between CPUs they are a file in shared memory.
"""

import asyncio

import torch
from torch import Tensor

from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends.base import LENT, Endpoint, Header, Offer, Receiver, Sender
from kvtransfer.machine import this_machine
from kvtransfer.shared_file import open_shared, path_of
from kvtransfer.transfer import TransferError


class SharedSender(Sender):
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None:
        if opening.machine != this_machine(for_cuda=bool(opening.gpu)):
            raise TransferError(
                "the two workers are on different hosts, or in containers that share no memory"
            )
        arena = local.arena
        if local.device.is_gpu and opening.gpu:
            self.slots, self.offer = arena.for_sending(on_gpu=True), Offer(cuda_memory=arena.cuda_memory)
        else:
            self.slots, self.offer = arena.for_sharing(), Offer(shared_file=arena.file.new_name())
        self.offer.slots, self.offer.slot_bytes = LENT, self.slots.slot_bytes

    async def close(self) -> None:
        if self.offer.shared_file:
            path_of(self.offer.shared_file).unlink(missing_ok=True)


class SharedReceiver(Receiver):
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None:
        self._device = local.device
        is_cuda = offer.HasField("cuda_memory")
        memory = self._open_cuda(offer) if is_cuda else open_shared(offer.shared_file)
        self._lent = memory.view(-1, offer.slot_bytes)

    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        return self._lent[header.slot, : header.size_bytes]

    async def close(self) -> None:
        await asyncio.to_thread(self._device.synchronize)  # A kernel may still be reading the slots.

    def _open_cuda(self, offer: Offer) -> Tensor:
        memory, place = offer.cuda_memory, self._device.torch
        size = memory.size_bytes if offer.slots == LENT else offer.slots * offer.slot_bytes
        # Opening it under our own GPU is what turns on peer access to the source's. The source
        # sends a header only after its copy has ended, so its event need not be waited for.
        with self._device.current():
            storage = torch.UntypedStorage._new_shared_cuda(
                place.index, memory.handle, size, memory.offset_bytes,
                memory.counter_file, memory.counter_offset, memory.event_handle, False,
            )  # fmt: skip
        return torch.empty(0, dtype=torch.uint8, device=place).set_(storage)
