"""One suite for every transport. On a machine with a GPU, the pools are on it."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from kvbench.engine.pool import Pool
from kvbench.engine.transports import SOURCE_SEED, local_source, make_pool
from kvengine.distributed import group, launch_order, process_groups
from kvengine.distributed.process_groups import gloo_group
from kvengine.distributed.ranks import Rank
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvengine.platform.device import Device
from kvplan.costs.shapes import model_folder
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.backends import collective, shared
from kvtransfer.backends.base import Endpoint
from kvtransfer.transfer import TransferError, Want, WithdrawnError
from kvtransfer.transport import Transport
from tests.support.cluster import until
from tests.support.processes import in_namespaces
from tests.support.variants import crossed

SETTINGS = Settings(model="smollm2-135m", port=0)
NETWORK = Network(SETTINGS)
TOKENS = 2000  # 46 MB: many more pieces than a link has slots, except between GPUs.
GPUS = torch.cuda.device_count()
HAS_NCCL_PEER = GPUS > 1 or (GPUS == 1 and "NCCL_HOSTID" in os.environ)
each_transport = pytest.mark.parametrize("name", ["grpc", "gloo", "ipc", "nixl"])


class Peer:
    async def start(self, stack, name, seed):
        with model_folder(SETTINGS.model) as folder:
            self.pool = Pool(SETTINGS, spec_of(read_config(folder)), TOKENS)
        with patch("kvbench.engine.pool._PIECE_BYTES", 2 << 20):  # Or drawing its noise is most of a test.
            self.pool.fill(seed)
        self.server, self.source, local = (
            NETWORK.server(),
            self.pool.send,
            Endpoint(self.pool.store.device, "127.0.0.1", NETWORK),
        )
        self.transport = Transport(self.server, local, name)
        self.transport.offer(lambda *request: self.source(*request))
        self.address = NETWORK.bind(self.server, "127.0.0.1", 0, "")
        await self.server.start()
        stack.push_async_callback(self.transport.close)
        stack.push_async_callback(self.server.stop, None)
        return self


@pytest.fixture
async def peer(monkeypatch):
    # CUDA IPC cannot open a process's own memory, so peers in one process stage on the host.
    monkeypatch.setattr(Endpoint, "gpu", "")
    async with AsyncExitStack() as stack:
        yield lambda name, seed: Peer().start(stack, name, seed)


@each_transport
async def test_concurrent_transfers_in_both_directions(peer, name):
    a, b = await peer(name, 1), await peer(name, 2)
    to_a, to_b = [range(0, 500), range(500, 501), range(501, 990)], [range(990, 1000), range(1000, TOKENS)]
    expected = [b.pool.digest(range(990)), a.pool.digest(range(990, TOKENS))]
    await asyncio.gather(
        *(a.pool.pull(a.transport, b.address, tokens) for tokens in to_a),
        *(b.pool.pull(b.transport, a.address, tokens) for tokens in to_b),
    )
    assert [a.pool.digest(range(990)), b.pool.digest(range(990, TOKENS))] == expected
    assert a.transport.in_use == b.transport.in_use == name


@each_transport
async def test_cancelled_transfers_stop_their_source_and_give_back_their_slots(peer, name):
    source, receiver, stopped = await peer(name, 1), await peer(name, 2), []

    async def endless(want, piece_bytes):
        try:
            while True:
                async for load in source.pool.send(want, piece_bytes):
                    yield load
        finally:
            stopped.append(want)

    source.source = endless
    for _ in range(10):
        async with aclosing(receiver.transport.pull(source.address, Want("", "", range(TOKENS)))) as pieces:
            await anext(pieces)
    await until(lambda: len(stopped) == 10)
    source.source = source.pool.send
    await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.pool.digest() == source.pool.digest()


@each_transport
async def test_a_transfer_that_waits_or_is_withdrawn_holds_up_no_other(peer, name):
    source, receiver, withdraw = await peer(name, 1), await peer(name, 2), asyncio.Event()

    async def first_waits(want, piece_bytes):
        async for load in source.pool.send(want, piece_bytes):
            yield load
            if len(want.tokens) == 1:
                await withdraw.wait()
                raise WithdrawnError("gone")

    source.source = first_waits
    waiting = asyncio.create_task(receiver.pool.pull(receiver.transport, source.address, range(1)))
    await receiver.pool.pull(receiver.transport, source.address)
    withdraw.set()
    with pytest.raises(WithdrawnError, match="gone"):
        await waiting
    assert receiver.pool.digest() == source.pool.digest()


# A source that is frozen on every transport is in `test_peers.py` too.
@pytest.mark.parametrize(
    ("name", "fate"),
    crossed(
        ["grpc", "gloo", "ipc", *["nccl"] * HAS_NCCL_PEER],
        (signal.SIGKILL, signal.SIGSTOP),
        quick=None if GPUS else [("grpc", signal.SIGSTOP), ("gloo", signal.SIGKILL), ("ipc", signal.SIGKILL)],
    ),
    ids=lambda value: {signal.SIGKILL: "killed", signal.SIGSTOP: "frozen"}.get(value),
)
async def test_a_source_lost_in_mid_transfer_fails_it_while_others_go_on(monkeypatch, name, fate):
    # Only this test's own files count, since other processes use the folder too.
    files, path_of = [], shared._shared_path
    monkeypatch.setattr(shared, "_shared_path", lambda name: files.append(path_of(name)) or files[-1])
    async with AsyncExitStack() as stack:
        healthy, receiver = await Peer().start(stack, "grpc", 1), await Peer().start(stack, "grpc", 2)
        local = Endpoint(
            Device(f"cuda:{GPUS - 1}") if name == "nccl" else receiver.pool.store.device, "127.0.0.1", NETWORK
        )
        transport = Transport(NETWORK.server(), local, name)
        address, pid = stack.enter_context(local_source(SETTINGS))
        pieces = transport.pull(address, Want("", "", range(11_000)))
        await anext(pieces)
        os.kill(pid, fate)

        async def drain():
            async for _ in pieces:
                pass
            if GPUS and name == "ipc":  # The slots held all of that transfer, so it is the next that fails.
                await anext(transport.pull(address, Want("", "", range(3))))

        doomed = asyncio.create_task(drain())
        await receiver.pool.pull(receiver.transport, healthy.address)
        assert receiver.pool.digest() == healthy.pool.digest()
        with pytest.raises(TransferError):
            await asyncio.wait_for(doomed, 30)
        if fate == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
            assert [
                piece.region.tokens async for piece in transport.pull(address, Want("", "", range(3)))
            ] == [range(3)]
        await asyncio.wait_for(transport.close(), 30)
        assert bool(files) == (name == "ipc" and not local.device.is_gpu)
        assert not any(file.exists() for file in files)


@each_transport
async def test_a_receiver_that_stops_reading_or_goes_holds_up_no_other(peer, name):
    source, stuck, other = await peer(name, 1), await peer(name, 2), await peer(name, 3)
    pieces = stuck.transport.pull(source.address, Want("", "", range(TOKENS)))
    await anext(pieces)
    await other.pool.pull(other.transport, source.address, range(900))
    await stuck.transport.close()
    await other.pool.pull(other.transport, source.address, range(900, TOKENS))
    assert other.pool.digest() == source.pool.digest()
    await pieces.aclose()


@pytest.mark.parametrize(("shares_memory", "chosen"), [(True, "ipc"), (False, "grpc")])
async def test_auto_takes_the_best_that_works_and_says_why(peer, monkeypatch, caplog, shares_memory, chosen):
    if not shares_memory:
        monkeypatch.setattr(shared, "_FOLDER", Path("/no/shared/memory"))
    source, receiver = await peer("auto", 1), await peer("auto", 2)
    await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.pool.digest() == source.pool.digest()
    assert (receiver.transport.in_use, receiver.transport.fallbacks) == (chosen, not shares_memory)
    assert ("comes by grpc (ipc: " in caplog.text) == (not shares_memory)


@pytest.fixture(scope="module")
def other_process():
    """A source's address, a pool of its size, and the digest of what it holds."""
    pool = make_pool(SETTINGS, 1)
    pool.fill(SOURCE_SEED)
    with local_source(SETTINGS) as (address, _):
        yield address, pool, pool.digest()


