"""Assembles a worker process."""

import gc

import uvloop

from decode_worker import DecodeRole
from kvctl.child import Launch, Supervisor
from kvengine.cores import Cores
from kvengine.engine import Engine, build_engine
from kvengine.hardware import Hardware, Share, choose_hardware
from kvrelay.errors import StartupError
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tracing import Tracing
from kvtransfer.carriers.base import Endpoint
from kvtransfer.carriers.collective import why_no_nccl
from kvtransfer.transport import Transport
from kvworker.role import Role
from kvworker.worker import Worker
from prefill_worker import PrefillRole

ROLES: dict[str, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}


def run_worker(role: str, launch: Launch, supervisor: Supervisor) -> None:
    cores = Cores(launch.cores, launch.board_descriptor, launch.index)
    settings, share = launch.settings, Share(launch.memory_bytes, cores, launch.index, launch.workers)
    hardware = choose_hardware(settings, share)
    local = Endpoint(hardware.device, settings.worker_host, Network(settings))
    if settings.kv_transport == "nccl":
        _require_nccl(hardware, local)
    tracing = Tracing(role, settings.otlp_traces_endpoint)
    engine = build_engine(settings, launch.folder, share)
    # A full collection over all that torch and Numba have imported would pause every stream.
    gc.collect()
    gc.freeze()
    uvloop.new_event_loop().run_until_complete(
        _serve(engine, ROLES[role], settings, local, tracing, supervisor)
    )


async def _serve(
    engine: Engine, role: Role, settings: Settings, local: Endpoint, tracing: Tracing, supervisor: Supervisor
) -> None:
    server = local.network.server()
    worker = Worker(engine, role, server, Transport(server, local, settings.kv_transport), tracing)
    address = local.network.bind(server, local.host, 0, "--worker-host")
    await server.start()
    supervisor.tell(address=address)
    await worker.run()


def _require_nccl(hardware: Hardware, local: Endpoint) -> None:
    if reason := why_no_nccl(local):
        raise StartupError(f"--kv-transport nccl: {reason}; use auto, ipc, gloo or grpc")
    if hardware.sharers > 1:
        raise StartupError(
            f"--kv-transport nccl: {hardware.sharers} workers share {hardware.device.torch}, and NCCL "
            "needs a GPU for each; use auto or ipc, or fewer workers"
        )
