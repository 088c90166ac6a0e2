"""Opens a router's two ports and serves them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from kvrelay.rpc import bind, join_address, listening_socket
from kvrelay.settings import Settings
from router.grpc_api import GrpcApi
from router.http_api import http_app
from router.router import Router


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the process to handle."""
        yield


class Doors:
    def __init__(self, router: Router, settings: Settings) -> None:
        self._router, self._grpc = router, GrpcApi(router)
        self._socket = listening_socket(settings.host, settings.port, "--port")
        self.http_url = f"http://{join_address(settings.host, self._socket.getsockname()[1])}"
        self.grpc_address = bind(self._grpc.server, settings.host, settings.grpc_port, "--grpc-port")
        self._http = _HttpServer(
            uvicorn.Config(http_app(router), log_config=None, access_log=False, lifespan="off")
        )
        self._health_updated = asyncio.Condition()
        self._workers_announced = 0

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        await self._grpc.update_health()
        await self._grpc.server.start()
        try:
            await asyncio.gather(self._http.serve([self._socket]), self._follow_membership())
        finally:
            await self._grpc.server.stop(None)
            if self._http.started:
                self._http.force_exit = True
                await self._http.shutdown([self._socket])

    async def wait_for_workers(self, count: int) -> None:
        async with self._health_updated:
            await self._health_updated.wait_for(lambda: self._workers_announced >= count)

    async def _follow_membership(self) -> None:
        changed = self._router.links.membership_changed
        while await changed.wait():
            changed.clear()
            async with self._health_updated:
                self._workers_announced = self._router.worker_count
                await self._grpc.update_health()
                self._health_updated.notify_all()
