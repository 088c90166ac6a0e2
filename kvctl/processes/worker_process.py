"""Assembles a worker's process, which is also its first rank."""

import asyncio
import faulthandler
import logging
import signal
from collections.abc import Awaitable, Callable
from functools import partial

import uvloop

from kvctl.processes.followers import Followers
from kvctl.processes.launch import Launch
from kvctl.processes.rank_assembly import listen, load_engine, share_of
from kvengine.distributed.ranks import Rank
from kvengine.engine import checked_spec
from kvengine.hardware import Hardware, choose_hardware
from kvrelay.errors import StartupError
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tasks import all_or_none, until_one_ends
from kvrelay.tracing import Tracing
from kvtransfer.backends.base import Endpoint
from kvtransfer.backends.collective import why_no_nccl
from kvtransfer.nixl_agents import Agent
from kvtransfer.transfer import TransferError
from kvworker.health import serve_health
from kvworker.lora.files import check_listed
from kvworker.worker import Worker

log = logging.getLogger(__name__)

_GOODBYE_SECONDS = 5

# Makes the worker known, given the address that it has bound and its weights id. It is cancelled when the
# worker has drained.
Announce = Callable[[str, str], Awaitable[None]]


def run_worker(role: str, launch: Launch, announce: Announce) -> None:
    """Returns once it has drained."""
    settings, rank = launch.settings, Rank(0, launch.settings.tp_size_of(role))
    hardware = choose_hardware(settings, share_of(launch, rank))
    spec = checked_spec(launch.folder, hardware, rank.tp_size, settings.hf_overrides)
    if launch.checks_adapters:
        check_listed(settings.for_pool(role), launch.folder, spec)
    if settings.kv_transport == "nccl":
        _require_nccl(hardware, settings)
    if settings.kv_transport == "nixl":
        _require_nixl(hardware, settings)
    tracing = Tracing(role, settings.otlp_traces_endpoint)

    async def serve(followers: Followers) -> None:
        loading = load_engine(role, launch, share_of(launch, rank, followers.meeting_port))
        engine, *_ = await all_or_none(loading, *(link.greeting for link in followers.connections))
        server, transport, address = listen(settings, engine, settings.worker_port)
        worker = Worker(engine, role, server, transport, tracing, followers.connections)
        await server.start()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.drain)
        announcing = asyncio.ensure_future(announce(address, engine.weights_id))
        await _work(worker, settings)
        announcing.cancel()
        # It holds nothing now, so a frozen peer or Redis must not keep it.
        goodbyes = [announcing, asyncio.ensure_future(server.stop(0.5))]
        if (await asyncio.wait(goodbyes, timeout=_GOODBYE_SECONDS))[1]:
            log.warning("leaving without an answer from %s", "a peer" if announcing.done() else "Redis")

    async def serve_with_all_ranks() -> None:
        followers = Followers(role, launch)
        await followers.while_whole(serve(followers))

    uvloop.new_event_loop().run_until_complete(serve_with_all_ranks())


async def _work(worker: Worker, settings: Settings) -> None:
    # This watchdog needs neither the event loop nor the GIL. It prints where each thread is, and exits.
    on_progress = partial(faulthandler.dump_traceback_later, settings.max_step_seconds + 1, exit=True)

    work = [worker.run(settings.drain_seconds, on_progress)]
    if settings.health_port:
        work.append(serve_health(settings.worker_host, settings.health_port, worker.began_to_drain()))
    await until_one_ends(*work)


def _require_nixl(hardware: Hardware, settings: Settings) -> None:
    try:
        Agent(hardware.device, settings.advertised_host, hardware.device.shared_buffer(1)).destroy()
    except TransferError as error:
        raise StartupError(f"--kv-transport nixl: {error}; or use auto") from None


def _require_nccl(hardware: Hardware, settings: Settings) -> None:
    if reason := why_no_nccl(Endpoint(hardware.device, settings.advertised_host, Network(settings))):
        raise StartupError(f"--kv-transport nccl: {reason}; use auto, ipc, gloo or grpc")
    if hardware.sharers > 1:
        raise StartupError(
            f"--kv-transport nccl: {hardware.sharers} workers share {hardware.device.torch}, and NCCL "
            "needs a GPU for each; use auto or ipc, or fewer workers"
        )
