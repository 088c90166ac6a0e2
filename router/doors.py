"""Opens a router's two ports and serves them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from kvrelay.rpc import bind, join_address, listening_socket
from kvrelay.settings import Settings
from kvrelay.tls import Identity
from router.access import Keys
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
        host, keys, identity = settings.host, Keys(settings), None
        if settings.ssl_certfile and settings.ssl_keyfile:
            identity = Identity(settings.ssl_certfile, settings.ssl_keyfile)
        self._router, self._grpc = router, GrpcApi(router, keys)
        self._socket = listening_socket(host, settings.port, "--port or --host")
        secure = "s" if identity else ""
        self.http_url = f"http{secure}://{join_address(host, self._socket.getsockname()[1])}"
        self.grpc_address = bind(
            self._grpc.server, host, settings.grpc_port, "--grpc-port or --host", identity
        )
        self.grpc_url = f"grpc{secure}://{self.grpc_address}"
        config = uvicorn.Config(
            http_app(router, keys),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # Longer than clients and load balancers keep one idle, so they never reuse a closed connection.
            timeout_keep_alive=120,
        )
        config.load()
        config.ssl = identity.http_context() if identity else None
        self._http = _HttpServer(config)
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
