"""The real `WorkerState` and `Transfers`, driven as `kvworker.worker` drives them."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from kvengine.cache.limits import Limits
from kvengine.distributed.ranks import SOLE
from kvengine.plan import Plan
from kvengine.speculative.proposers import NgramProposer
from kvengine.speculative.speculator import Speculator
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.clock import Action
from kvsim.cluster.fake_device import VOCABULARY, FakeDevice, HollowDevice
from kvsim.cluster.loop import VirtualLoop
from kvsim.cluster.network import End, Network, Node
from kvsim.cluster.tiers import FakeDisk, FakeTiers
from kvsim.cluster.transport import GEOMETRY, PULL, FakeStore, FakeTransport
from kvtransfer.shard import KvShard
from kvworker.changes import Changes
from kvworker.state import WorkerState
from kvworker.tiers.copies import Copies
from kvworker.transfers import Transfers


@dataclass(frozen=True)
class WorkerSpec:
    address: str
    role: str
    limits: Limits
    overlaps: bool
    piece_tokens: int
    numerics_id: str = "plain"
    checks_kv: bool = True
    disk: FakeDisk = field(default_factory=dict, compare=False)

    def info(self) -> pb.WorkerInfo:
        limits = self.limits
        (host, disk), *_ = limits.tier_blocks or [(0, 0)]
        return pb.WorkerInfo(
            id=self.address,
            role=self.role,
            weights_id="weights",
            kv_id=f"blocks of {limits.block_size}",
            numerics_id=self.numerics_id,
            vocab_size=VOCABULARY,
            max_sequence_tokens=limits.num_blocks * limits.block_size,
            block_size=limits.block_size,
            kv_blocks_total=limits.num_blocks,
            bounded_blocks_total=limits.bounded_blocks,
            blocks_to_resume=limits.blocks_to_resume,
            max_sequences=limits.max_sequences,
            max_step_tokens=limits.max_step_tokens,
            shares_prefixes=True,
            host_blocks_total=host,
            disk_blocks_total=disk,
        )


class Worker(Node, Changes):
    state_kind: type[WorkerState] = WorkerState

    def __init__(self, network: Network, spec: WorkerSpec) -> None:
        Node.__init__(self, network, spec.address)
        Changes.__init__(self, self._report_soon)
        self.spec, self._info = spec, spec.info()
        speculator = Speculator(NgramProposer()) if spec.limits.speculates else None
        self.device = (FakeDevice if spec.checks_kv else HollowDevice)(spec.limits)
        shards = [KvShard(cast(Any, FakeStore(pool)), SOLE, 1) for pool in self.device.pools]
        self.state = self.state_kind(
            spec.role, spec.limits, [GEOMETRY] * len(shards), self._info.kv_id, speculator
        )
        self.tiers = FakeTiers(self, self.device, spec.limits, spec.disk)
        for group in range(len(spec.limits.tier_blocks)):
            on_disk = [(slot, hashed) for (own, slot), (hashed, _) in spec.disk.items() if own == group]
            self.state.tiers.restore_disk(group, on_disk)
        self.loop, self.transport = (
            VirtualLoop(lambda: self.clock.now, self.after),
            FakeTransport(self, spec.piece_tokens),
        )
        self.transfers = Transfers(shards, self.tiers, self.state, self, self.transport, ())
        self._copies = Copies(self.tiers, self.state, self.announce, ())
        self.in_flight: deque[tuple[Plan, float, float]] = deque()  # With its end and its length.
        self._is_report_due, self._turn_at = False, math.inf

    def do(self, action: Action, *args: Any) -> None:
        super().do(self.loop.run, action, *args)

    def exit(self) -> None:
        super().exit()
        self.loop.cancel_all()

    def drain(self) -> None:
        self.state.drain()
        self.announce()

    def accept(self, end: End) -> None:
        if end.service == PULL:
            end.on_message = partial(self.transport.serve, end)
            return
        end.on_message, end.on_lost = partial(self._obey, end), partial(self._detach, end)
        self.state.reports.attach(end, load := self.state.load(), self.clock.now)
        self._write(end, pb.AttachResponse(info=self._info, load=load))
        self._report_soon()

    def _obey(self, router: End, request: pb.AttachRequest) -> None:
        if request.HasField("pace"):
            self.state.reports.set_pace(router, request.pace)
        for command in request.commands:
            if pull := self.state.handle(router, command):
                self.transfers.start(pull)
        self.announce()

    def _detach(self, router: End) -> None:
        self.state.forget_router(router)
        self.state.reports.detach(router)
        self.announce()

    def announce(self) -> None:
        if not self.in_flight:  # Otherwise the step loop is waiting for tokens.
            self._launch_steps()
        self.transfers.cancel_released()
        self._start_copies()
        super().announce()

    def _report_soon(self) -> None:
        self.state.reports.note_change()
        if not self._is_report_due:
            self._is_report_due = True
            self.after(self.timing.report(), self._report)

    def _launch_steps(self) -> None:
        in_flight = self.in_flight
        while len(in_flight) < 1 + self.spec.overlaps:
            plan = self.state.plan_step()
            self._start_copies()
            if not plan:
                break
            start = max(self.clock.now, in_flight[-1][1]) if in_flight else self.clock.now
            seconds = self.timing.step(self.address, plan)
            in_flight.append((plan, start + seconds, seconds))
            self.hooks.step_began.fire(self, plan)
        if in_flight:
            self.after(max(0, in_flight[0][1] - self.clock.now), self._finish_step)

    def _start_copies(self) -> None:
        self._copies.check()
        self._copies.start_new()
        for pull in self.state.take_pulls():
            self.transfers.start(pull)

    def _finish_step(self) -> None:
        # A step touches its blocks at the last moment, when an early release would do most harm.
        plan, _, seconds = self.in_flight.popleft()
        self.hooks.step_ran.fire(self, plan)
        if not self.is_alive:
            return
        self.state.finish_step(self.device.run(plan))
        self.state.time_step(plan, seconds)
        if self.in_flight:
            self._launch_steps()
        self.announce()

    def _report(self, is_turn: bool = False) -> None:
        if not is_turn:
            self._is_report_due = False
        reports, now = self.state.reports, self.clock.now
        while taken := reports.take(now, self.state.load):
            for router, report in taken:
                self._write(cast(End, router), report)
        if self.state.is_drained:
            self.exit()
        elif reports.next_turn_at < self._turn_at or self._turn_at <= now:
            self._turn_at = reports.next_turn_at
            if self._turn_at < math.inf:
                self.clock.at(self._turn_at, self.do, self._report, True)

    def _write(self, router: End, report: pb.AttachResponse) -> None:
        router.send(report)
        self.state.reports.note_written(router)
