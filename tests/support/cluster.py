"""Real routers and workers, talking gRPC on loopback, inside the test's own event loop.

Being in one process lets a test hold a step or tamper with a transfer at an exact moment.
"""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial

import httpx

from kvrelay import AsyncClient, SamplingParams
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.step_time import StepCost, StepTimes
from kvrelay.tracing import Tracing
from kvtransfer.backends.base import Endpoint
from kvtransfer.transport import Transport
from kvworker.tensor_parallel.follower import Follower
from kvworker.worker import Worker
from router.frontend.ports import Ports
from router.frontend.server import Frontend
from router.router import Router
from router.text.model_text import ModelText
from tests.support.ranks import RankThread, engines_for

BLOCK = 16


def seeded(max_tokens, seed=1, **more):
    return SamplingParams(max_tokens=max_tokens, seed=seed, **{"ignore_eos": True} | more)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110 (the state that tests watch has no event)
            await asyncio.sleep(0.002)


class TamperedTransport(Transport):
    """`incoming` and `outgoing` each wrap a stream of pieces."""

    incoming = outgoing = staticmethod(lambda pieces: pieces)

    def offer(self, source):
        super().offer(lambda *request: self.outgoing(source(*request)))

    async def pull(self, address, want):
        async with aclosing(super().pull(address, want)) as pieces:
            async for piece in self.incoming(pieces):
                yield piece


class Steps:
    """Lets a test stop a worker inside a step."""

    pause = 0  # Makes each step take this long.

    def __init__(self, runner):
        self._run, runner.launch = runner.launch, self._gated
        self._open, self._condition, self.holding = threading.Event(), None, False

    def hold(self, condition=lambda plan: True):
        self._open.clear()
        self._condition = condition

    def release(self):
        self._condition = None
        self._open.set()

    def _gated(self, plan):
        time.sleep(self.pause)
        if (condition := self._condition) and condition(plan):
            self.holding = True
            self._open.wait()
            self.holding = False
        return self._run(plan)


def listen(engine, transport, settings):
    network = Network(settings)
    server, local = network.server(), Endpoint(engine.hardware.device, "127.0.0.1", network)
    return server, TamperedTransport(server, local, transport), network.bind(server, "127.0.0.1", 0, "")


async def follow(engine, choice, settings, transports, link):
    server, transport, address = listen(engine, choice, settings)
    transports.append(transport)
    Follower(engine, transport, link)
    await server.start()
    try:
        await link.greet(address)
    finally:
        await server.stop(None)
        await transport.close()


class Node:
    def __init__(self, role, engine, transport, settings, links):
        self.engine, self.steps = engine, Steps(engine.runner)
        self.server, self.transport, self.address = listen(engine, transport, settings)
        self.worker = Worker(engine, role, self.server, self.transport, Tracing(role, None), links)
        self.state, self.scheduler = self.worker.state, self.worker.state.scheduler
        self.reused = self.scheduler.cache.tokens_reused
        self.state.tiers.block_seconds = lambda group, tier: 0  # A tiny model computes as fast as it copies.
        if (
            speculator := self.scheduler.speculator
        ):  # It drafts all that it can, however fast this machine is.
            times, speculator.observe = StepTimes(), lambda *_: None
            times.cost, speculator.draft_times.cost = StepCost(1e-4, 1e-9), StepCost(1e-9, 1e-9)
            speculator.start_from(times)

    async def crash(self):
        self.running.cancel()
        await self.server.stop(None)
        for receiver in (self.state.receiver, self.state.loader):
            for key in list(receiver.incoming):
                receiver.pull_failed(key)
        self.steps.release()
        await self.transport.close()


