"""Peers restart, freeze, hang and are cut off. All are real processes, and Redis takes TLS and a password.

The tests are in one file so that they share one cluster.
"""

import os
import time
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace

import grpc
import psutil
import pytest

from kvrelay import Client, SamplingParams
from kvrelay.errors import OverloadedError
from kvrelay.registry import LEASE_SECONDS
from kvrelay.requests import pack_params
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.peers import (
    BLOCK_TOKENS,
    MAX_STEP_SECONDS,
    TOKEN_BYTES,
    TRANSPORTS,
    Peers,
    Trio,
    frozen,
    only_redis,
)
from tests.support.processes import run, wait_until
from tests.support.variants import long

CUT_SECONDS = float(os.environ.get("PEERS_CUT_SECONDS", 10))
# The aim is 5 s, and the rest is for a loaded machine. `pytest -s` shows what it took.
RETURN_SECONDS = 15


@pytest.fixture(scope="module")
def shared_peers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    with only_redis(folder) as cluster:
        yield Peers(cluster, folder)
    assert not [part.name for part in cluster.parts if b"Traceback" in part.log.read_bytes()]


@pytest.fixture
def peers(shared_peers):
    """After the test, no process may have restarted or left, and nothing may be held."""
    shared_peers.make_whole()
    identities = shared_peers.identities()
    yield shared_peers
    wait_until(lambda: shared_peers.identities() == identities)
    shared_peers.wait_until_clean()


def assert_transfers_by_every_transport(peers, trio):
    peers.wait_until_clean()
    received, computed = peers.of_decoders("kv_bytes_received"), peers.of_decoders("prompt_tokens_computed")
    assert trio.start().result() == trio.expected
    assert all(now > received[name] for name, now in peers.of_decoders("kv_bytes_received").items())
    assert peers.of_decoders("prompt_tokens_computed") == computed
    assert peers.of_decoders("kv_transport") == {name: name for name in TRANSPORTS}


def assert_serves_again_soon(peers, trio):
    began = time.monotonic()
    wait_until(lambda: all(map(peers.view, peers.cluster.workers)), RETURN_SECONDS)
    assert_transfers_by_every_transport(peers, trio)
    print(f"served again after {time.monotonic() - began:.2f} s")


def test_a_block_above_4_mib_transfers_by_every_transport(peers):
    trio, before = Trio(peers, BLOCK_TOKENS), peers.of_decoders("kv_bytes_received")
    assert_transfers_by_every_transport(peers, trio)
    for name, received in peers.of_decoders("kv_bytes_received").items():
        assert received - before[name] == BLOCK_TOKENS * TOKEN_BYTES > 4 << 20


def test_a_source_frozen_in_mid_transfer_on_every_transport(peers):
    moving, others = Trio(peers, BLOCK_TOKENS), Trio(peers, max_tokens=300)
    computed = sum(peers.of_decoders("prompt_tokens_computed").values())
    with ExitStack() as until_served:
        with peers.switched("slow", *peers.decoders.values()):
            others.start().wait_for_more_of_each()
            with peers.in_mid_transfer(moving):
                until_served.enter_context(frozen(peers.prefill))
            others.wait_for_more_of_each()
            assert [*map(len, moving.tokens)] == [1, 1, 1]  # The others did not wait for these to fail.
        assert (moving.result(), others.result()) == (moving.expected, others.expected)
        recomputed = sum(peers.of_decoders("prompt_tokens_computed").values()) - computed
        assert 3 * BLOCK_TOKENS <= recomputed <= 3 * (BLOCK_TOKENS + 1)
        wait_until(lambda: not peers.view(peers.prefill))
    assert_serves_again_soon(peers, moving)


