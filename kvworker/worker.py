"""A worker at run time.

The event loop owns all state. Another thread launches the steps, and sees only their plans. So a
command is answered at once, and KV is transferred, while a step computes. With tensor parallelism, this
runs on the first rank, and a `Follower` on each of the others.
"""

import asyncio
import itertools
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from kvengine.engine import Engine
from kvengine.plan import Plan, Sampled
from kvengine.runners.base import Pending
from kvengine.runners.drafter import Drafter
from kvengine.speculative.proposers import DraftModelProposer, MtpProposer, NgramProposer, Proposer
from kvengine.speculative.speculator import Speculator
from kvrelay.blocks import DISK, HOST
from kvrelay.gossip import Gossip, Neighbour
from kvrelay.network import PROTOCOL_VERSION
from kvrelay.tasks import until_one_ends
from kvrelay.tracing import Tracing
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvtransfer.shard import shards_of
from kvtransfer.transport import Transport
from kvworker.calibration import calibrate
from kvworker.changes import Changes
from kvworker.lora.loader import AdapterLoader
from kvworker.meter import Meter
from kvworker.preparer import Preparer
from kvworker.reporter import Reporter
from kvworker.request_log import RequestLog
from kvworker.service import AdminService
from kvworker.state import WorkerState
from kvworker.tensor_parallel.plan_packing import PlanPacker
from kvworker.tensor_parallel.rank_link import RankLink
from kvworker.tiers.copies import Copies
from kvworker.tiers.start import start_tiers
from kvworker.tiers.store import TierStore
from kvworker.transfers import Transfers
from kvworker.weights.rank import RankWeights
from kvworker.weights.updater import Updater

log = logging.getLogger(__name__)

_DISK_RETRY_SECONDS = 60


def _proposer_for(drafter: Drafter | None) -> Proposer:
    if not drafter:
        return NgramProposer()
    return MtpProposer() if drafter.is_mtp_head else DraftModelProposer()


