"""Opens calls to workers: lasting ones, and short visits to those that are left to other routers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc

from kvrelay.errors import StartupError
from kvrelay.network import Network
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import AdminServiceStub, WorkerServiceStub
from router.dispatch.workers import WorkerView

log = logging.getLogger(__name__)

DRAIN = pb.Command(drain=pb.Command.Drain())
RESET = pb.Command(reset_prefix_cache=pb.Command.ResetPrefixCache())
# Hundreds of handshakes at once would all time out. One that hangs gives up its turn, and goes on.
_DIALS_AT_ONCE, _TURN_SECONDS = 32, 1
# It still hears at once that the worker drains, and that it has drained.
_VISITORS_PACE = pb.Pace(news_seconds=1, room_seconds=1)


class Dialer:
    def __init__(self, network: Network) -> None:
        self._network, self._dials = network, asyncio.Semaphore(_DIALS_AT_ONCE)

    @asynccontextmanager
    async def attached(self, address: str) -> AsyncIterator[tuple[Any, pb.AttachResponse | None]]:
        """The call, and the worker's greeting, unless it is on its way out."""
        async with AsyncExitStack() as stack:
            async with self._dials:
                channel = await stack.enter_async_context(self._network.channel(address))
                call: Any = WorkerServiceStub(channel).Attach(metadata=self._network.metadata)
                stack.callback((greeting := asyncio.ensure_future(call.read())).cancel)
                await asyncio.wait([greeting], timeout=_TURN_SECONDS)
            yield call, await greeting or None

    async def ask(self, address: str, method: str, request: object, seconds: float | None = None) -> Any:
        """Gives None if the worker is gone. If it refuses, or fails otherwise, this raises `StartupError`."""
        async with self._network.channel(address) as channel:
            try:
                call = getattr(AdminServiceStub(channel), method)
                return await call(request, metadata=self._network.metadata, timeout=seconds)
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    return None
                is_refusal = error.code() == grpc.StatusCode.INVALID_ARGUMENT
                raise StartupError(
                    f"the worker at {address} failed: " * (not is_refusal) + str(error.details())
                ) from None

    async def drain(self, addresses: Collection[str], worker_id: str) -> WorkerView | None:
        """Whichever of them has that id. Returns the last that was heard of it."""
        found = []

        async def drain_if_named(worker: WorkerView, call: Any) -> None:
            if worker.id == worker_id:
                found.append(worker)
                await call.write(pb.AttachRequest(commands=[DRAIN], pace=_VISITORS_PACE))
                while (report := await call.read()) is not grpc.aio.EOF:
                    worker.update(report.load)  # With no events, every report has one.

        await self._visit(addresses, drain_if_named)
        return found[0] if found else None

    async def reset_prefix_caches(self, addresses: Collection[str]) -> None:
        async def reset(_: WorkerView, call: Any) -> None:
            await call.write(pb.AttachRequest(commands=[RESET], pace=_VISITORS_PACE))
            await call.done_writing()
            while await call.read() is not grpc.aio.EOF:
                pass

        await self._visit(addresses, reset)

    async def _visit(
        self, addresses: Collection[str], act: Callable[[WorkerView, Any], Awaitable[None]]
    ) -> None:
        """Links to each worker for just as long as `act` takes."""

        async def visit(address: str) -> None:
            try:
                async with self.attached(address) as (call, hello):
                    if hello:
                        await act(WorkerView(address, hello.info, hello.load), call)
            except grpc.aio.AioRpcError as error:
                log.warning("no link to the worker at %s: %s", address, error.details())
            except asyncio.InvalidStateError:  # It is on its way out.
                pass

        await asyncio.gather(*map(visit, addresses))
