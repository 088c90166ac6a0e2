"""`grpc`: the bytes ride in the link's own messages. It works between any two workers."""

import warnings
from functools import cache

import torch
import xxhash
from torch import Tensor

from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends.base import Endpoint, Header, Offer, Receiver, Sender
from kvtransfer.transfer import TransferError

_SLOTS = 4

# A received piece is only read, so it needs no writable copy.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


@cache
def _reuse_message_memory() -> None:
    """Otherwise each message is copied to fresh pages, which nearly doubles the sender's work.

    glibc gives large blocks back to the kernel, until it has seen a larger one (under 32 MiB) freed.
    """
    bytes(31 << 20)


class InlineSender(Sender):
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None:
        _reuse_message_memory()
        self.slots = local.arena.for_sending(on_gpu=False)
        self.offer = Offer(slots=_SLOTS, slot_bytes=self.slots.slot_bytes)

    def enclose(self, header: Header, data: Tensor) -> memoryview:
        enclosed = data.numpy().data
        header.checksum = xxhash.xxh3_64_intdigest(enclosed)
        return enclosed


class InlineReceiver(Receiver):
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None:
        _reuse_message_memory()

    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        if xxhash.xxh3_64_intdigest(enclosed) != header.checksum:
            raise TransferError("a piece was damaged on the way")
        return torch.frombuffer(enclosed, dtype=torch.uint8)
