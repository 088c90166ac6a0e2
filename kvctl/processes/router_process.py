"""Assembles a router: one process, or several API processes under a parent."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, Protocol

import uvloop

from kvctl.processes.api_processes import ApiProcesses
from kvctl.processes.launch import Launch
from kvrelay.registry import Registry
from kvrelay.tasks import until_one_ends
from router.lifecycle import Lifecycle
from router.limits.quota_sharing import QuotaSharing
from router.limits.quotas import Quotas
from router.shared_numbers import SharedNumbers

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2


class Serving(Protocol):
    numbers: SharedNumbers
    urls: dict[str, str]

    async def serve(self) -> None:
        """Returns once it has drained."""

    async def wait_for_workers(self, count: int) -> None: ...

    def connect(self, addresses: list[str], others: dict[str, str]) -> None: ...

    def facts(self) -> dict[str, Any]:
        """The addresses that it is `linked` to, and the pools' `demand`."""


# Tells the router of its workers, for as long as it runs.
FindWorkers = Callable[[Serving], Awaitable[None]]


def run_router(launch: Launch, find_workers: FindWorkers) -> None:
    """Returns once SIGTERM has drained it."""
    uvloop.new_event_loop().run_until_complete(_serve(launch, find_workers))


async def _serve(launch: Launch, find_workers: FindWorkers) -> None:
    settings, serving = launch.settings, _serving_for(launch)
    loop, lifecycle = asyncio.get_running_loop(), Lifecycle(serving.numbers)
    # A service manager signals every process, and an operator may signal just one.
    hint = partial(log.warning, "SIGTERM drains a router only if its parent, %d, gets it", os.getppid())
    loop.add_signal_handler(signal.SIGTERM, hint if launch.shared else lifecycle.close)
    loop.add_signal_handler(signal.SIGUSR1, lifecycle.expect_no_workers)  # Its supervisor has none left.

    async def find_once_started() -> None:
        await serving.wait_for_workers(0)
        await find_workers(serving)

    work, sharing = [serving.serve(), find_once_started()], None
    if settings.redis_url and not launch.shared:
        name = settings.public_name
        registry = Registry(settings.redis_url, name)
        work.append(explain_absence(registry, name, lambda: any(lifecycle.worker_counts)))
        if quotas := Quotas(settings.tenant_limit, serving.numbers):
            sharing = QuotaSharing(settings.redis_url, name, quotas)
            work.append(sharing.run())
    await until_one_ends(*work)
    if sharing:
        await sharing.leave()


def _serving_for(launch: Launch) -> Serving:
    if (launch.settings.api_server_count or 1) > 1 and not launch.shared:
        return ApiProcesses(launch)
    from kvctl.processes.api_process import ApiProcess  # Late, so that a parent stays small.

    return ApiProcess(launch)


async def explain_absence(registry: Registry, name: str, has_workers: Callable[[], bool]) -> NoReturn:
    """Workers under another model name are otherwise invisible to a router."""
    last_names: list[str] = []
    while True:
        names = [] if has_workers() else await registry.model_names()
        if names and name not in names and names != last_names:
            log.warning(
                "no worker is registered for %r, only for %s; routers and workers need the same "
                "--served-model-name",
                name,
                ", ".join(map(repr, names)),
            )
        last_names = names
        await asyncio.sleep(_LOOK_SECONDS)
