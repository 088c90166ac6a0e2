"""A supervisor's end of a `kvctl.child` process."""

import asyncio
import json
import math
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvctl.processes.launch import Launch
from kvrelay.errors import StartupError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _HEALTHY_SECONDS = 0.25, 30, 60
_LINE_BYTES = 16 << 20  # A router lists all its workers.


class Child:
    def __init__(self, kind: str, process: Process) -> None:
        self.name, self.process = f"the {kind} process {process.pid}", process

    @classmethod
    async def spawn(cls, kind: str, launch: Launch) -> "Child":
        # -P keeps the current folder's modules from shadowing ours. A session of its own keeps
        # Ctrl-C for the supervisor.
        command = [sys.executable, "-P", "-m", "kvctl.child", kind]
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=PIPE,
            limit=_LINE_BYTES,
            pass_fds=launch.descriptors,
            start_new_session=True,
        )
        child = cls(kind, process)
        child.tell(launch.model_dump(mode="json"))
        return child

    def tell(self, message: object) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def tell_workers(self, addresses: list[str], others: Mapping[str, str] | None = None) -> None:
        """To a router: its own workers, and the role of each that is left to other routers."""
        self.tell([addresses, others or {}])

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        assert self.process.stdout
        async for line in self.process.stdout:
            yield json.loads(line)

    async def ready(self) -> dict[str, Any]:
        message = await anext(self.messages(), None) or {"error": f"{await self.ended()} while starting"}
        if "error" in message:
            raise StartupError(message["error"])
        return message

    async def ready_with_weights(
        self, pin: Callable[[str], str], folder: Path, remedy: str
    ) -> dict[str, Any]:
        """One name must mean one model, so a worker with other weights than the first is stopped.

        `pin` is given this worker's weights id, and returns the first worker's.
        """
        message = await self.ready()
        if pin(message["weights_id"]) != message["weights_id"]:
            self.signal(signal.SIGKILL)
            raise StartupError(
                f"{self.name} is refused: the model in {folder} has changed since the first worker "
                f"loaded it; put it back, or {remedy}"
            )
        return message

    async def ended(self) -> str:
        code = await self.process.wait()
        return f"{self.name} " + (
            f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        )


class Backoff:
    """The pause before a restart. It doubles each time, unless the child had served for a while."""

    def __init__(self) -> None:
        self._pause, self._serving_since = 0.0, math.inf

    def serving(self) -> None:
        self._serving_since = time.monotonic()

    def next_pause(self) -> float:
        was_healthy = time.monotonic() - self._serving_since > _HEALTHY_SECONDS
        doubled = 0 if was_healthy else min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._pause, self._serving_since = doubled or _FIRST_PAUSE_SECONDS, math.inf
        return self._pause