@pytest.mark.parametrize("transport", [long("grpc"), "gloo", long("ipc")])
def test_a_receiver_frozen_in_mid_transfer(peers, transport):
    trio, failovers = Trio(peers, BLOCK_TOKENS), peers.failovers()
    with ExitStack() as until_served:
        with peers.in_mid_transfer(trio):
            until_served.enter_context(frozen(peers.decoders[transport]))
        wait_until(lambda: len(trio.ended) >= 2)
        assert peers.failovers() == failovers  # The others did not wait for it to be given up.
        assert trio.result() == trio.expected
        assert peers.failovers() == failovers + 1
    assert_serves_again_soon(peers, trio)


@pytest.mark.long
def test_links_that_were_cut_for_long_serve_again_at_once(peers):
    trio, refusing = Trio(peers), peers.decoders["gloo"]
    with ExitStack() as cuts:
        for worker in (peers.prefill, refusing):
            worker.site.link.cut(reset=worker is refusing)
            cuts.callback(worker.site.link.restore)
        ends_at, attempts = time.monotonic() + CUT_SECONDS, refusing.site.link.connections
        assert trio.start().result() == trio.expected
        wait_until(lambda: not peers.view(peers.prefill) and not peers.view(refusing))
        time.sleep(max(0, ends_at - time.monotonic()))
        # With gRPC's back-off there would be 5 in 10 s, and 9 in 90 s.
        assert refusing.site.link.connections - attempts >= CUT_SECONDS
    assert_serves_again_soon(peers, trio)


@pytest.mark.long
def test_redis_hangs_for_three_leases_and_returns_empty(peers):
    trio, cluster, failovers = Trio(peers), peers.cluster, peers.failovers()
    logged = peers.router.log.stat().st_size
    with frozen(cluster.redis):
        ends_at = time.monotonic() + 3 * LEASE_SECONDS
        while time.monotonic() < ends_at:
            assert_transfers_by_every_transport(peers, trio)
        cluster.redis.kill()
    cluster.redis.start()  # It has saved nothing.
    wait_until(lambda: peers.leases() == {worker.address for worker in cluster.workers})
    wait_until(lambda: b"Redis answers again" in peers.router.log.read_bytes()[logged:])
    assert_transfers_by_every_transport(peers, trio)
    assert peers.failovers() == failovers


def test_a_client_that_stops_reading_holds_up_nobody_and_no_block(peers):
    trio, router = Trio(peers), psutil.Process(peers.router.process.pid)
    params = SamplingParams(max_tokens=300, n=6, logprobs=20, seed=1, ignore_eos=True)
    request = pb.GenerateStreamRequest(prompts=[{"text": "a"}], sampling=pack_params(params))
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    memory, key = router.memory_info().rss, [("authorization", f"Bearer {peers.cluster.api_key}")]
    with grpc.insecure_channel(f"127.0.0.1:{peers.router.site.port}", small_window) as channel:
        call = InferenceServiceStub(channel).GenerateStream(request, metadata=key, timeout=90)
        with peers.switched("slow", *peers.decoders.values()):
            parts = [next(call).completion]
            assert trio.start().result() == trio.expected
            assert peers.client.status()["requests"] == params.n
        peers.wait_until_clean()
        assert router.memory_info().rss - memory < 64 << 20
        parts += [response.completion for response in call]
    assert len(parts) < params.max_tokens  # What it had not read came in a few long parts.
    for whole in peers.client.generate_many(["a"], params):
        assert [t for part in parts if part.index == whole.index for t in part.token_ids] == whole.token_ids


@pytest.mark.parametrize("command", ["router", "worker"])
def test_a_second_server_on_a_port_exits_and_says_why(peers, command):
    first, flag, flags = {
        "router": (peers.router, "--grpc-port", ["--port", 0]),
        "worker": (peers.prefill, "--worker-port", ["--role", "decode"]),
    }[command]
    cluster, port = peers.cluster, first.site.port
    flags += ["--redis-url", cluster.redis_url, "--cluster-token", "token"]
    second = run(command, cluster.model, flag, port, *flags)
    assert second.returncode == 1
    assert f"error: cannot listen on 127.0.0.1:{port}: Address already in use; change" in second.stderr
    assert flag in second.stderr


