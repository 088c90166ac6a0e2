"""Adaptive placement: any worker may take either phase, and the one that would be done soonest does.

All times are predictions, from each worker's own model of its steps. No I/O.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from router.dispatch.jobs import Job
from router.dispatch.workers import Demand, Route, WorkerView

# Work outside a worker's role counts this much more, so the phases stay apart while that costs little.
_OUT_OF_ROLE = 1.5
# Computing a prompt delays others too, so a cache hit is worth several times the time that it saves.
_WORK_WEIGHT = 6
# Most replies end long before `max_tokens`.
_LIKELY_TOKENS = 128
# Prompts in a worker's steps can lengthen its gaps by up to this factor, or to the target.
_MOST_STRETCH = 5
# Time beyond half the per-token target counts this much more, so that under load roles yield to balance.
_CROWDED = 4
# A running stream migrates only if staying would take this much longer.
_CLEAR_GAIN = 1.5
_NEARLY_FULL = 0.9


class _Option(NamedTuple):
    cost: float
    route: Route


def choose_adaptively(job: Job, able: Collection[WorkerView]) -> Route | None:
    """None means that the job should wait in the router."""
    gaps = {worker: gap_with(job, worker) for worker in able}
    decode, destinations = job.demand(prompt=False), dict[str, list[WorkerView]]()
    if job.may_disaggregate:
        for worker in sorted(able, key=gaps.__getitem__):
            if len(best := destinations.setdefault(worker.info.kv_id, [])) < 2 and worker.has_room(decode):
                best.append(worker)
    options = (option for worker in able for option in _options(job, worker, gaps, destinations, decode))
    chosen = min(options, key=lambda option: (option.cost, option.route.worker.sequences), default=None)
    return chosen.route if chosen else None


def gap_with(job: Job, worker: WorkerView, *, is_there: bool = False) -> float:
    """The time between the job's tokens if it decoded there, weighted by how welcome it is."""
    step = worker.decode_seconds() if is_there else worker.decode_seconds(1, job.length)
    targets = job.sequence.targets
    pressure = max(worker.prompt_share, min(1, worker.prompt_seconds / targets.first_token_seconds))
    gap = step / (1 - pressure * (1 - 1 / _MOST_STRETCH))
    crowding = _CROWDED * max(0, step - targets.per_token_seconds / 2)
    return gap * (_OUT_OF_ROLE if worker.role == "prefill" else 1) + crowding


def better_home(job: Job, owner: WorkerView, others: Iterable[WorkerView]) -> WorkerView | None:
    """For a running job. The gain must be clear, since every prediction is rough."""
    tokens = min(job.max_length - job.length, _LIKELY_TOKENS)
    costs = {other: tokens * gap_with(job, other) + _transfer_seconds(job, owner, other) for other in others}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best and costs[best] * _CLEAR_GAIN < tokens * gap_with(job, owner, is_there=True) else None


def _options(
    job: Job,
    worker: WorkerView,
    gaps: dict[WorkerView, float],
    destinations: dict[str, list[WorkerView]],
    decode: Demand,
) -> Iterable[_Option]:
    cost, targets, cached = worker.cost, job.sequence.targets, job.cached_on(worker)
    new = job.length - cached
    work, step = cost.chunk(cached, new), worker.decode_seconds()
    # Beside streams, prompts get only part of each step.
    stretch = 1 + step / cost.slack(step, targets.per_token_seconds) if worker.streams else 1
    wait = worker.tokens_ahead_of(new) * cost.token * stretch
    # A worker holds no more than it can start in good time, so that the router's queue decides the rest.
    saved = cost.chunk(0, cached) if cached else 0
    if wait > targets.first_token_seconds / 2 + _WORK_WEIGHT * saved or (
        not cost.token and not worker.wants(new)
    ):
        return
    first = (wait + step + work * stretch) * (_OUT_OF_ROLE if worker.role == "decode" else 1)
    first += (_WORK_WEIGHT - 1) * work
    tokens = min(job.max_length - job.length - 1, _LIKELY_TOKENS)
    if fits_both := worker.has_room(both := job.demand(cached=cached)):
        yield _Option(first + tokens * gaps[worker], Route(worker, both))
    # A prompt that fits in one step has nothing to gain from a transfer.
    if fits_both and work <= targets.per_token_seconds:
        return
    destination = next((one for one in destinations.get(worker.info.kv_id, ()) if one is not worker), None)
    if destination and worker.has_room(prefill := job.demand(reply=False, cached=cached)):
        later = _transfer_seconds(job, worker, destination) + tokens * gaps[destination]
        yield _Option(first + later, Route(worker, prefill, (destination, decode)))


def _transfer_seconds(job: Job, source: WorkerView, target: WorkerView) -> float:
    pause = job.length * target.link_lag.get(source.info.id, 0) + target.decode_seconds()
    # In a full cache, the copy pushes out blocks that a later prompt might have used.
    blocks = target.info.kv_blocks_total + target.info.bounded_blocks_total
    if len(target.cached) + target.load.kv_blocks_used < blocks * _NEARLY_FULL:
        return pause
    copied = job.length - job.kv_on(target)
    return pause + _WORK_WEIGHT * source.hit_rate * copied * source.cost.token
