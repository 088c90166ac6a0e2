"""A simulated worker that takes uneventful steps together. Each still ends when it would have."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from kvengine.sequence import KEPT, Sequence
from kvrelay.step_time import Work
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.clock import Action
from kvsim.cluster.network import Network
from kvsim.cluster.worker import Worker, WorkerSpec
from kvsim.performance.fast_forward import fast_forward, uneventful_steps
from kvworker.state import WorkerState

# Routers judge a worker's load by the last few seconds, so they must hear this often that it is busy.
_PULSE_SECONDS = 0.5
# At a stride of 1. Routers hear of no sequence's growth during a run, or between its reports.
_LONGEST_RUN_SECONDS, _TOKENS_PER_REPORT = _PULSE_SECONDS, 32
_ONE_ZERO = pb.Event.Tokens(token_ids=[0]).SerializeToString()


class _SparingState(WorkerState):
    """It reports a steady stream's tokens several at a time, since only its first and last are timed."""

    tokens_per_report = _TOKENS_PER_REPORT

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unreported: dict[str, int] = {}
        self._sequences: dict[str, Sequence] = {}

    def count_decoding(self, seconds: float) -> None:
        self._decode_seconds += seconds
        self.scheduler.clock += seconds

    def skip_steps(self, steps: int) -> None:
        fast_forward(self.scheduler, steps, dict.fromkeys(self.scheduler.running, [0] * steps))
        for sequence in self.scheduler.running.values():
            self._report_tokens(sequence, sequence.token_ids[-steps:])

    def _report_tokens(self, sequence: Sequence, token_ids: list[int]) -> None:
        key, unreported = sequence.key, self._unreported
        is_steady = key in unreported and sequence.blocks and sequence.outgoing is KEPT
        count = len(token_ids) + unreported.pop(key, 0)
        if is_steady and count < self.tokens_per_report:
            unreported[key] = count
            return
        self._report_bunch(sequence, count)
        if sequence.blocks:
            unreported[key], self._sequences[key] = 0, sequence
        else:
            self._sequences.pop(key, None)

    def _report_bunch(self, sequence: Sequence, count: int) -> None:
        """Its last tokens, which are all zero. Adding each in Python would be half of a long trial's time."""
        events = self.reports.outbox(self._router_of[sequence.key]).events
        super()._report_tokens(sequence, [0])
        tokens = events[-1].tokens
        tokens.position -= count - 1
        tokens.MergeFromString(_ONE_ZERO * (count - 1))  # Messages that are joined read as one.

    def _report(self, event: pb.Event) -> None:
        if count := self._unreported.pop(event.key, 0):
            self._report_bunch(self._sequences[event.key], count)
        super()._report(event)

    def _forget(self, key: str) -> None:
        self._unreported.pop(key, None)
        self._sequences.pop(key, None)
        super()._forget(key)


class FastForwardWorker(Worker):
    state_kind = _SparingState
    state: _SparingState

    def __init__(
        self, network: Network, spec: WorkerSpec, step_seconds: Callable[[Work], float], stride: int = 1
    ) -> None:
        """A greater `stride` takes longer runs and reports tokens in larger bunches, for long replies."""
        super().__init__(network, spec)
        self._step_seconds, self._stride = step_seconds, stride
        self.state.tokens_per_report *= stride
        self._edges: list[float] = []  # When the run began, and when each of its steps ends.
        self._counted_until = 0.0  # The load has the run's time up to this.

    def do(self, action: Action, *args: Any) -> None:
        if self._edges and action != self._report:
            self._catch_up()
        super().do(action, *args)

    def _launch_steps(self) -> None:
        if (steps := uneventful_steps(self.state.scheduler)) < 2:
            super()._launch_steps()
            return
        if self.state.tiers.is_on:
            self.state.tiers.save_ahead()
        self._start_copies()
        # Only the context changes, so each step is longer than the last by the same time.
        seconds = self._step_seconds(self._work())
        growth = self._step_seconds(self._work(ahead=1)) - seconds
        count = min(steps, self._stride * math.ceil(_LONGEST_RUN_SECONDS / seconds))
        edges = self._edges = [
            *accumulate((seconds + i * growth for i in range(count)), initial=self.clock.now)
        ]
        self._counted_until = edges[0]
        self.clock.at(edges[-1], self._end_run, edges)
        if self._stride > 1:
            self.clock.after(_PULSE_SECONDS, self._pulse, edges)

    def _pulse(self, edges: list[float]) -> None:
        """Counts the time that it has decoded, and touches no sequence."""
        if edges is self._edges:
            self._count_until(edges[bisect_right(edges, self.clock.now) - 1])
            self._report_soon()
            self.clock.after(_PULSE_SECONDS, self._pulse, edges)

    def _count_until(self, time: float) -> None:
        self.state.count_decoding(time - self._counted_until)
        self._counted_until = time

    def _end_run(self, edges: list[float]) -> None:
        if edges is self._edges:
            self.do(self.announce)

    def _catch_up(self) -> None:
        """Skips the steps that have ended, and makes an ordinary one of the step under way."""
        edges, self._edges, state = self._edges, [], self.state
        if ended := bisect_right(edges, self.clock.now) - 1:
            state.scheduler.step_times.observe(self._work(), edges[1] - edges[0])
            state.skip_steps(ended)
            self._count_until(edges[ended])
        if ended + 1 < len(edges):
            self.in_flight.append((state.plan_step(), edges[ended + 1], edges[ended + 1] - edges[ended]))
            self.clock.at(edges[ended + 1], self.do, self._finish_step)

    def _work(self, ahead: int = 0) -> Work:
        return Work.of((one.computed + ahead, 1) for one in self.state.scheduler.running.values())
