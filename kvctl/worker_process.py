"""Assembles a worker process."""

import gc

import uvloop

from decode_worker import DecodeRole
from kvctl.child import Launch, Supervisor
from kvengine.engine import Engine, build_engine
from kvrelay.rpc import cluster_server
from kvtransfer.grpc_transport import GrpcTransport
from kvworker.role import Role
from kvworker.worker import Worker
from prefill_worker import PrefillRole

ROLES: dict[str, Role] = {"prefill": PrefillRole(), "decode": DecodeRole()}


def run_worker(role: str, launch: Launch, supervisor: Supervisor) -> None:
    engine = build_engine(
        launch.settings, launch.folder, memory_bytes=launch.memory_bytes, threads=launch.threads
    )
    # A full collection over all that torch and Numba have imported would pause every stream.
    gc.collect()
    gc.freeze()
    uvloop.new_event_loop().run_until_complete(_serve(engine, ROLES[role], supervisor))


async def _serve(engine: Engine, role: Role, supervisor: Supervisor) -> None:
    server = cluster_server()
    worker = Worker(engine, role, server, GrpcTransport(server))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    supervisor.tell(address=address)
    await worker.run_steps()
