"""A real router with a share of some stand-in workers."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from kvbench.live.stand_in import StandIn
from kvrelay.errors import InvalidRequestError
from kvrelay.network import Network
from kvrelay.settings import Settings
from tests.support.cluster import empty_cluster, seeded, until


@asynccontextmanager
async def two_stand_ins(folder):
    """The router has the first, and leaves the second to others."""
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(empty_cluster(folder))
        cluster.workers = [StandIn("decode", 256, name=name) for name in ("own", "other")]
        cluster.addresses = [await one.start(Network(Settings(model="tiny"))) for one in cluster.workers]
        for worker in cluster.workers:
            stack.push_async_callback(worker.server.stop, None)
        cluster.client, _ = await cluster.add_router(wait=False)
        [cluster.router] = cluster.routers
        own, other = cluster.addresses
        cluster.router.connections.connect([own], {other: "decode"})
        await until(lambda: cluster.router.worker_count)
        yield cluster


async def test_a_link_that_leaves_the_share_gets_no_new_job_and_closes_after_its_last(tiny):
    async with two_stand_ins(tiny) as cluster:
        (first, second), connections = cluster.addresses, cluster.router.connections
        stream = cluster.client.stream([1], seeded(50_000))
        await anext(stream)
        connections.connect([second], {first: "decode"})
        await until(lambda: len(connections.addresses) == 2)
        for _ in range(3):
            await cluster.client.generate([1], seeded(2))
        assert cluster.workers[1].tokens == 6
        assert connections.addresses == [first, second]
        await stream.aclose()
        await until(lambda: connections.addresses == [second])
        assert cluster.router.status().failovers == 0

        connections.connect([first], {second: "decode"})
        await until(lambda: connections.addresses == [first])


async def test_a_worker_outside_the_share_can_be_reset_and_drained(tiny):
    async with two_stand_ins(tiny) as cluster:
        cluster.router.reset_prefix_cache()
        await until(lambda: [worker.resets for worker in cluster.workers] == [1, 1])
        with pytest.raises(InvalidRequestError, match="there is no 'nobody'"):
            await cluster.client.drain("nobody")
        await asyncio.wait_for(cluster.client.drain("other"), 20)
        assert [worker.is_draining for worker in cluster.workers] == [False, True]
        assert cluster.router.connections.addresses == cluster.addresses[:1]
