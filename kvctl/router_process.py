"""Assembles a router process."""

import asyncio
import gc
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import uvloop

from kvrelay.settings import Settings
from kvrelay.tasks import until_one_ends
from router.doors import Doors
from router.router import Router
from router.text import ModelText

# Tells the router of its workers, for as long as it runs.
FindWorkers = Callable[[Router, Doors], Awaitable[None]]


def run_router(settings: Settings, folder: Path, find_workers: FindWorkers) -> None:
    """Returns once SIGTERM has drained it."""
    # Each HTTP request holds a socket, and shells often allow fewer than the queue can hold.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 65536 + settings.max_queued_requests)
    with suppress(ValueError):  # macOS has a lower limit than it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    text = ModelText(folder, settings)
    # A full collection over all that has been imported would pause every stream.
    gc.collect()
    gc.freeze()
    uvloop.new_event_loop().run_until_complete(_serve(settings, text, find_workers))


async def _serve(settings: Settings, text: ModelText, find_workers: FindWorkers) -> None:
    router = Router(settings, text)
    doors = Doors(router, settings)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, doors.drain)
    await until_one_ends(doors.serve(), find_workers(router, doors))
