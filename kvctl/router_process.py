"""Assembles a router process."""

import asyncio
import gc
import resource
from contextlib import suppress

import uvloop

from kvctl.child import Launch, Supervisor
from router.doors import Doors
from router.router import Router
from router.text import ModelText


def run_router(_kind: str, launch: Launch, supervisor: Supervisor) -> None:
    # Each HTTP request holds a socket, and shells often allow fewer than the queue can hold.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 65536 + launch.settings.max_queued_requests)
    with suppress(ValueError):  # macOS has a lower limit than it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    text = ModelText(launch.folder, launch.settings)
    # A full collection over all that has been imported would pause every stream.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # At the usual 700, what streams hold for a moment is walked again and again.
    uvloop.new_event_loop().run_until_complete(_serve(launch, text, supervisor))


async def _serve(launch: Launch, text: ModelText, supervisor: Supervisor) -> None:
    router = Router(launch.settings, text)
    doors = Doors(router, launch.settings)

    async def follow_supervisor() -> None:
        addresses = await asyncio.to_thread(supervisor.receive)
        router.links.connect(addresses)
        await doors.wait_for_workers(len(addresses))
        supervisor.tell(http=doors.http_url, grpc=doors.grpc_url)
        while True:
            router.links.connect(await asyncio.to_thread(supervisor.receive))

    await asyncio.gather(doors.serve(), follow_supervisor())
