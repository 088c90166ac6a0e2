"""What a transport carries."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvrelay.blocks import KvRegion
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.transfer import Want

if TYPE_CHECKING:  # The simulation has no torch.
    from torch import Tensor

    from kvengine.platform.device import Mark


class Load(NamedTuple):
    """A piece that is ready to leave, once there is a staging slot to `fill` with it."""

    region: KvRegion
    size: int
    fill: Callable[["Tensor"], Awaitable[None]]


class Piece(NamedTuple):
    """`data` is bytes, on the host or the device, and is valid until the next piece is asked for."""

    region: KvRegion
    data: "Tensor"


Loads = AsyncGenerator[Load, None]
Pieces = AsyncGenerator[Piece, None]
# Gives what a peer wants, in pieces of at most so many bytes.
Source = Callable[[Want, int], Loads]


class Peers(Protocol):
    """What a worker needs of its `Transport`."""

    def offer(self, source: Source) -> None: ...

    def pull(self, address: str, want: Want) -> Pieces: ...


async def reached(mark: "Mark") -> None:
    try:
        if not mark.query():
            await asyncio.to_thread(mark.synchronize)
    except asyncio.CancelledError:
        mark.synchronize()  # The copy's staging slot is about to go to another link.
        raise


def span_of(values: range) -> pb.Span:
    return pb.Span(start=values.start, end=values.stop)


def range_of(span: pb.Span) -> range:
    return range(span.start, span.end)
