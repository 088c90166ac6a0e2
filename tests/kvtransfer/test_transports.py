"""One suite for every transport. On a machine with a GPU, the pools are on it."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import psutil
import pytest
import torch
import trustme

from kvbench.engine.transports import SOURCE_SEED, local_source, make_pool
from kvengine.cache.sizing import GPU_ARENA_BYTES, HOST_ARENA_BYTES, STAGING_SLOTS
from kvengine.distributed import group, launch_order, process_groups
from kvengine.distributed.process_groups import gloo_group
from kvengine.distributed.ranks import Rank
from kvengine.platform.device import Device
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer import arena, incoming, nixl_agents, shared_file, slots
from kvtransfer.backends import collective, shared
from kvtransfer.backends.base import Endpoint
from kvtransfer.transfer import TransferError, Want, WithdrawnError
from kvtransfer.transport import Transport
from tests.support.cluster import until
from tests.support.processes import in_namespaces, started
from tests.support.transports import NETWORK, SETTINGS, TOKENS, Peer, slots_in_use
from tests.support.variants import crossed, long

GPUS = torch.cuda.device_count()
HAS_NCCL_PEER = GPUS > 1 or (GPUS == 1 and "NCCL_HOSTID" in os.environ)
each_transport = pytest.mark.parametrize("name", ["grpc", "gloo", "ipc", "nixl"])

RECEIVER = """
import sys, uvloop
from kvengine.platform.device import CPU
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvtransfer.backends.base import Endpoint
from kvtransfer.transfer import Want
from kvtransfer.transport import Transport

async def pull(name, address):
    local = Endpoint(CPU, "127.0.0.1", Network(Settings(model="m")))
    transport = Transport(local.network.server(), local, name)
    async for _ in transport.pull(address, Want("endless", "", range(1))):
        pass

uvloop.run(pull(*sys.argv[1:]))
"""
LISTENERS = """
import sys, psutil
from kvengine.platform.device import CPU
from kvtransfer.nixl_agents import Agent

