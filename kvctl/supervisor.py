"""`kvrelay serve`: starts a router and workers on this machine, and stops them with itself."""

import asyncio
import json
import os
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

from kvctl.child import Launch
from kvctl.model_files import locate_model
from kvctl.resources import free_memory_bytes, usable_cores
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.rpc import listening_socket
from kvrelay.settings import Settings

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
    # Find a taken port now, not after a long download.
    with listening_socket(settings.host, settings.port, "--port"):
        listening_socket(settings.host, settings.grpc_port, "--grpc-port").close()
    folder = locate_model(settings)
    roles = ["prefill"] * settings.prefill_workers + ["decode"] * settings.decode_workers
    launch = Launch(
        settings=settings,
        folder=folder,
        memory_bytes=max(0, free_memory_bytes() - _ROUTER_BYTES) // len(roles),
        threads=max(1, usable_cores() // len(roles)),
    )
    with suppress(asyncio.CancelledError):
        asyncio.run(_supervise(launch, roles))


async def _supervise(launch: Launch, roles: list[str]) -> None:
    task = asyncio.current_task()
    assert task
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
    started = time.monotonic()
    _say(f"Starting a router and {len(roles)} worker(s) of {launch.threads} thread(s) each")
    children: list[_Child] = []
    try:
        for kind in ("router", *roles):
            children.append(await _spawn(kind, launch))
        router, *workers = children
        addresses: dict[_Child, str] = {}

        async def introduce_workers() -> None:
            hellos = await asyncio.gather(*(worker.ready() for worker in workers))
            addresses.update(
                (worker, hello["address"]) for worker, hello in zip(workers, hellos, strict=True)
            )
            router.tell(list(addresses.values()))

        doors, _ = await asyncio.gather(router.ready(), introduce_workers())
        name, seconds = launch.settings.public_name, time.monotonic() - started
        print(
            f"Serving {name} at {doors['http']} and grpc://{doors['grpc']} after {seconds:.1f} s", flush=True
        )
        await _watch(router, addresses)
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                child.process.kill()
        await asyncio.gather(*(child.process.wait() for child in children))


async def _spawn(kind: str, launch: Launch) -> _Child:
    threads = str(launch.threads)
    quiet: dict[str, Any] = {
        "TRANSFORMERS_VERBOSITY": "error",
        "GRPC_VERBOSITY": "ERROR",
        "TOKENIZERS_PARALLELISM": "false",
    }
    environment = quiet | dict(os.environ) | {"OMP_NUM_THREADS": threads, "NUMBA_NUM_THREADS": threads}
    # -P keeps the current folder's modules from shadowing ours. A session of its own keeps
    # Ctrl-C for the supervisor.
    command = [sys.executable, "-P", "-m", "kvctl.child", kind]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True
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
            _say(f"{ending.result()}; going on with {len(addresses)} worker(s)")
            router.tell(list(addresses.values()))


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