def test_a_worker_returns_on_its_port_before_its_lease_ends(shared_peers):
    (peers := shared_peers).make_whole()
    trio, worker, before = Trio(peers), peers.prefill, peers.identities()
    old, starts = peers.view(worker)["id"], worker.log.read_text().count("Working for")
    worker.kill()
    # A start takes longer than a lease, so this one is drawn out.
    assert peers.redis.zadd(peers.leases_key, {worker.address: time.time() + 600}, xx=True, ch=True) == 1
    worker.start()
    assert trio.start().result() == trio.expected
    wait_until(lambda: worker.log.read_text().count("Working for") > starts, 120)
    assert_serves_again_soon(peers, trio)
    assert peers.identities() ^ before == {old, peers.view(worker)["id"]}


def test_routers_share_a_tenants_limits_through_redis(peers):
    cluster, flags = peers.cluster, ["--api-key", "k alice", "--tenant-limit", "alice tokens-per-minute=10"]
    routers = [cluster.add_router(name, *flags) for name in ("first", "second")]
    with ExitStack() as stack:
        for router in routers:
            stack.callback(cluster.routers.remove, router)
            stack.callback(router.kill)
        first, second = (stack.enter_context(Client(one.address, api_key="k")) for one in routers)
        cluster.wait_until_whole()
        notes = partial(peers.redis.hgetall, f"kvrelay:routers:{cluster.model}")
        wait_until(lambda: len(notes()) == 2)
        before = set(notes().values())
        wait_until(lambda: not before & set(notes().values()))  # Each has now read the other's.
        first.generate([1] * 100, SamplingParams(max_tokens=1))

        def is_refused():
            with suppress(OverloadedError):
                return not second.tokenize("This spends no tokens.")
            return True

        wait_until(is_refused)


@pytest.fixture(scope="module")
def stall(shared_peers):
    """One decode worker's step hangs. Until it exits, the other workers are idle and all calls are silent."""
    (peers := shared_peers).make_whole()
    trio, stuck = Trio(peers), peers.decoders["grpc"]
    others = [part for part in (peers.router, *peers.cluster.workers) if part is not stuck]
    identities = peers.identities() - {peers.view(stuck)["id"]}
    with Client(peers.router.address, api_key=peers.cluster.api_key) as client:
        client.status()
        connections, failovers = [part.site.link.connections for part in others], peers.failovers()
        with peers.switched("stuck", stuck):
            began = time.monotonic()
            trio.start(client)
            status = stuck.process.wait(4 * MAX_STEP_SECONDS)
        seconds = time.monotonic() - began
        trio.result()
    return SimpleNamespace(
        trio=trio,
        status=status,
        seconds=seconds,
        log=stuck.log.read_text(),
        failovers=peers.failovers() - failovers,
        lost=identities - peers.identities(),
        reconnections=sum(part.site.link.connections for part in others) - sum(connections),
        kv_links=[peers.view(peers.decoders[name])["kv_transport"] for name in ("gloo", "ipc")],
        other_logs="".join(part.log.read_text() for part in others),
    )


@pytest.mark.long
def test_a_stuck_step_ends_its_worker_and_no_idle_one(stall):
    assert stall.status == 1
    assert stall.seconds > MAX_STEP_SECONDS - 1
    assert "in switched_launch" in stall.log  # It says where it was stuck.
    assert (stall.trio.tokens, stall.failovers) == (stall.trio.expected, 1)
    assert not stall.lost


@pytest.mark.long
def test_calls_that_are_silent_for_six_pings_keep_their_connections(stall):
    assert stall.seconds > 6 * 2  # A client pings every 2 s, and the cluster's own processes every second.
    assert (stall.reconnections, stall.kv_links) == (0, ["gloo", "ipc"])
    assert "too_many_pings" not in stall.other_logs
