"""GB/s from one pool to another, for each transport: between two processes here, or between two hosts."""

import asyncio
import gc
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import grpc
import torch
import uvloop

from kvbench.engine.grpc_bound import Bound, measure_bound, offer_bare_stream
from kvbench.engine.pool import Pool
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvplan.costs.shapes import model_folder
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.figures import Figure
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvtransfer.backends import BACKENDS
from kvtransfer.backends.base import Endpoint
from kvtransfer.incoming import describe
from kvtransfer.transfer import TransferError
from kvtransfer.transport import Transport

SOURCE_SEED = 1
_TRANSFER_BYTES = 256 << 20
_ROUNDS = 7


def make_pool(settings: Settings, index: int) -> Pool:
    """`settings.model` is a shape."""
    with model_folder(settings.model) as folder:
        spec = spec_of(read_config(folder))
    gc.freeze()  # As in a worker.
    return Pool(
        settings, spec, _TRANSFER_BYTES // spec.cache_groups()[0].geometry(torch.bfloat16).token_bytes, index
    )


def run_source(settings: Settings) -> None:
    """Prints its address, and answers pulls until it is stopped."""
    network = Network(settings)
    network.check_host(settings.host, "--host")
    pool = make_pool(settings, 0)
    pool.fill(SOURCE_SEED)

    async def serve() -> None:
        server = network.server()
        Transport(server, Endpoint(pool.store.device, settings.host, network), "auto").offer(pool.send)
        offer_bare_stream(server, pool)
        address = network.bind(server, settings.host, settings.port, "--listen or --host")
        await server.start()
        print(f"Listening on {address}", flush=True)
        await server.wait_for_termination()

    uvloop.run(serve())


@contextmanager
def local_source(settings: Settings) -> Iterator[tuple[str, int]]:
    """A source in another process: its address and process id."""
    command = [sys.executable, "-P", "-m", __name__, settings.model_dump_json()]
    # On one GPU NCCL works, if at all, only between what it takes for two hosts.
    host_id = {"NCCL_HOSTID": "source"} if "NCCL_HOSTID" in os.environ else {}
    environment = os.environ | host_id | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            assert process.stdout
            if not (address := process.stdout.readline().strip().removeprefix("Listening on ")):
                raise StartupError("the source process did not start")
            yield address, process.pid
        finally:
            process.kill()


def measure(settings: Settings, source: str | None = None) -> list[Figure]:
    pool = make_pool(settings, 1)
    pool.fill(SOURCE_SEED)
    if source:
        return uvloop.run(_measure(settings, pool, source, ["grpc"]))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with local_source(settings.model_copy(update={"port": 0})) as (address, _):
        return uvloop.run(_measure(settings, pool, address, ["grpc", "ipc"]))


async def _measure(settings: Settings, pool: Pool, address: str, required: Collection[str]) -> list[Figure]:
    """Checks what each transport delivers, then times them in turns."""
    expected, local = pool.digest(), Endpoint(pool.store.device, settings.host, Network(settings))
    names = list(BACKENDS) if settings.kv_transport == "auto" else [settings.kv_transport]
    transports = {name: Transport(local.network.server(), local, name) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    bounds, channel = list[Bound](), local.network.channel(address)
    for round_number in range(1 + _ROUNDS):
        for name in (name for name in names if name not in failures):
            if round_number == 0:
                pool.fill(SOURCE_SEED + 1)
            started = time.perf_counter()
            try:
                await pool.pull(transports[name], address)
            except TransferError as error:
                failures[name] = str(error)
            seconds[name].append(time.perf_counter() - started)
            if round_number == 0 and name not in failures and pool.digest() != expected:
                raise KvrelayError(f"{name} delivered wrong bytes")
            if name in failures and name in required:
                raise KvrelayError(failures[name])
            if name == "grpc":  # Right after it, so that the machine's drift falls on both alike.
                try:
                    bounds.append(await measure_bound(channel, local.network, pool))
                except grpc.aio.AioRpcError as error:
                    raise KvrelayError(f"the source at {address}: {describe(error)}") from None
    await asyncio.gather(channel.close(), *(transport.close() for transport in transports.values()))

    size = pool.size
    figures = []
    for name in names:
        if name in failures:
            figures.append(Figure(f"{name} transport", "unavailable", failures[name]))
        else:
            rate = size / statistics.median(seconds[name][1:]) / 1e9
            figures.append(
                Figure(
                    f"{name} transport",
                    f"{rate:.2f} GB/s",
                    f"median of {_ROUNDS} transfers of {size >> 20} MiB",
                    rate,
                )
            )
    return figures + (_against_bound(size, seconds["grpc"][1:], bounds[1:]) if bounds else [])


def _against_bound(size: int, seconds: list[float], bounds: list[Bound]) -> list[Figure]:
    library, gather, scatter = (size / statistics.median(part) / 1e9 for part in zip(*bounds, strict=True))
    rate = size / statistics.median(bound.seconds for bound in bounds) / 1e9
    share = statistics.median(bound.seconds / taken for bound, taken in zip(bounds, seconds, strict=True))
    parts = f"gRPC alone ({library:.2f}) plus the slower of gather ({gather:.2f}) and scatter ({scatter:.2f})"
    return [
        Figure("grpc bound", f"{rate:.2f} GB/s", parts, rate),
        Figure("grpc share of its bound", f"{share:.2f}", "median of the rounds' shares", share),
    ]


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_source(Settings.model_validate_json(sys.argv[1]))