agent = Agent(CPU, sys.argv[1], CPU.shared_buffer(1))
print(*{one.laddr.ip for one in psutil.Process().net_connections()})
"""


@pytest.fixture
async def peer(monkeypatch):
    """After the test, every slot must be free."""
    # CUDA IPC cannot open a process's own memory, so peers in one process stage on the host.
    monkeypatch.setattr(Endpoint, "gpu", "")
    peers = []
    async with AsyncExitStack() as stack:

        async def start(*arguments, **options):
            peers.append(await Peer().start(stack, *arguments, **options))
            return peers[-1]

        yield start
    await until(lambda: not any(slots_in_use(one.local) for one in peers))


@pytest.fixture
def small_slots(monkeypatch):
    for name in ("HOST_SLOT_BYTES", "GPU_SLOT_BYTES"):
        monkeypatch.setattr(arena, name, 64 << 10)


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
        ["grpc", "gloo", "ipc", "nixl", *["nccl"] * HAS_NCCL_PEER],
        (signal.SIGKILL, signal.SIGSTOP),
        quick=None if GPUS else [("grpc", signal.SIGSTOP), ("nixl", signal.SIGKILL)],
    ),
    ids=lambda value: {signal.SIGKILL: "killed", signal.SIGSTOP: "frozen"}.get(value),
)
async def test_a_source_lost_in_mid_transfer_fails_it_while_others_go_on(monkeypatch, name, fate):
    # Only this test's own files count, since other processes use the folder too.
    files, path_of = [], shared_file.path_of
    monkeypatch.setattr(shared_file, "path_of", lambda name: files.append(path_of(name)) or files[-1])
    async with AsyncExitStack() as stack:
        healthy, receiver = await Peer().start(stack, "auto", 1), await Peer().start(stack, "grpc", 2)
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

        doomed = asyncio.create_task(drain())
        # By the same arena, unless that takes CUDA IPC or NCCL, which do not work within a process.
        await receiver.pool.pull(receiver.transport if GPUS else transport, healthy.address)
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
        assert slots_in_use(local) == 0
    # The source has been killed. A link's name for its file begins with the source's own.
    await until(lambda: not any(any(file.parent.glob(f"{file.name[:-16]}*")) for file in files[:1]))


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


@pytest.mark.parametrize("name", ["ipc", long("grpc"), long("gloo"), long("nixl")])
async def test_transfer_memory_is_the_same_after_64_peers_as_after_one(peer, small_slots, monkeypatch, name):
    monkeypatch.setattr(slots, "_OVERDUE_SECONDS", 60)  # All 65 share one event loop, so each seems slow.
    worker, sizes = await peer(name, 0, tokens=12), []
    others = [await peer(name, seed, tokens=12) for seed in range(1, 65)]

    def digest(pool, tokens):
        with patch("kvbench.engine.pool._PIECE_BYTES", 1 << 18):
            return pool.digest(tokens)

    for some in (others[:1], others):
        await asyncio.gather(
            *(one.pool.pull(one.transport, worker.address, range(9)) for one in some),
            *(worker.pool.pull(worker.transport, one.address, range(9, 12)) for one in some),
        )
        sizes.append(worker.local.arena.size)
    assert sizes[0] == sizes[1] > 0
    assert {digest(one.pool, range(9)) for one in others} == {digest(worker.pool, range(9))}


def test_the_memory_budget_counts_every_part_of_the_arena():
    whole = arena.Arena(Device("cpu"))
    whole.for_sending(on_gpu=False), whole.for_receiving(on_gpu=False), whole.for_sharing()
    assert whole.size == HOST_ARENA_BYTES
    whole.for_sending(on_gpu=True), whole.for_receiving(on_gpu=True)
    assert whole.size == HOST_ARENA_BYTES + GPU_ARENA_BYTES


@each_transport
async def test_an_idle_link_closes_and_one_that_waits_for_kv_does_not(peer, small_slots, monkeypatch, name):
    monkeypatch.setattr(incoming, "_IDLE_SECONDS", 0.02)
    source, receiver = await peer(name, 1, tokens=12), await peer(name, 2, tokens=12)

    async def late(want, piece_bytes):
        await asyncio.sleep(3 * incoming._IDLE_SECONDS)
        async for load in source.pool.send(want, piece_bytes):
            yield load

    source.source = late
    for tokens in (range(6), range(6, 12)):
        await receiver.pool.pull(receiver.transport, source.address, tokens)
        await until(lambda: not receiver.transport.in_use)
    assert receiver.pool.digest() == source.pool.digest()


@pytest.mark.long
@each_transport
async def test_links_that_reopen_leave_no_sockets_behind(peer, small_slots, name):
    """One link stays open throughout, so that NIXL's agents are never simply idle."""
    source, steady, coming = [await peer(name, seed, tokens=3) for seed in range(3)]
    await steady.pool.pull(steady.transport, source.address)
    process, before = psutil.Process(), None
    for _ in range(12):
        await coming.pool.pull(coming.transport, source.address)
        before = before or process.num_fds()
        await coming.transport.close()
    await until(lambda: gc.collect() >= 0 and process.num_fds() <= before)


async def test_stuck_receivers_lose_their_slots_and_do_not_trust_what_they_then_read(
    peer, small_slots, monkeypatch
):
    """Only by `ipc` does a receiver that stops reading keep the source's slots."""
    source, other = await peer("ipc", 1, tokens=2), await peer("ipc", 2, tokens=2)
    stuck = [(await peer("ipc", 3, tokens=2)).transport for _ in range(STAGING_SLOTS)]
    pulls = [one.pull(source.address, Want("", "", range(1))) for one in stuck]
    only_pieces = [(await anext(pieces)).data for pieces in pulls]
    sent = only_pieces[0].clone()
    monkeypatch.setattr(slots, "_OVERDUE_SECONDS", 0.01)
    await other.pool.pull(other.transport, source.address, range(1, 2))
    assert other.pool.digest(range(1, 2)) == source.pool.digest(range(1, 2))
    [overwritten] = [pieces for pieces, data in zip(pulls, only_pieces, strict=True) if not data.equal(sent)]
    with pytest.raises(TransferError, match="kept a staging slot"):
        await anext(overwritten)
    for pieces in pulls:
        await pieces.aclose()


