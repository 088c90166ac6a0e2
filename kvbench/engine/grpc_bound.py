"""The least time that a transfer by gRPC could take: the library's own, and the pools' copies."""

import time
from typing import Any, NamedTuple

import grpc
import torch

from kvbench.engine.pool import Pool
from kvengine.cache.sizing import HOST_SLOT_BYTES
from kvrelay.network import Network
from kvtransfer.transfer import regions

_SERVICE = "kvrelay.bench.BareStream"


class Bound(NamedTuple):
    """Seconds for a whole pool."""

    library: float
    gather: float
    scatter: float

    @property
    def seconds(self) -> float:
        """The two ends copy at the same time."""
        return self.library + max(self.gather, self.scatter)


def offer_bare_stream(server: grpc.aio.Server, pool: Pool) -> None:
    """As many bytes as the pool has, in one ready-made message of a piece's size, again and again."""
    message = b"\x38" * HOST_SLOT_BYTES

    async def stream(_: bytes, context: Any) -> None:
        for start in range(0, pool.size, len(message)):
            await context.write(message[: pool.size - start])

    handler: Any = grpc.unary_stream_rpc_method_handler(stream)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, {"Read": handler})])


async def measure_bound(channel: grpc.aio.Channel, network: Network, pool: Pool) -> Bound:
    """It overwrites the pool."""
    started = time.perf_counter()
    read: Any = channel.unary_stream(f"/{_SERVICE}/Read")
    call = read(b"", metadata=network.metadata)
    while await call.read() is not grpc.aio.EOF:
        pass
    seconds, store = [time.perf_counter() - started], pool.store
    slot = store.device.host_buffer(HOST_SLOT_BYTES, torch.uint8)
    pieces = [
        (region, slot[: store.geometry.wire_bytes(region)])
        for region in regions(store.geometry, range(pool.tokens), len(slot))
    ]
    for copy in (store.gather, store.scatter):
        started = time.perf_counter()
        for region, data in pieces:
            copy(pool.blocks, region, data).synchronize()
        seconds.append(time.perf_counter() - started)
    return Bound(*seconds)
