"""`kvrelay serve`: starts a router and workers on this machine, and stops them with itself."""

import asyncio
import json
import logging
import os
import secrets
import signal
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

from kvctl.child import Launch
from kvctl.model_files import locate_model
from kvctl.resources import free_memory_bytes, usable_cores
from kvengine.cores import BOARD_BYTES_PER_WORKER
from kvengine.sizing import HOST_RUNTIME_BYTES, mib
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.logs import configure_logs
from kvrelay.network import Network
from kvrelay.rpc import listening_socket
from kvrelay.settings import Settings

log = logging.getLogger(__name__)

_ROUTER_BYTES = 300 << 20


class _Child:
    def __init__(self, kind: str, process: Process) -> None:
        self.name, self.process = f"the {kind} process {process.pid}", process

    def tell(self, message: object) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def ready(self) -> dict[str, str]:
        assert self.process.stdout
        line = await self.process.stdout.readline()
        message: dict[str, str] = (
            json.loads(line) if line else {"error": f"{await self.ended()} while starting"}
        )
        if "error" in message:
            raise StartupError(message["error"])
        return message

    async def ended(self) -> str:
        code = await self.process.wait()
        return f"{self.name} " + (
            f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        )


def serve(settings: Settings) -> None:
    """Returns on Ctrl-C or SIGTERM. Raises if the cluster cannot start or can no longer serve."""
    configure_logs("serve", settings)
    # Find a taken port now, not after a long download.
    with listening_socket(settings.host, settings.port, "--port or --host"):
        listening_socket(settings.host, settings.grpc_port, "--grpc-port or --host").close()
    Network(settings).check_host(settings.worker_host, "--worker-host")
    # So that other users of this machine cannot reach the workers either.
    settings = settings.model_copy(update={"cluster_token": settings.cluster_token or secrets.token_hex()})
    folder = locate_model(settings)
    roles = ["prefill"] * settings.prefill_workers + ["decode"] * settings.decode_workers
    memory_bytes = max(0, free_memory_bytes() - _ROUTER_BYTES) // len(roles)
    if memory_bytes < HOST_RUNTIME_BYTES:  # Starting them just to hear so could exhaust the machine.
        raise StartupError(
            f"too little memory: each of {len(roles)} worker(s) needs {mib(HOST_RUNTIME_BYTES)} before its "
            f"weights, but its share of free memory is {mib(memory_bytes)}; use fewer workers"
        )
    with tempfile.TemporaryFile() as board, suppress(asyncio.CancelledError):
        board.truncate(BOARD_BYTES_PER_WORKER * len(roles))
        launch = Launch(
            settings=settings,
            folder=folder,
            memory_bytes=memory_bytes,
            cores=settings.threads_per_worker or usable_cores(),
            board_descriptor=None if settings.threads_per_worker else board.fileno(),
            workers=len(roles),
        )
        asyncio.run(_supervise(launch, roles))


async def _supervise(launch: Launch, roles: list[str]) -> None:
    task = asyncio.current_task()
    assert task
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
    started = time.monotonic()
    log.info("starting a router and %d worker(s); a first start also compiles kernels", len(roles))
    children: list[_Child] = []
    try:
        for index, kind in enumerate(("router", *roles), -1):
            children.append(await _spawn(kind, launch.model_copy(update={"index": index})))
        router, *workers = children
        doors, addresses = await _start_up(router, workers)
        name, seconds = launch.settings.public_name, time.monotonic() - started
        print(f"Serving {name} at {doors['http']} and {doors['grpc']} after {seconds:.1f} s", flush=True)
        await _watch(router, addresses)
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                child.process.kill()
        await asyncio.gather(*(child.process.wait() for child in children))


async def _start_up(router: _Child, workers: list[_Child]) -> tuple[dict[str, str], dict[_Child, str]]:
    """Returns the router's addresses and the workers'. Until then, any child's end is fatal."""
    addresses: dict[_Child, str] = {}

    async def follow(worker: _Child) -> None:
        addresses[worker] = (await worker.ready())["address"]
        if len(addresses) == len(workers):
            router.tell(list(addresses.values()))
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


async def _spawn(kind: str, launch: Launch) -> _Child:
    torch_threads = launch.settings.threads_per_worker or max(1, launch.cores // launch.workers)
    threads = {"OMP_NUM_THREADS": str(torch_threads), "NUMBA_NUM_THREADS": str(launch.cores)}
    board = () if launch.board_descriptor is None else (launch.board_descriptor,)
    defaults: dict[str, Any] = {
        "TRANSFORMERS_VERBOSITY": "error",
        "GRPC_VERBOSITY": "ERROR",
        "TOKENIZERS_PARALLELISM": "false",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    environment = defaults | dict(os.environ) | threads
    # -P keeps the current folder's modules from shadowing ours. A session of its own keeps
    # Ctrl-C for the supervisor.
    command = [sys.executable, "-P", "-m", "kvctl.child", kind]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, env=environment, pass_fds=board, start_new_session=True
    )
    child = _Child(kind, process)
    child.tell(launch.model_dump(mode="json"))
    return child


async def _watch(router: _Child, addresses: dict[_Child, str]) -> None:
    endings = {asyncio.create_task(child.ended()): child for child in (router, *addresses)}
    while True:
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for ending in done:
            child = endings.pop(ending)
            addresses.pop(child, None)
            if child is router or not addresses:
                raise KvrelayError(f"{ending.result()}, so nothing can be served")
            log.warning("%s; going on with %d worker(s)", ending.result(), len(addresses))
            router.tell(list(addresses.values()))
