"""A worker's links: one to each source in use, by the best transport that the pair shares.

The receiver pulls, and only it writes its own pool. A lost link fails its transfers and nothing else.
"""

import asyncio
import logging
from contextlib import aclosing

import grpc

from kvrelay.errors import StartupError
from kvtransfer.backends.base import Endpoint
from kvtransfer.incoming import IncomingLink, UnreachableError, describe
from kvtransfer.outgoing import TransferService
from kvtransfer.pieces import Pieces, Source
from kvtransfer.transfer import TransferError, Want

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, server: grpc.aio.Server, local: Endpoint, choice: str) -> None:
        self.fallbacks = 0
        self._server, self._local = server, local
        # Gloo is no faster than gRPC. It is there so that NCCL's code can run without a GPU.
        fast = ["nixl", "nccl"] if local.device.is_gpu else ["nixl"]
        # NIXL and NCCL would carry KV past mutual TLS in the clear.
        best_first = ["ipc", *([] if local.network.is_encrypted else fast), "grpc"]
        self._candidates = best_first if choice == "auto" else [choice]
        if choice == "nixl" and local.network.is_encrypted:
            raise StartupError(
                "--kv-transport nixl would bypass the cluster's TLS; use auto, or leave TLS out"
            )
        self._links: dict[str, asyncio.Future[IncomingLink | str]] = {}  # A string says why there is none.
        self._open: list[IncomingLink] = []
        self._keepers: set[asyncio.Task[None]] = set()
        self._service: TransferService | None = None

    @property
    def in_use(self) -> str:
        return ",".join(sorted({link.transport for link in self._open}))

    def offer(self, source: Source) -> None:
        """Answers other workers' pulls from `source`."""
        self._service = TransferService(
            self._local, source, self._server, allows_nixl="nixl" in self._candidates
        )

    async def pull(self, address: str, want: Want) -> Pieces:
        """Raises `TransferError` if the source refuses or is lost. Closing it stops the transfer."""
        if address not in self._links:
            self._links[address] = asyncio.get_running_loop().create_future()
            self._keepers.add(keeper := asyncio.create_task(self._keep_link(address)))
            keeper.add_done_callback(self._keepers.discard)
        link = await asyncio.shield(self._links[address])
        if isinstance(link, str):
            raise TransferError(f"no link to {address}: {link}")
        async with aclosing(link.pull(want)) as pieces:
            async for piece in pieces:
                yield piece

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        closing = self._service.closing if self._service else ()
        await asyncio.gather(*self._keepers, *closing, return_exceptions=True)

    async def _keep_link(self, address: str) -> None:
        links: list[IncomingLink] = []
        try:
            link = await self._negotiate(address, links)
            self._links[address].set_result(link)
            if isinstance(link, IncomingLink):
                self._open.append(link)
                try:
                    await link.run()
                finally:
                    self._open.remove(link)
        finally:
            if not (waiting := self._links.pop(address)).done():
                waiting.set_result("the transport was closed")
            for tried in links:
                await tried.close()

    async def _negotiate(self, address: str, tried: list[IncomingLink]) -> IncomingLink | str:
        reasons: list[str] = []
        for transport in self._candidates:
            if tried:
                await tried.pop().close()
            tried.append(link := IncomingLink(self._local, address, transport))
            try:
                await link.open()
            except UnreachableError as error:
                return str(error)
            except Exception as error:  # Each backend has errors of its own.
                reasons.append(f"{transport}: {describe(error)}")
                continue
            if reasons:
                self.fallbacks += transport == "grpc"
                level = logging.WARNING if transport == "grpc" else logging.INFO
                log.log(level, "KV from %s comes by %s (%s)", address, transport, "; ".join(reasons))
            return link
        return "; ".join(reasons)
