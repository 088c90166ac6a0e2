"""The parent of a router's API processes. It keeps the ports open, and replaces a process that is lost.

Each process has its own links to the workers, so no request or token passes through here.
"""

import asyncio
import logging
import signal
from typing import Any

from kvctl.processes.children import Backoff, Child
from kvctl.processes.launch import Launch, Shared
from kvrelay.errors import StartupError
from kvrelay.tasks import all_or_none, until_one_ends
from router.frontend.ports import Ports
from router.lifecycle import Lifecycle
from router.shared_numbers import SharedNumbers

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1
# Probes would not find a stuck process, since the others answer them.
_STUCK_SECONDS, _STARTING_SECONDS = 30, 300


class ApiProcesses:
    def __init__(self, launch: Launch) -> None:
        settings = launch.settings
        self.numbers, self._ports = SharedNumbers.create(settings.api_server_count or 1), Ports.open(settings)
        self.urls, self._lifecycle = self._ports.urls(settings), Lifecycle(self.numbers)
        http, grpc = (one.fileno() for one in self._ports)
        shared = Shared(numbers=self.numbers.descriptor, http=http, grpc=grpc)
        self._launch = launch.model_copy(update={"shared": shared})
        self._workers: tuple[list[str], dict[str, str]] = [], {}
        self._facts: dict[Child, dict[str, Any]] = {}  # Of those that serve.
        self._has_started = False

    async def serve(self) -> None:
        """If one cannot start at first, neither can the router."""
        indexes = range(self.numbers.processes)
        firsts = await all_or_none(*map(self._start, indexes))
        self._has_started = True
        await all_or_none(*map(self._keep, indexes, firsts))

    async def wait_for_workers(self, count: int) -> None:
        while not self._has_started or min(self._lifecycle.worker_counts) < count:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)

    def connect(self, addresses: list[str], others: dict[str, str]) -> None:
        self._workers = addresses, others
        for child in self._facts:
            child.tell_workers(addresses, others)

    def facts(self) -> dict[str, Any]:
        """As of the list of workers before the last."""
        links = [set(facts.get("linked", ())) for facts in self._facts.values()] or [set()]
        demands = (facts["demand"] for facts in self._facts.values() if "demand" in facts)
        return {"linked": [*set.intersection(*links)], "demand": next(demands, {})}

    async def _start(self, index: int) -> Child:
        child = await Child.spawn("router", self._launch.model_copy(update={"index": index}))
        child.tell_workers([])
        try:
            async with asyncio.timeout(_STARTING_SECONDS):
                await child.ready()
        except TimeoutError:
            child.signal(signal.SIGKILL)
            raise StartupError(
                f"{await child.ended()}, as it had not started in {_STARTING_SECONDS} s"
            ) from None
        self._facts[child] = {}
        child.tell_workers(*self._workers)
        return child

    async def _keep(self, index: int, child: Child | None) -> None:
        backoff = Backoff()
        while True:
            if child:
                backoff.serving()
                await until_one_ends(self._listen(child), self._watch(index, child))
                del self._facts[child]
            ending = await child.ended() if child else "an API process could not start"
            self.numbers.forget(index)
            if self._lifecycle.is_closed:
                return
            log.warning(
                "%s; starting another in %g s",
                ending,
                pause := min(backoff.next_pause(), _LONGEST_PAUSE_SECONDS),
            )
            await asyncio.sleep(pause)
            try:
                child = await self._start(index)
            except (StartupError, OSError) as error:
                log.error("%s", error)
                child = None

    async def _listen(self, child: Child) -> None:
        async for facts in child.messages():
            self._facts[child] = facts

    async def _watch(self, index: int, child: Child) -> None:
        """By looks and not by the clock, so that a pause of the whole machine kills nobody."""
        last, missed = 0.0, 0
        while missed < _STUCK_SECONDS:
            await asyncio.sleep(1)
            ticked_at = self._lifecycle.ticked_at(index)
            last, missed = ticked_at, (missed + 1) * (ticked_at == last)
        log.error("%s has been stuck for %d s", child.name, _STUCK_SECONDS)
        child.signal(signal.SIGKILL)