@each_transport
async def test_bytes_cross_between_processes_after_a_cancel(other_process, name):
    """On a GPU, this is the test of CUDA IPC."""
    address, pool, expected = other_process
    pool.fill(SOURCE_SEED + 1)
    transport = Transport(NETWORK.server(), Endpoint(pool.store.device, "127.0.0.1", NETWORK), name)
    async with aclosing(transport.pull(address, Want("", "", range(pool.tokens)))) as pieces:
        await anext(pieces)
    await pool.pull(transport, address)
    await transport.close()
    assert pool.digest() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")
@pytest.mark.parametrize("own", [None, "pid", "ipc", "mount"])
def test_gpu_memory_is_exported_only_to_a_worker_that_shares_its_namespaces(own):
    """The receiver is a process with one namespace of its own, as a Pod has, and the GPU is pretended."""
    setup = "mount -t tmpfs tmpfs /dev/shm && " * (own == "mount")
    launcher = [*in_namespaces(own), "--fork", "sh", "-c", f'{setup}"$@"', "sh"] if own else []
    code = "from kvtransfer.machine import this_machine; print(this_machine(for_cuda=True), end='')"
    machine = subprocess.check_output([*launcher, sys.executable, "-c", code], text=True)
    local = Mock(**{"device.shared_buffer.side_effect": MemoryError("it began to export")})
    with pytest.raises(TransferError if own else MemoryError):
        shared.SharedSender(local, pb.LinkRequest.Open(transport="ipc", gpu="GPU-1", machine=machine))


