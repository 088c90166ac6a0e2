"""`python -m kvbench.engine.transfer_memory [BACKEND...]`: a worker's memory after 1 peer, and after 64.

The worker has a process to itself, and exchanges KV both ways with each peer in turn. Its links stay open.
"""

import asyncio
import multiprocessing
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

import grpc
import psutil
import uvloop

from kvbench.engine.pool import Pool
from kvengine.cache.sizing import mib
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvplan.costs.shapes import model_folder
from kvrelay.figures import print_table
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvtransfer.arena import Arena
from kvtransfer.backends.base import Endpoint
from kvtransfer.transport import Transport

_SETTINGS = Settings.model_validate({"model": "smollm2-135m", "device": "cpu"})
_PEERS, _TOKENS = 64, 1000
# The first transfers also warm up the allocator.
_WARM_UPS = 8


@dataclass(frozen=True)
class _Peer(Endpoint):
    """The peers have one arena between them, or they would fill a small machine."""

    arena: Arena


def _make_pool() -> Pool:
    with model_folder(_SETTINGS.model) as folder:
        pool = Pool(_SETTINGS, spec_of(read_config(folder)), _TOKENS)
    pool.fill(0)
    return pool


async def _serve(local: Endpoint, backend: str, pool: Pool) -> tuple[grpc.aio.Server, Transport, str]:
    transport = Transport(server := local.network.server(), local, backend)
    transport.offer(pool.send)
    address = local.network.bind(server, local.host, 0, "")
    await server.start()
    return server, transport, address


def _run_worker(backend: str, orders: Connection) -> None:
    """Pulls from each address that it is sent, and answers with its arena's size and its private memory."""

    async def run() -> None:
        pool = _make_pool()
        local = Endpoint(pool.store.device, "127.0.0.1", Network(_SETTINGS))
        _server, transport, address = await _serve(local, backend, pool)
        orders.send(address)
        while True:
            await pool.pull(transport, await asyncio.to_thread(orders.recv))
            memory = psutil.Process().memory_info()
            orders.send((local.arena.size, memory.rss - getattr(memory, "shared", 0)))

    uvloop.run(run())


async def _measure(backend: str, pool: Pool) -> list[str]:
    context, arena = multiprocessing.get_context("spawn"), Arena(pool.store.device)
    orders, far_end = context.Pipe()
    (worker := context.Process(target=_run_worker, args=(backend, far_end), daemon=True)).start()
    far_end.close()
    worker_address, peers, sizes = orders.recv(), [], list[tuple[int, int]]()
    for _ in range(_PEERS):
        local = _Peer(pool.store.device, "127.0.0.1", Network(_SETTINGS), arena)
        peers.append(await _serve(local, backend, pool))
        _, transport, address = peers[-1]
        for _ in range(1 if sizes else _WARM_UPS):
            await pool.pull(transport, worker_address)
            orders.send(address)
            size = await asyncio.to_thread(orders.recv)
        sizes.append(size)
    worker.kill()
    for server, transport, _ in peers:
        await asyncio.gather(server.stop(None), transport.close())
    return [backend, *(f"{mib(one)} -> {mib(all_)}" for one, all_ in zip(sizes[0], sizes[-1], strict=True))]


if __name__ == "__main__":
    rows = [uvloop.run(_measure(name, _make_pool())) for name in sys.argv[1:] or ("grpc", "ipc", "nixl")]
    print_table(["Backend", f"Arena, 1 -> {_PEERS} peers", "The process's private memory"], rows)
