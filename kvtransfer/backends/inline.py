"""`grpc`: the bytes ride in the link's own messages. It works between any two workers."""

import warnings

import torch
import xxhash
from torch import Tensor

from kvengine.platform.device import Device
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends.base import Endpoint, Header, Offer, Receiver, Sender
from kvtransfer.transfer import TransferError

# Python's gRPC is fastest near the first size. On a GPU, each piece also costs a launch and a wait.
_CPU_SLOT_BYTES, _GPU_SLOT_BYTES = 1 << 20, 4 << 20
_SLOTS = 8

# A received piece is only read, so it needs no writable copy.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def piece_bytes(device: Device) -> int:
    return _GPU_SLOT_BYTES if device.is_gpu else _CPU_SLOT_BYTES


class InlineSender(Sender):
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None:
        self.slots = local.arena.for_sending(on_gpu=False)
        self.offer = Offer(slots=_SLOTS, slot_bytes=piece_bytes(local.device))

    def enclose(self, header: Header, data: Tensor) -> memoryview:
        enclosed = data.numpy().data
        header.checksum = xxhash.xxh3_64_intdigest(enclosed)
        return enclosed


class InlineReceiver(Receiver):
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None:
        pass

    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        if xxhash.xxh3_64_intdigest(enclosed) != header.checksum:
            raise TransferError("a piece was damaged on the way")
        return torch.frombuffer(enclosed, dtype=torch.uint8)