async def test_links_and_steps_on_one_device_take_turns_to_launch(peer, monkeypatch):
    """Gloo stands for NCCL. Each launch lingers, so that any other which may come beside it does."""
    together, is_watching, overlaps = threading.Barrier(2), threading.Event(), []

    class Watched:
        def __init__(self, *arguments):
            self._group = gloo_group(*arguments)

        def __getattr__(self, name):
            if is_watching.is_set() and name != "abort":
                return partial(self._launch, name)
            return getattr(self._group, name)

        def _launch(self, name, *arguments):
            try:
                together.wait(0.05)
                overlaps.append(name)
            except threading.BrokenBarrierError:
                together.reset()
            return getattr(self._group, name)(*arguments)

    for module in (collective, group):
        monkeypatch.setattr(module, "gloo_group", Watched)
    a, b, meeting = await peer("gloo", 1), await peer("gloo", 2), group.open_meeting()

    def both_ways(tokens):
        return [a.pool.pull(a.transport, b.address, tokens), b.pool.pull(b.transport, a.address, tokens)]

    await asyncio.gather(*both_ways(range(1)))
    ranks = await asyncio.gather(*(asyncio.to_thread(group.Group, Rank(n, 2), meeting.port) for n in (0, 1)))
    is_watching.set()
    steps = [asyncio.to_thread(one.collect, number) for number, one in enumerate(ranks)]
    assert (await asyncio.gather(*steps, *both_ways(range(500))))[:2] == [[0, 1]] * 2
    assert overlaps == []


@pytest.mark.parametrize(
    ("runtime", "driver", "is_ordered"),
    [("12.8", (12, 4), True), ("12.8", (12, 2), False), ("12.1", (13, 0), False)],
)
def test_nccl_keeps_that_order_on_the_gpu_where_its_kernels_can_still_overlap(
    monkeypatch, runtime, driver, is_ordered
):
    monkeypatch.setattr(torch.version, "cuda", runtime)
    monkeypatch.setattr(launch_order, "_driver_version", lambda: driver)
    monkeypatch.setattr(process_groups, "c10d", Mock())
    monkeypatch.setattr(os, "environ", {})
    process_groups.nccl_group(None, Rank(0, 2), Device("cpu"), None, is_abortable=True)
    assert ("NCCL_LAUNCH_ORDER_IMPLICIT" in os.environ) == is_ordered


async def test_auto_goes_on_when_a_backend_fails_to_open_and_to_close(peer, monkeypatch):
    async def fail(_):
        raise RuntimeError("broken")

    monkeypatch.setattr(shared.SharedReceiver, "connect", fail)
    monkeypatch.setattr(shared.SharedReceiver, "close", fail)
    source, receiver = await peer("auto", 1), await peer("auto", 2)
    await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.transport.in_use == "grpc"


async def test_a_source_that_is_down_is_no_reason_to_fall_back(peer):
    source, receiver = await peer("auto", 1), await peer("auto", 2)
    await source.server.stop(None)
    with pytest.raises(TransferError, match=f"no link to {source.address}"):
        await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.transport.fallbacks == 0
