"""Assembles a worker process."""

import gc

import uvloop

from decode_worker import DecodeRole
from kvctl.child import Launch, Supervisor
from kvengine.cores import Cores
from kvengine.engine import Engine, build_engine
from kvengine.hardware import Hardware, Share, choose_hardware
from kvrelay.errors import StartupError
from kvrelay.rpc import bind, cluster_server
from kvtransfer.carriers.base import Endpoint
from kvtransfer.carriers.collective import why_no_nccl
from kvtransfer.transport import Transport
from kvworker.role import Role
from kvworker.worker import Worker
from prefill_worker import PrefillRole

_HOST = "127.0.0.1"
ROLES: dict[str, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}


def run_worker(role: str, launch: Launch, supervisor: Supervisor) -> None:
    cores = Cores(launch.cores, launch.board_descriptor, launch.index)
    settings, share = launch.settings, Share(launch.memory_bytes, cores, launch.index, launch.workers)
    if settings.kv_transport == "nccl":
        _require_nccl(choose_hardware(settings, share))
    engine = build_engine(settings, launch.folder, share)
    # A full collection over all that torch and Numba have imported would pause every stream.
    gc.collect()
    gc.freeze()
    uvloop.new_event_loop().run_until_complete(_serve(engine, ROLES[role], settings.kv_transport, supervisor))


async def _serve(engine: Engine, role: Role, transport: str, supervisor: Supervisor) -> None:
    server = cluster_server()
    worker = Worker(
        engine, role, server, Transport(server, Endpoint(engine.hardware.device, _HOST), transport)
    )
    address = bind(server, _HOST, 0, "--host")
    await server.start()
    supervisor.tell(address=address)
    await worker.run_steps()


def _require_nccl(hardware: Hardware) -> None:
    if reason := why_no_nccl(Endpoint(hardware.device, _HOST)):
        raise StartupError(f"--kv-transport nccl: {reason}; use auto, ipc, gloo or grpc")
    if hardware.sharers > 1:
        raise StartupError(
            f"--kv-transport nccl: {hardware.sharers} workers share {hardware.device.torch}, and NCCL "
            "needs a GPU for each; use auto or ipc, or fewer workers"
        )