@pytest.mark.parametrize("name", [long("gloo"), "nixl"])
async def test_a_source_that_wakes_cannot_write_to_a_slot_that_was_taken_back(
    peer, small_slots, monkeypatch, name
):
    """The source stops just before it sends a piece's bytes, and goes on once the receiver has given up."""
    source, receiver = await peer(name, 1, tokens=2), await peer(name, 2, tokens=2)
    await receiver.pool.pull(receiver.transport, source.address, range(1))
    asleep, woken, tried = threading.Event(), threading.Event(), threading.Event()
    write, transfer = nixl_agents.Agent.write, collective._Channel._transfer

    async def late_write(*arguments):
        asleep.set()
        await until(woken.is_set)
        try:
            await write(*arguments)
        finally:
            tried.set()

    def late_transfer(channel, *arguments):
        if channel._rank != collective._SENDER:
            return transfer(channel, *arguments)
        asleep.set()
        woken.wait()
        try:
            return transfer(channel, *arguments)
        finally:
            tried.set()

    monkeypatch.setattr(nixl_agents.Agent, "write", late_write)
    monkeypatch.setattr(collective._Channel, "_transfer", late_transfer)
    doomed = asyncio.create_task(receiver.pool.pull(receiver.transport, source.address))
    await until(lambda: asleep.is_set() and slots_in_use(receiver.local))
    landing = receiver.local.arena.for_receiving(on_gpu=name == "nixl" and receiver.local.device.is_gpu)
    monkeypatch.setattr(slots, "_OVERDUE_SECONDS", 0.01)
    whole = await landing.take(print, len(landing.memory))
    whole.data.zero_()
    woken.set()
    await until(tried.is_set)
    assert not whole.data.any()
    landing.release(whole)
    with pytest.raises(TransferError, match="kept a staging slot"):
        await doomed


@pytest.mark.long
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@each_transport
async def test_a_receiver_lost_in_mid_transfer_leaves_its_source_whole(peer, name, fate):
    source, other = await peer(name, 1), await peer(name, 2)
    sent = []

    async def endless(want, piece_bytes):
        while True:
            async for load in source.pool.send(Want("", "", range(TOKENS)), piece_bytes):
                sent.append(load.size)
                if len(sent) == 20:
                    process.send_signal(fate)
                yield load

    source.source = lambda want, size: (endless if want.key else source.pool.send)(want, size)
    with started(sys.executable, "-c", RECEIVER, name, source.address) as process:
        await until(lambda: len(sent) >= 20, 120)
        await other.pool.pull(other.transport, source.address)
        await until(lambda: not slots_in_use(source.local))
        assert other.pool.digest() == source.pool.digest()


@pytest.mark.parametrize(
    ("obstacles", "chosen", "reason"),
    [
        pytest.param([], "ipc", None, id="one host"),
        pytest.param(["memory"], "nixl", "comes by nixl (ipc: ", id="nixl between hosts"),
        pytest.param(["memory", "library"], "grpc", "; nixl: NIXL is not installed", id="not installed"),
        pytest.param(
            ["memory", "route"], "grpc", "; nixl: NIXL cannot reach the receiver", id="nixl cut off"
        ),
        pytest.param(["memory", "TLS"], "grpc", "comes by grpc (ipc: ", id="mutual TLS"),
    ],
)
async def test_auto_takes_the_best_that_works_and_says_why(
    peer, small_slots, monkeypatch, caplog, tmp_path, obstacles, chosen, reason
):
    caplog.set_level("INFO", "kvtransfer")
    network = NETWORK
    if "memory" in obstacles:
        monkeypatch.setattr(shared_file, "_FOLDER", Path("/no/shared/memory"))
    if "library" in obstacles:
        monkeypatch.setitem(sys.modules, "nixl", None)
        nixl_agents.import_nixl.cache_clear()
    if "route" in obstacles:
        close_nixl_ports(monkeypatch)
    if "TLS" in obstacles:
        authority, pem = trustme.CA(), tmp_path / "cluster.pem"
        authority.issue_cert("kvrelay").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(pem, append=True)
        network = Network(
            Settings(model="m", cluster_certfile=pem, cluster_keyfile=pem, cluster_ca_certs=pem)
        )
    source, receiver = [await peer("auto", seed, tokens=12, network=network) for seed in (1, 2)]
    await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.pool.digest() == source.pool.digest()
    assert (receiver.transport.in_use, receiver.transport.fallbacks) == (chosen, chosen == "grpc")
    assert reason in caplog.text if reason else "comes by" not in caplog.text


