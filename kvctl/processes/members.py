"""`kvrelay router` and `kvrelay worker`: one process each, which find each other through Redis."""

import asyncio
from typing import Any

from kvctl.processes.environment import exiting, prepare_router, prepare_worker
from kvctl.processes.launch import Launch
from kvctl.processes.model_files import locate_model
from kvrelay.credentials import with_cluster_token
from kvrelay.errors import StartupError
from kvrelay.logs import configure_logs
from kvrelay.network import Network
from kvrelay.registry import Registry
from kvrelay.resources import free_memory_bytes, usable_cores
from kvrelay.rpc import join_address, listening_socket
from kvrelay.settings import Settings
from router.lifecycle import Lifecycle
from router.limits.access import check_keys
from router.text.formats import check_parser_names


def run_router(settings: Settings) -> None:
    configure_logs("router", settings)
    prepare_router()
    check_keys(settings)
    check_parser_names(settings)
    registry, settings = _registry(settings), with_cluster_token(settings)
    folder = locate_model(settings, weights=False)

    async def find_workers(router: Any) -> None:
        print(
            f"Routing {settings.public_name} at {router.urls['http']} and {router.urls['grpc']}", flush=True
        )
        lifecycle = Lifecycle(router.numbers)
        await registry.watch(router.connect, lambda: lifecycle.is_closed)

    from kvctl.processes import router_process

    with exiting():
        router_process.run_router(Launch(settings=settings, folder=folder), find_workers)


def run_worker(settings: Settings) -> None:
    if not (role := settings.role):
        raise StartupError("a worker needs --role prefill, decode or throughput")
    if settings.advertised_host in ("0.0.0.0", "::"):
        raise StartupError(f"others cannot connect to {settings.advertised_host}; set --advertise-host")
    configure_logs(role, settings)
    Network(settings).check_host(settings.worker_host, "--worker-host")
    listening_socket(settings.worker_host, settings.worker_port, "--worker-host or --worker-port").close()
    registry, settings = _registry(settings), with_cluster_token(settings)
    folder = locate_model(settings)
    prepare_worker(launch := Launch.alone(role, settings, folder, free_memory_bytes(), usable_cores()))

    async def announce(bound: str, weights_id: str) -> None:
        port = settings.advertise_port or int(bound.rpartition(":")[2])
        address = join_address(settings.advertised_host, port)
        print(f"Working for {settings.public_name} at {address}", flush=True)
        await registry.hold_lease(address, f"{role}/{weights_id}")

    from kvctl.processes import worker_process

    with exiting():
        worker_process.run_worker(role, launch, announce)


def _registry(settings: Settings) -> Registry:
    if not settings.redis_url:
        raise StartupError("routers and workers find each other through Redis; set --redis-url")
    asyncio.run(Registry(settings.redis_url, settings.public_name).check())
    return Registry(settings.redis_url, settings.public_name)
