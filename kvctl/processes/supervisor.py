"""`kvrelay serve`: starts a router and workers here, restarts workers, and stops them all with itself."""

import asyncio
import logging
import os
import secrets
import signal
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any, NoReturn

from kvctl.processes.children import Backoff, Child
from kvctl.processes.default_workers import api_server_count, with_default_workers
from kvctl.processes.launch import Launch
from kvctl.processes.model_files import locate_draft, locate_model
from kvengine.cache.sizing import HOST_RUNTIME_BYTES, mib
from kvengine.platform.cores import BOARD_BYTES_PER_WORKER
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.logs import configure_logs
from kvrelay.network import Network
from kvrelay.resources import free_memory_bytes, usable_cores
from kvrelay.rpc import listening_socket
from kvrelay.settings import OWNER_VARIABLE, POOLS, Settings
from kvrelay.tasks import until_one_ends

log = logging.getLogger(__name__)

_API_PROCESS_BYTES = 300 << 20
_OWNER_SECONDS = 0.2


def serve(settings: Settings) -> None:
    """Returns on Ctrl-C, or once SIGTERM has drained it. Raises if it cannot start, or the router dies."""
    configure_logs("serve", settings)
    if owner := os.environ.get(OWNER_VARIABLE):
        threading.Thread(target=_end_with, args=[int(owner)], name="owner", daemon=True).start()
    # Find a taken port now, not after a long download.
    with listening_socket(settings.host, settings.port, "--port or --host"):
        listening_socket(settings.host, settings.grpc_port, "--grpc-port or --host").close()
    Network(settings).check_host(settings.worker_host, "--worker-host")
    # So that other users of this machine cannot reach the workers either.
    token = settings.cluster_token or secrets.token_hex()
    settings = with_default_workers(settings).model_copy(
        update={"cluster_token": token, "worker_port": 0, "health_port": None, "redis_url": None}
    )
    api_processes = api_server_count(settings, usable_cores())
    settings = settings.model_copy(update={"api_server_count": api_processes})
    for pool in filter(settings.workers_in, POOLS):  # Refused now, or downloaded once for all the workers.
        locate_draft(settings.for_pool(pool))
    folder = locate_model(settings)
    roles = [str(pool) for pool in POOLS for _ in range(settings.workers_in(pool))]
    ranks = sum(settings.workers_in(pool) * settings.tp_size_of(pool) for pool in POOLS)
    memory_bytes = max(0, free_memory_bytes() - _API_PROCESS_BYTES * api_processes) // ranks
    if memory_bytes < HOST_RUNTIME_BYTES:  # Starting them just to hear so could exhaust the machine.
        raise StartupError(
            f"too little memory: each of {ranks} worker process(es) needs {mib(HOST_RUNTIME_BYTES)} before "
            f"its weights, but its share of free memory is {mib(memory_bytes)}; use fewer workers"
        )
    with tempfile.TemporaryFile() as board, suppress(asyncio.CancelledError):
        board.truncate(BOARD_BYTES_PER_WORKER * ranks)
        launch = Launch(
            settings=settings,
            folder=folder,
            memory_bytes=memory_bytes,
            cores=settings.threads_per_worker or usable_cores(),
            board_descriptor=None if settings.threads_per_worker else board.fileno(),
            ranks=ranks,
        )
        asyncio.run(_Cluster(launch, roles).run())


def _end_with(owner: int) -> NoReturn:
    """A pipe would not do, since the owner's forks would keep it open. The children end with this."""
    while os.getppid() == owner:
        time.sleep(_OWNER_SECONDS)
    os._exit(1)