class Cluster:
    def __init__(self, folder, stack):
        self.nodes, self.routers, self.frontend = [], [], []
        self._folder, self._stack = folder, stack

    async def add_worker(self, role, *, folder=None, overlap=False, transport="grpc", tp_size=1, **settings):
        first, *others = engines_for(folder or self._folder, tp_size, **settings)
        checked, transports, links = Settings(model="tiny", **settings), [], []
        for engine in others:
            rank = RankThread(partial(follow, engine, transport, checked, transports))
            self._stack.push_async_callback(rank.stop)
            links.append(rank.link)
            await rank.link.greeting
        node = Node(role, first, transport, checked, links)
        node.follower_transports = transports
        node.engine.runner.overlaps |= overlap
        await node.server.start()
        self._stack.push_async_callback(node.transport.close)
        self._stack.push_async_callback(node.server.stop, None)
        node.running = self._run(node.worker.run(60, lambda: None))
        self._stack.callback(node.steps.release)
        self.nodes.append(node)
        for router in self.routers:
            router.connections.connect([node.address for node in self.nodes])
        return node

    async def add_router(self, *, wait=True, **settings):
        """Returns a gRPC client and an HTTP client for it."""
        settings = Settings(model="tiny", port=0, grpc_port=0, **{"load_format": "dummy"} | settings)
        router = Router(settings, ModelText(self._folder, settings))
        ports = Ports.open(settings)
        urls = ports.urls(settings)
        frontend = Frontend(router, settings, ports)
        frontend.http_url = urls["http"]
        frontend.serving = self._run(frontend.serve())
        router.connections.connect([node.address for node in self.nodes])
        self._stack.callback(router.connections.close)
        self._stack.push_async_callback(router.grammar_check.close)
        await frontend.wait_for_workers(len(self.nodes) if wait else 0)
        self.routers.append(router)
        self.frontend.append(frontend)
        self.address, self.url = frontend.grpc_address, frontend.http_url
        http = httpx.AsyncClient(base_url=frontend.http_url, timeout=60, trust_env=False, verify=False)
        return [await self._stack.enter_async_context(client) for client in (AsyncClient(self.address), http)]

    async def clean(self):
        """Within 2 s, no worker holds a block and no router counts a request."""

        def is_clean():
            statuses = [router.status() for router in self.routers]
            reported = [worker for status in statuses for worker in status.workers]
            return not (
                any(status.requests for status in statuses)
                or any(worker.kv_blocks_used or worker.running or worker.waiting for worker in reported)
                or any(
                    node.scheduler.cache.pool.used
                    or (node.scheduler.cache.bounded and node.scheduler.cache.bounded.pool.used)
                    or node.state.receiver.incoming
                    or node.state.tiers.copies
                    for node in self.nodes
                    if not node.running.done()
                )
            )

        await until(is_clean, 2)

    def _run(self, coroutine):
        task = asyncio.create_task(coroutine)

        async def stop():
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task  # Raises whatever it died of.

        self._stack.push_async_callback(stop)
        return task


@asynccontextmanager
async def empty_cluster(folder):
    async with AsyncExitStack() as stack:
        yield Cluster(folder, stack)


@asynccontextmanager
async def two_workers(folder, *, placement="adaptive", prefill=None, decode=None, router=None, **settings):
    """One worker of each role. It must be clean at the end."""
    async with empty_cluster(folder) as cluster:
        cluster.prefill = await cluster.add_worker("prefill", **settings | (prefill or {}))
        cluster.decode = await cluster.add_worker("decode", **settings | (decode or {}))
        cluster.client, cluster.http = await cluster.add_router(placement=placement, **router or {})
        yield cluster
        await cluster.clean()


# For tests about the hand-off, or about what each role does.
strict_cluster = partial(two_workers, placement="strict")


async def undisturbed(folder, requests, **settings):
    """The tokens of each (prompt, params), run alone on one worker with a cold cache."""
    async with empty_cluster(folder) as cluster:
        await cluster.add_worker("prefill", **settings)
        client, _ = await cluster.add_router()
        return [
            (await client.generate(prompt, params, cache_salt=str(index))).token_ids
            for index, (prompt, params) in enumerate(requests)
        ]


async def tokens_of(client, requests):
    """Sends them all at once."""
    replies = await asyncio.gather(*(client.generate(prompt, params) for prompt, params in requests))
    return [reply.token_ids for reply in replies]