def close_nixl_ports(monkeypatch):
    """Receivers name an agent that has gone, so connections to it are refused."""
    gone = nixl_agents.Agent(Device("cpu"), "127.0.0.1", torch.zeros(1, dtype=torch.uint8))
    place = gone.place(gone.probe)
    gone.destroy()
    monkeypatch.setattr(nixl_agents.Agent, "place", lambda *_: place)


async def test_nixl_that_cannot_connect_gives_one_line_with_the_way_out(
    peer, small_slots, monkeypatch, capfd
):
    close_nixl_ports(monkeypatch)
    source, receiver = await peer("nixl", 1, tokens=1), await peer("nixl", 2, tokens=1)
    with pytest.raises(TransferError, match=r"\Ano link to .* cannot reach .* or use --kv-transport grpc\Z"):
        await receiver.pool.pull(receiver.transport, source.address)
    assert "UCX" not in "".join(capfd.readouterr())


@pytest.mark.long
def test_nixl_listens_only_on_the_interface_of_the_workers_address():
    """In a network of its own, with two interfaces beside loopback."""
    setup = "mount -t sysfs sysfs /sys; ip link set lo up; ip link add one type veth peer name two"
    for name, address in (("one", "10.0.1.1"), ("two", "10.0.2.1")):
        setup += f"; ip address add {address}/24 dev {name}; ip link set {name} up"
    launcher = [
        *in_namespaces("net", "mount"),
        "sh",
        "-ec",
        f'{setup}; "$@"',
        "sh",
        sys.executable,
        "-c",
        LISTENERS,
    ]

    def listeners(host, **variables):
        return subprocess.run([*launcher, host], env=os.environ | variables, capture_output=True, text=True)

    assert listeners("127.0.0.1", UCX_NET_DEVICES="all").stdout == "127.0.0.1\n"
    assert listeners("10.0.2.1", UCX_NET_DEVICES="").stdout == "10.0.2.1\n"
    assert "name one in UCX_NET_DEVICES" in listeners("10.0.3.1", UCX_NET_DEVICES="").stderr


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
    local = Mock(**{"arena.for_sending.side_effect": MemoryError("it began to export")})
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
    async def fail(*_):
        raise RuntimeError("broken")

    monkeypatch.setattr(shared.SharedReceiver, "connect", fail)
    monkeypatch.setattr(shared.SharedReceiver, "close", fail)
    source, receiver = await peer("auto", 1), await peer("auto", 2)
    await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.transport.in_use in ("nixl", "nccl", "grpc")


async def test_a_source_that_is_down_is_no_reason_to_fall_back(peer):
    source, receiver = await peer("auto", 1), await peer("auto", 2)
    await source.server.stop(None)
    with pytest.raises(TransferError, match=f"no link to {source.address}"):
        await receiver.pool.pull(receiver.transport, source.address)
    assert receiver.transport.fallbacks == 0


async def test_a_peer_cannot_make_a_source_use_nixl():
    async with AsyncExitStack() as stack:
        source, receiver = await Peer().start(stack, "grpc", 1), await Peer().start(stack, "nixl", 2)
        with pytest.raises(TransferError, match="another --kv-transport"):
            await receiver.pool.pull(receiver.transport, source.address)
