"""Routers that scale themselves, on a real Ray cluster. Each test goes on from the one before."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from kvctl import ray as kvrelay_ray
from kvrelay import Client, SamplingParams
from tests.kvctl.ray.load import STREAMS, TINY, tokens
from tests.support.processes import is_gone, wait_until

SMALL = {"object_store_memory": 80 << 20}
# Low, so that a router is busy even on a machine that gives it little.
ELASTIC = {"max_replicas": 2, "target_utilization": 0.1}


def up(router, **settings):
    options = {"router": router, "scale_up_seconds": 1, "cooldown_seconds": 3, "wait_for_nodes": True}
    return kvrelay_ray.up(
        model=TINY, device="cpu", prefill_workers=0, num_kv_blocks=1024, ray_options=options, **settings
    )


def routers():
    return [one for one in kvrelay_ray.status()["members"] if one["kind"] == "router"]


def until_routers(*states):
    wait_until(lambda: tuple(one["state"] for one in routers()) == states, 90)
    return routers()


def client_of(router):
    return Client(router["grpc"].removeprefix("grpc://"))


@contextmanager
def keeping_busy(router):
    stopping = threading.Event()

    def tokenize():
        for turn in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count()):
            client.tokenize(f"{turn} words " * 20_000)

    with client_of(router) as client, ThreadPoolExecutor(1) as threads:
        asking = threads.submit(tokenize)
        try:
            yield
        finally:
            stopping.set()
            asking.result()


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 1, "resources": {"front": 1}, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head | SMALL)
    ray.init(cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def test_a_busy_router_gets_another_which_finishes_its_stream_when_it_goes(cluster):
    up(ELASTIC, port=0, grpc_port=0, api_server_count=2, drain_seconds=120)  # On one machine, ports differ.
    [first], (prompt, length, seed) = routers(), STREAMS[0]
    assert first["resources"] == {"memory": 768 << 20}
    with client_of(first) as client:
        expected = tokens(client, *STREAMS[0])
    assert routers() == [first]
    with keeping_busy(first):
        _, second = until_routers("ready", "ready")
        client, process = client_of(second), psutil.Process(second["pid"])
        parts = client.stream(prompt, SamplingParams(max_tokens=2000, seed=seed, ignore_eos=True))
        received = list(next(parts).token_ids)
    with client:
        until_routers("ready", "draining")
        received += [token for part in parts for token in part.token_ids]
    assert (len(received), received[:length]) == (2000, expected)
    assert until_routers("ready") == [first]
    assert is_gone(process)


def test_routers_on_fixed_ports_outgrow_no_nodes_and_hold_up_no_rollout(cluster):
    up(ELASTIC)
    with keeping_busy(*routers()):
        # For longer than it takes to grow.
        began = time.monotonic()
        wait_until(
            lambda: (
                (kvrelay_ray.status()["pools"]["router"]["demand"] or 0) > 1 and time.monotonic() > began + 6
            )
        )
        status = up(ELASTIC, max_num_seqs=8)
    assert status["pools"]["router"]["wanted"] == len(routers()) == 1


def test_a_router_asks_ray_for_a_node_while_it_is_needed(cluster):
    up(ELASTIC | {"resources": {"front": 1}}, max_num_seqs=8)
    with keeping_busy(*routers()):
        until_routers("ready", "pending")
        assert "needs 1 front" in kvrelay_ray.status()["pools"]["router"]["problem"]
    until_routers("ready")


def test_a_router_that_ray_puts_beside_another_is_stopped(cluster):
    router = {"replicas": 2, "resources": {"spare": 1}}
    kvrelay_ray.down()
    up(router, wait=False)
    until_routers("pending", "pending")
    cluster.add_node(num_cpus=0, resources={"spare": 2}, **SMALL)
    [kept] = until_routers("ready")
    # Ray takes a moment to count its resources as free, and no router may start meanwhile.
    wait_until(lambda: "no other router on its ports" in kvrelay_ray.status()["pools"]["router"]["problem"])
    assert routers() == [kept]
