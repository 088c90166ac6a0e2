"""A backend's two ends. Each lives as long as its link."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from kvengine.platform.device import Device
from kvrelay.network import Network
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.arena import Arena
from kvtransfer.nixl_agents import Agents
from kvtransfer.slots import Slots

Offer = pb.LinkResponse.Offer
Header = pb.LinkResponse.Piece

# As `Offer.slots`: the receiver reads the source's own slots.
LENT = -1


@dataclass(frozen=True)
class Endpoint:
    """A rank, as its backends see it."""

    device: Device
    host: str  # An address of its own, which its peers can reach.
    network: Network

    @property
    def gpu(self) -> str:
        return str(torch.cuda.get_device_properties(self.device.torch).uuid) if self.device.is_gpu else ""

    @cached_property
    def arena(self) -> Arena:
        return Arena(self.device)

    @cached_property
    def nixl_writers(self) -> Agents:
        return Agents(self.device, self.host, self.arena.for_sending(on_gpu=self.device.is_gpu).memory)

    @cached_property
    def nixl_targets(self) -> Agents:
        return Agents(self.device, self.host, self.arena.for_receiving(on_gpu=self.device.is_gpu).memory)


class ToReceiver(Protocol):
    """The link's stream, for a sender's own messages."""

    async def send(self, message: pb.LinkResponse) -> None: ...

    async def next_place(self) -> pb.LinkRequest.Place: ...


class ToSource(Protocol):
    """The link's stream, for a receiver's own messages."""

    def send(self, request: pb.LinkRequest) -> None: ...

    async def next_message(self) -> pb.LinkResponse: ...


class Sender(ABC):
    """The constructor raises if the pair cannot use this backend."""

    slots: Slots  # Where its pieces are staged.
    offer: Offer

    @abstractmethod
    def __init__(self, local: Endpoint, opening: pb.LinkRequest.Open) -> None: ...

    async def connect(self, peer: ToReceiver) -> None:
        """Runs once the offer has been sent."""

    def enclose(self, header: Header, data: Tensor) -> memoryview | None:
        """What to send along with a piece's header."""
        return None

    async def push(self, data: Tensor) -> None:
        """Runs after each header is sent, in the same order. Unless it is `LENT`, the slot is then reused."""

    async def close(self) -> None:
        """Must end even if the peer is frozen."""


class Receiver(ABC):
    slots: Slots | None = None  # Where its pieces land, if they need a place.

    @abstractmethod
    def __init__(self, local: Endpoint, transport: str, offer: Offer) -> None: ...

    async def connect(self, peer: ToSource) -> None:
        """Runs while the sender's does."""

    @abstractmethod
    async def receive(self, header: Header, enclosed: memoryview, into: Tensor | None) -> Tensor:
        """Runs for every header, in order, even if its transfer has been cancelled. `into` is in `slots`."""

    async def close(self) -> None:
        """Must end even if the peer is frozen, but only once nothing can write to `slots`."""
