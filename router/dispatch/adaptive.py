"""Adaptive placement: any worker may take either phase, and the one that would be done soonest does.

All times are predictions, from each worker's own model of its steps. No I/O.
"""

import math
from collections.abc import Collection, Iterable

from router.dispatch.jobs import Job
from router.dispatch.reuse import Reuse, reuse_on
from router.dispatch.workers import Route, WorkerView

# Work outside a worker's role counts this much more, so the phases stay apart while that costs little.
_OUT_OF_ROLE = 1.1
# Steps that mix the phases hide the reading of KV behind arithmetic, so a hand-off must gain this much.
_HAND_OFF_GAIN = 1.3
# Computing a prompt delays others too, so a cache hit is worth several times the time that it saves.
_WORK_WEIGHT = 6
# Loading a prefix delays nobody else, so it counts for this much less.
_LOAD_DISCOUNT = 2
# Most replies end long before `max_tokens`.
_LIKELY_TOKENS = 128
# Prompts in a worker's steps can lengthen its gaps by up to this factor, or to the target.
_MOST_STRETCH = 5
# Time beyond half the per-token target counts this much more, so that under load roles yield to balance.
_CROWDED = 4
# A running stream migrates only if staying would take this much longer.
_CLEAR_GAIN = 1.5
_ROUNDING = 1 + 1e-9


def choose_adaptively(job: Job, able: Collection[WorkerView]) -> Route | None:
    """None means that the job should wait in the router."""
    if not (open_workers := [worker for worker in able if not worker.is_full]):
        return None
    reuses, able = reuse_on(job, able, may_fetch=True), open_workers
    forecast = _Forecast(job)
    gaps = {worker: forecast.gap_on(worker) for worker in able}
    decode, destinations = job.demand(prompt=False), dict[str, list[WorkerView]]()
    if job.may_disaggregate:
        for worker in sorted(able, key=gaps.__getitem__):
            if len(few := destinations.setdefault(worker.kv_id, [])) < 2 and worker.has_room(decode):
                few.append(worker)
    tokens = min(job.max_length - job.length - 1, _LIKELY_TOKENS)
    least_reply = tokens * min(gaps.values())
    best, route = (math.inf, 0), None
    works = {worker: forecast.work_on(worker, reuses[worker]) for worker in able}
    # The likeliest first, so that most can be ruled out by a bound.
    for worker in sorted(able, key=lambda worker: _WORK_WEIGHT * works[worker] + worker.decode_seconds):
        work, reuse = works[worker], reuses[worker]
        if _WORK_WEIGHT * work + worker.decode_seconds + least_reply > best[0] * _ROUNDING:
            break
        first = forecast.first_token_on(worker, reuse, work)
        if first == math.inf or first + least_reply > best[0]:
            continue
        fits_both = worker.has_room(both := reuse.demand(job))
        if fits_both and (rank := (first + tokens * gaps[worker], worker.sequences)) < best:
            best, route = rank, Route(worker, both, None, reuse.peer)
        # A prompt that fits in one step has nothing to gain from a transfer.
        if fits_both and work <= forecast.per_token_seconds:
            continue
        if target := next((one for one in destinations.get(worker.kv_id, ()) if one is not worker), None):
            later = forecast.transfer_seconds(worker, target) + tokens * gaps[target] * _HAND_OFF_GAIN
            if (rank := (first + later, worker.sequences)) < best and worker.has_room(
                prefill := reuse.demand(job, reply=False)
            ):
                best, route = rank, Route(worker, prefill, (target, decode), reuse.peer)
    return route


def better_home(job: Job, owner: WorkerView, others: Iterable[WorkerView]) -> WorkerView | None:
    """For a running job. The gain must be clear, since every prediction is rough."""
    forecast, tokens = _Forecast(job), min(job.max_length - job.length, _LIKELY_TOKENS)
    costs = {one: tokens * forecast.gap_on(one) + forecast.transfer_seconds(owner, one) for one in others}
    best = min(costs, key=costs.__getitem__, default=None)
    staying = tokens * forecast.gap_on(owner, is_there=True)
    return best if best and costs[best] * _CLEAR_GAIN < staying else None


class _Forecast:
    """Of one job. It reads the job once, since a placement asks about dozens of workers."""

    def __init__(self, job: Job) -> None:
        self._job, self._length, targets = job, job.length, job.sequence.targets
        self._first_token_seconds = targets.first_token_seconds
        self._adapter = job.adapter
        self.per_token_seconds, self._has_defaults = targets.per_token_seconds, targets.are_defaults

    def gap_on(self, worker: WorkerView, *, is_there: bool = False) -> float:
        """The time between the job's tokens if it decoded there, weighted by how welcome it is."""
        cost, step = worker.cost, worker.decode_seconds
        if not is_there:
            step += cost.decode_step(1, self._length) - cost.step
        pressure = worker.prompt_share
        if worker.prompt_tokens:
            pressure = max(pressure, min(1, worker.prompt_tokens * cost.token / self._first_token_seconds))
        gap = step / (1 - pressure * (1 - 1 / _MOST_STRETCH))
        if self._adapter and not is_there:
            gap *= 1 + worker.steps_to_get(self._adapter) / _LIKELY_TOKENS
        if worker.role == "prefill":
            gap *= _OUT_OF_ROLE
        crowding = step - self.per_token_seconds / 2
        return gap + _CROWDED * crowding if crowding > 0 else gap

    def work_on(self, worker: WorkerView, reuse: Reuse) -> float:
        return worker.cost.chunk(reuse.cached, self._length - reuse.cached) + reuse.seconds / _LOAD_DISCOUNT

    def first_token_on(self, worker: WorkerView, reuse: Reuse, work: float) -> float:
        """The weighted time to it. Infinite if the worker should not have the prompt yet."""
        cost, new, step = worker.cost, self._length - reuse.cached, worker.decode_seconds
        # Beside streams, prompts get only part of each step.
        stretch = 1 + step / self._slack_on(worker) if worker.streams else 1
        wait = worker.tokens_ahead_of(new) * cost.token * stretch if worker.prompt_tokens else 0
        # A worker holds no more than it can start in good time, so that the router's queue decides the rest.
        excess = wait - self._first_token_seconds / 2
        if excess > 0 and excess > (_WORK_WEIGHT * cost.chunk(0, reuse.own) if reuse.own else 0):
            return math.inf
        if not cost.token and not worker.wants(new):
            return math.inf
        if self._adapter:
            wait += worker.steps_to_get(self._adapter) * (step or cost.step)
        first = (wait + step + work * stretch) * (_OUT_OF_ROLE if worker.role == "decode" else 1)
        return first + (_WORK_WEIGHT - 1) * work

    def _slack_on(self, worker: WorkerView) -> float:
        if self._has_defaults:
            return worker.cost.efficient_slack(worker.decode_seconds, worker.info.max_step_tokens)
        return worker.cost.slack(worker.decode_seconds, self.per_token_seconds)

    def transfer_seconds(self, source: WorkerView, target: WorkerView) -> float:
        pause = self._length * target.link_lag.get(source.id, 0) + target.decode_seconds
        # In a full cache, the copy pushes out blocks that a later prompt might have used.
        if not target.is_cache_full:
            return pause
        copied = self._length - self._job.kv_on(target)
        return pause + _WORK_WEIGHT * source.hit_rate * copied * source.cost.token
