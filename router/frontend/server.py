"""Serves a router's two ports, until it has drained."""

import asyncio
import logging
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn

from kvrelay.rpc import add_port
from kvrelay.settings import Settings
from kvrelay.tasks import until_one_ends
from kvrelay.tls import Identity
from router.frontend.grpc_api import GrpcApi
from router.frontend.http_api import http_app
from router.frontend.http_connection import IDLE_SECONDS, Connections, HttpConnection
from router.frontend.ports import Ports
from router.limits.access import Keys
from router.router import Router

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
# For last messages to leave.
_CLOSING_SECONDS = 1
MAX_HTTP_CONNECTIONS, MAX_GRPC_CONNECTIONS = 32_768, 8192
# uvloop accepts one connection for each descriptor in a turn of the loop. With only one, a busy router
# would keep everybody waiting behind a client that opens hundreds.
_ACCEPTS_PER_TURN = 32
# A process that replaces another takes no client until it has the others' workers, or for this long.
_CATCHING_UP_SECONDS = 2


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the process to handle."""
        yield


class Frontend:
    def __init__(self, router: Router, settings: Settings, ports: Ports) -> None:
        keys, identity = Keys(settings), None
        if settings.ssl_certfile and settings.ssl_keyfile:
            identity = Identity(settings.ssl_certfile, settings.ssl_keyfile)
        self._router, self._drain_seconds = router, settings.drain_seconds
        # Clients must leave descriptors for workers, Redis and files.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63)  # Unlimited may be -1.
        connections = Connections(min(MAX_HTTP_CONNECTIONS, files // 2), router.request_log)
        protocol: Any = partial(HttpConnection, connections)
        self._grpc = GrpcApi(
            router, keys, min(MAX_GRPC_CONNECTIONS, files // 4), settings.grpc_max_connection_age
        )
        ports.http.setblocking(False)  # Or each copy would make it block, in every process that shares it.
        self._sockets = [ports.http, *(ports.http.dup() for _ in range(_ACCEPTS_PER_TURN - 1))]
        with ports.grpc:
            grpc_port = ports.grpc.getsockname()[1]
        self.grpc_address = add_port(self._grpc.server, settings.host, grpc_port, identity)
        config = uvicorn.Config(
            http_app(router, keys, settings.allowed_origins),
            http=protocol,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        config.load()
        config.ssl = identity.http_context() if identity else None
        self._http = _HttpServer(config)
        self._health_updated, self._workers_announced = asyncio.Condition(), 0

    async def serve(self) -> None:
        grace = None
        try:
            await until_one_ends(self._accept(), self._keep_time(), self._drained())
            grace = _CLOSING_SECONDS
        finally:
            self._http.force_exit = grace is None
            closing = [self._http.shutdown(self._sockets)] if self._http.started else []
            await asyncio.gather(self._grpc.server.stop(grace), *closing)

    async def wait_for_workers(self, count: int) -> None:
        async with self._health_updated:
            await self._health_updated.wait_for(lambda: self._workers_announced >= count)

    async def _accept(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCHING_UP_SECONDS):
                await self.wait_for_workers(max(self._router.lifecycle.worker_counts))
        self._grpc.update_health()
        await self._grpc.server.start()
        await self._http.serve(self._sockets)

    async def _drained(self) -> None:
        async with self._health_updated:
            await self._health_updated.wait_for(lambda: self._router.lifecycle.is_closed)
        log.info("draining: %d completion(s) to finish", self._router.admission.completions)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._drain_seconds), self._health_updated:
                await self._health_updated.wait_for(lambda: not self._router.admission.completions)
        self._router.give_up()

    async def _keep_time(self) -> None:
        changed = self._router.connections.membership_changed
        while True:
            changed.clear()
            self._router.tick()
            async with self._health_updated:
                self._workers_announced = self._router.worker_count
                self._grpc.update_health()
                self._health_updated.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await changed.wait()
