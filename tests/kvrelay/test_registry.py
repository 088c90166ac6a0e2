"""The registry against real Redis servers. `tests/kvctl/test_peers_failover.py` has a whole cluster."""

import asyncio
import math
from collections import Counter
from contextlib import ExitStack

import pytest

from kvbench.chaos.relay import Relay
from kvbench.chaos.sites import unused_ports
from kvrelay import division, redis_user, registry
from kvrelay.errors import StartupError
from kvrelay.registry import Registry
from tests.support.cluster import until
from tests.support.processes import wait_until
from tests.support.redis_servers import redis_server


@pytest.fixture
def new_redis(tmp_path):
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(redis_server(tmp_path, *flags))


@pytest.fixture
async def in_background():
    tasks = []
    yield lambda work: tasks.append(asyncio.create_task(work))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=5)


async def test_a_lease_is_given_up_whenever_it_is_cancelled(new_redis):
    """A drained worker waits for this before it exits."""
    server = new_redis()
    for turns in range(80):
        holding = asyncio.create_task(Registry(server.url, "m").hold_lease("worker"))
        for _ in range(turns):
            await asyncio.sleep(0)  # One turn of the event loop.
        holding.cancel()
        await asyncio.wait([holding], timeout=5)
        assert holding.cancelled(), f"a cancel after {turns} turns was lost"
    assert not server.zcard("kvrelay:workers:m")


async def test_all_leave_a_primary_that_became_a_replica_even_if_it_gets_no_news(
    new_redis, in_background, caplog
):
    old, new, ports, seen = new_redis(), new_redis(), unused_ports(), set()
    with ExitStack() as stack:
        stack.callback((name := Relay(port := next(ports), old.port)).close)
        url = f"redis://127.0.0.1:{port}"
        in_background(Registry(url, "m").hold_lease("early"))
        in_background(Registry(url, "m").watch(lambda share, _: seen.update(share)))
        await until(lambda: seen == {"early"})
        name.target_port = new.port
        old.replicaof("127.0.0.1", next(ports))
        in_background(Registry(url, "m").hold_lease("late"))
        await until(lambda: "late" in seen and new.zcard("kvrelay:workers:m") == 2, 10)
    assert "Redis has become a read-only replica" in caplog.text


def test_a_redis_cluster_is_refused_by_name_unless_one_node_has_all_the_keys(new_redis):
    ports = unused_ports()
    bus = next(ports)
    first, second = (
        new_redis("--cluster-enabled", "yes", "--cluster-port", one) for one in (bus, next(ports))
    )

    def check(server):
        asyncio.run(Registry(server.url, "m").check())

    with pytest.raises(StartupError, match="names a Redis Cluster"):
        check(first)
    first.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    second.execute_command("CLUSTER", "MEET", "127.0.0.1", first.port, bus)
    wait_until(lambda: all("'ok'" in str(one.execute_command("CLUSTER INFO")) for one in (first, second)))
    check(first)
    with pytest.raises(StartupError, match="names a Redis Cluster"):
        check(second)


async def test_routers_divide_the_workers_and_take_over_from_one_that_leaves(
    new_redis, in_background, monkeypatch
):
    monkeypatch.setattr(division, "WORKERS_PER_ROUTER", 4)
    monkeypatch.setattr(redis_user, "_PERIOD_SECONDS", 0.05)
    monkeypatch.setattr(registry, "_ROUTER_MEMORY_SECONDS", 0.1)
    server, told = new_redis(), {}
    roles = {f"{role}{index}:1": role for role in ("prefill", "decode") for index in range(6)}
    for address, role in roles.items():
        in_background(Registry(server.url, "m").hold_lease(address, f"{role}/weights"))
    server.zadd("kvrelay:workers:m", {"old:1": math.inf})  # As the last release does, with no kind.

    def watch(name):
        return Registry(server.url, "m").watch(lambda *lists: told.update({name: lists}))

    def watchers():
        return Counter(address for share, _ in told.values() for address in share)

    in_background(watch("first"))
    in_background(watch("second"))
    leaving = asyncio.create_task(watch("third"))
    await until(lambda: len(told) == 3 and all(others for _, others in told.values()))
    await until(lambda: min(watchers()[address] for address in [*roles, "old:1"]) >= 2)
    for share, others in told.values():
        assert {roles.get(address) for address in share} == {"prefill", "decode", None}
        assert others.items() <= roles.items()
    leaving.cancel()
    await asyncio.wait([leaving])
    await until(lambda: len(told["first"][0]) == len(told["second"][0]) == 13, 4)