class Worker(stubs.WorkerServiceServicer):
    def __init__(
        self,
        engine: Engine,
        role: str,
        server: grpc.aio.Server,
        transport: Transport,
        tracing: Tracing,
        followers: Sequence[RankLink] = (),
    ) -> None:
        """`followers` lead to its other ranks, which have all greeted."""
        limits, self._runner, self._followers = engine.limits, engine.runner, followers
        self._drafter = drafter = engine.drafter
        self._packer = PlanPacker(limits.max_sequences * (2 if limits.window else 1))
        speculator = Speculator(_proposer_for(drafter), limits.max_step_tokens) if limits.speculates else None
        geometries = [cache.geometry for cache in engine.runner.caches]
        self.state = WorkerState(role, limits, geometries, engine.kv_id, speculator)
        self._launcher, times = ThreadPoolExecutor(1, "step"), self.state.scheduler.step_times
        lone_step_seconds = self._launcher.submit(calibrate, engine, self._launch, times).result()
        if speculator:
            speculator.start_from(times)
            if drafter:
                drafting, launch = (
                    replace(engine, limits=drafter.runner.limits),
                    partial(self._draft_alone, drafter),
                )
                self._launcher.submit(calibrate, drafting, launch, speculator.draft_times).result()
        self._store, tiers = TierStore(engine), self.state.tiers
        self._tiers_in_use = start_tiers(engine, self._store, tiers, followers)
        self.info = pb.WorkerInfo(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            pid=os.getpid(),
            device=str(engine.hardware.device.torch),
            protocol_version=PROTOCOL_VERSION,
            sampling_revision=pb.SAMPLING_REVISION_LOGPROBS_MODE,
            weights_id=engine.weights_id,
            kv_id=engine.kv_id,
            kv_traits=engine.kv_traits,
            first_checkpoint=engine.kv_traits["weights"],
            numerics_id=engine.numerics_id,
            tokenizer_id=engine.tokenizer_id,
            vocab_size=engine.vocab_size,
            max_sequence_tokens=engine.max_sequence_tokens,
            block_size=limits.block_size,
            kv_blocks_total=limits.num_blocks,
            bounded_blocks_total=limits.bounded_blocks,
            blocks_to_resume=limits.blocks_to_resume,
            max_sequences=limits.max_sequences,
            max_step_tokens=limits.max_step_tokens,
            lone_step_seconds=lone_step_seconds,
            shares_prefixes=True,
            host_blocks_total=tiers.pools(0)[HOST].total,
            disk_blocks_total=tiers.pools(0)[DISK].total,
            max_loras=limits.lora_slots,
            max_lora_rank=engine.runner.lora.limits.max_rank if engine.runner.lora else 0,
            rank_addresses=[link.greeting.result() for link in followers],
        )
        self._reporter = Reporter(self.state.reports, self._load)
        self._changes, self._transport = Changes(self._reporter.note_change), transport
        self._adapters = (
            AdapterLoader(engine, self.state, self._changes, followers) if limits.lora_slots else None
        )
        prepare = self._adapters.prepare if self._adapters else None
        self._transfers = Transfers(
            shards_of(engine), self._store, self.state, self._changes, transport, followers, prepare
        )
        self._copies = Copies(self._store, self.state, self._follow_up, followers)
        self._preparer = Preparer(engine.vocabulary, engine.vocab_size, self.state, self._changes)
        self._gossip, weights = Gossip(), RankWeights(engine, self._launcher)
        self._updater = Updater(
            engine, weights, followers, self.info, self.state, self._gossip, self._changes, self._forget_kv
        )
        token_bytes = [one.token_bytes * engine.rank.tp_size for one in geometries]
        self._meter = Meter(engine.step_weight_bytes, token_bytes, limits.window, time.monotonic())
        self._tracing, self._cores = tracing, engine.cores
        stubs.add_WorkerServiceServicer_to_server(self, server)
        stubs.add_AdminServiceServicer_to_server(
            AdminService(self.info, self._adapters, self._updater), server
        )

    def drain(self) -> None:
        self.state.drain()
        self._changes.announce()

    async def run(self, drain_seconds: float, on_progress: Callable[[], None]) -> None:
        """Returns once it has drained. `on_progress` is called each second, except while a step is stuck."""
        with self._tiers_in_use:
            await until_one_ends(
                self._run_steps(), self._updater.run(), self._tick(on_progress), self._drained(drain_seconds)
            )

    async def began_to_drain(self) -> None:
        while not self.state.draining:
            await self._changes.wait()

    async def _drained(self, seconds: float) -> None:
        await self.began_to_drain()
        log.info("%s is draining", self.info.id)
        try:
            async with asyncio.timeout(seconds):
                while not self.state.is_drained:
                    await self._changes.wait()
        except TimeoutError:
            log.warning("work is left after --drain-seconds; routers will continue any sequences elsewhere")

    async def _tick(self, on_progress: Callable[[], None]) -> None:
        on_progress()
        for second in itertools.count(1):
            await asyncio.sleep(1)
            if not second % _DISK_RETRY_SECONDS:
                self.state.tiers.retry_disk()
            if self._meter.tick(time.monotonic()):
                on_progress()
            self._changes.announce()

    def _launch(self, plan: Plan) -> Pending:
        if not (drafter := self._drafter):
            self._tell_followers("launch", plan)
            return self._runner.launch(plan)
        if drafter.is_mtp_head:  # They draft too.
            self._tell_followers("launch", plan)
        plan, drafting = drafter.fill(plan, self._runner)
        if not drafter.is_mtp_head:
            self._tell_followers("launch", plan)
        pending = self._runner.launch(plan)
        return lambda: replace(pending(), drafting=drafting())

    def _draft_alone(self, drafter: Drafter, plan: Plan) -> Pending:
        if drafter.is_mtp_head:
            self._tell_followers("launch_mtp_head", plan)
        return drafter.runner.launch(plan)

    def _tell_followers(self, call: str, plan: Plan) -> None:
        if self._followers:
            packed = self._packer.pack(plan)
            for link in self._followers:
                link.tell(call, packed)

    async def _run_steps(self) -> None:
        """If the runner overlaps, a step is launched before the last one's tokens are read."""
        runner = self._runner
        in_flight: deque[tuple[Plan, asyncio.Future[Sampled]]] = deque()
        launcher, reader = self._launcher, ThreadPoolExecutor(1, "tokens")

        def start(plan: Plan) -> Future[Sampled]:
            if not runner.overlaps:  # Waking a second thread would only take a core from the step.
                return launcher.submit(lambda: self._launch(plan)())
            launched = launcher.submit(self._launch, plan)
            return reader.submit(lambda: launched.result()())

        while True:
            self._copies.check()
            plan = self.state.plan_step()
            self._follow_up()
            if plan:
                self._meter.step_began(time.monotonic())
                in_flight.append((plan, asyncio.wrap_future(start(plan))))
            if not in_flight:
                await self._changes.wait()
            elif not (runner.overlaps and plan and len(in_flight) == 1):
                oldest, pending = in_flight.popleft()
                self.state.finish_step(sampled := await pending)
                seconds = self._meter.step_ended(oldest, time.monotonic())
                self.state.time_step(oldest, seconds, self._cores.boost, sampled.drafting)

    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Any) -> None:  # type: ignore[override]
        await self._updater.link(partial(self._converse, requests, context))

    async def _converse(self, requests: AsyncIterator[pb.AttachRequest], context: Any) -> None:
        router = RequestLog(self.info.id, self._tracing)
        self._reporter.attach(router, self.info, self._gossip.greeting())
        neighbour = Neighbour(lambda message: self.state.reports.outbox(router).gossip.append(message))
        try:
            await until_one_ends(self._obey(router, neighbour, requests), self._report(router, context))
        finally:
            self._gossip.leave(neighbour)
            self._updater.let_go_versions.pop(router, None)
            router.close()
            self.state.forget_router(router)
            self._reporter.detach(router)
            self._after_commands()

    async def _obey(
        self, router: RequestLog, neighbour: Neighbour, requests: AsyncIterator[pb.AttachRequest]
    ) -> None:
        async for request in requests:
            for message in request.gossip:
                self._updater.let_go_versions.setdefault(router, 0)
                self._gossip.hear(neighbour, message)
            if request.let_go_version:
                self._updater.let_go_versions[router] = request.let_go_version
            if request.HasField("pace"):
                self.state.reports.set_pace(router, request.pace)
            for command in request.commands:
                router.on_command(command)
                if pull := self.state.handle(router, command):
                    self._transfers.start(pull)
                elif command.HasField("reset_prefix_cache"):
                    self._erase_disk()
            self._after_commands()

    def _forget_kv(self, kv_id: str) -> None:
        self.state.forget_kv(kv_id)
        self._erase_disk()

    def _erase_disk(self) -> None:
        self._copies.start_new()  # Or they would be written after it.
        self._store.erase_disk(self.state.kv_id)
        for link in self._followers:
            link.tell("erase_disk", self.state.kv_id)

    def _after_commands(self) -> None:
        self._preparer.catch_up()
        self._follow_up()

    def _follow_up(self) -> None:
        """Stops and starts the copies and transfers that the last decisions call for."""
        self._transfers.cancel_released()
        self._copies.start_new()
        if self._adapters:
            self._adapters.start_new()
        for pull in self.state.take_pulls():
            self._transfers.start(pull)
        self._changes.announce()

    def _load(self) -> pb.WorkerLoad:
        load = self.state.load()
        load.kv_transport, load.kv_transport_fallbacks = self._transport.in_use, self._transport.fallbacks
        load.fault = self._updater.fault
        self._meter.report(load)
        return load

    async def _report(self, router: RequestLog, context: Any) -> None:
        async for report in self._reporter.reports_for(router, lambda: self.state.is_drained):
            router.on_events(report.events)
            await context.write(report)