class _Cluster:
    def __init__(self, launch: Launch, roles: list[str]) -> None:
        self._launch, self._roles = launch, roles
        self._first_ranks = [0, *accumulate(map(launch.settings.tp_size_of, roles))]
        self._children: set[Child] = set()
        self._addresses: dict[Child, str] = {}
        self._router: Child | None = None  # Set once it serves.
        self._is_draining = False
        self._weights_id: str | None = None  # Of the first worker that was ready.

    async def run(self) -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, lambda: self._drain() or task.cancel())
        started = time.monotonic()
        log.info("starting a router and %d worker(s); a first start also compiles kernels", len(self._roles))
        try:
            router = await self._spawn("router", 0)
            workers = [await self._spawn(role, index) for index, role in enumerate(self._roles)]
            urls, self._addresses = await _start_up(router, workers, self._address_of)
            self._router, name, seconds = (
                router,
                self._launch.settings.public_name,
                time.monotonic() - started,
            )
            print(f"Serving {name} at {urls['http']} and {urls['grpc']} after {seconds:.1f} s", flush=True)
            await until_one_ends(router.ended(), self._keep_all(router, workers))
            if router.process.returncode:
                raise KvrelayError(f"{await router.ended()}, so nothing can be served")
        finally:
            try:
                if self._router and self._launch.settings.kv_disk_path:
                    await self._save_caches(self._router)
            finally:
                for child in self._children:
                    child.signal(signal.SIGKILL)
                await asyncio.gather(*(child.process.wait() for child in self._children))

    async def _save_caches(self, router: Child) -> None:
        """A worker that drains writes its KV cache to the disk."""
        log.info("saving the KV cache; another signal stops at once")
        self._is_draining = True
        router.signal(signal.SIGKILL)
        await router.process.wait()
        for worker in self._addresses:
            worker.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._launch.settings.drain_seconds):
                await asyncio.gather(*(worker.process.wait() for worker in self._addresses))

    def _drain(self) -> bool:
        """False if there is nothing to wait for, or it has been asked already."""
        if self._is_draining or not self._router:
            return False
        self._is_draining = True
        self._router.signal(signal.SIGTERM)
        return True

    async def _keep_all(self, router: Child, workers: list[Child]) -> None:
        """Once every worker has been drained, so is the router."""
        async with asyncio.TaskGroup() as keepers:
            for index, worker in enumerate(workers):
                keepers.create_task(self._keep(index, worker))
        router.signal(signal.SIGUSR1)  # Or it would wait for workers that cannot come.
        self._drain()
        await router.ended()

    async def _keep(self, index: int, worker: Child) -> None:
        """Restarts the worker until it has been drained."""
        backoff = Backoff()
        backoff.serving()
        while True:
            ending = await worker.ended()
            self._children.remove(worker)
            self._set_address(worker, None)
            if (board := self._launch.board_descriptor) is not None:  # It may have died looking busy.
                start, end = (rank * BOARD_BYTES_PER_WORKER for rank in self._first_ranks[index : index + 2])
                os.pwrite(board, bytes(end - start), start)
            if worker.process.returncode == 0:
                log.info("%s, having drained", ending)
                return
            while worker not in self._children:
                log.warning("%s; starting another in %g s", ending, pause := backoff.next_pause())
                await asyncio.sleep(pause)
                try:
                    worker = await self._spawn(self._roles[index], index)
                except OSError as error:  # Memory or processes may be short only for now.
                    ending = f"a {self._roles[index]} process could not be started: {error}"
            try:
                self._set_address(worker, await self._address_of(worker))
                backoff.serving()
            except StartupError as error:
                log.error("%s", error)

    async def _address_of(self, worker: Child) -> str:
        """Once it is ready."""
        ready = await worker.ready_with_weights(self._pin, self._launch.folder, "start serve again")
        return str(ready["address"])

    def _pin(self, weights_id: str) -> str:
        self._weights_id = self._weights_id or weights_id
        return self._weights_id

    def _set_address(self, worker: Child, address: str | None) -> None:
        assert self._router
        self._addresses.pop(worker, None)
        self._addresses |= {worker: address} if address else {}
        self._router.tell_workers(list(self._addresses.values()))

    async def _spawn(self, kind: str, index: int) -> Child:
        launch = self._launch.model_copy(
            update={"index": self._first_ranks[index], "checks_adapters": not self._router}
        )
        self._children.add(child := await Child.spawn(kind, launch))
        return child


async def _start_up(
    router: Child, workers: list[Child], address_of: Callable[[Child], Awaitable[str]]
) -> tuple[dict[str, str], dict[Child, str]]:
    """Returns the router's addresses and the workers'. Until then, any child's end is fatal."""
    addresses: dict[Child, str] = {}

    async def follow(worker: Child) -> None:
        addresses[worker] = await address_of(worker)
        if len(addresses) == len(workers):
            router.tell_workers(list(addresses.values()))
        raise StartupError(f"{await worker.ended()} while the others were starting")

    tasks: list[asyncio.Task[Any]] = [
        asyncio.create_task(router.ready()),
        *(asyncio.create_task(follow(worker)) for worker in workers),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result(), addresses  # Only the router's task can end without an error.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
