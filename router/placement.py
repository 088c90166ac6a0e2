"""Chooses workers for a sequence, as late as possible, so that it goes to whichever frees up first."""

from collections.abc import Collection
from typing import NamedTuple

from kvrelay.settings import Placement
from router.workers import Demand, WorkerView


class Route(NamedTuple):
    worker: WorkerView
    demand: Demand
    # Who takes over after the first token, if anyone.
    receiver: tuple[WorkerView, Demand] | None = None


def choose_route(
    placement: Placement, workers: Collection[WorkerView], length: int, max_length: int
) -> Route | None:
    """None means that the sequence should wait in the router."""
    prefill_pool = (
        [worker for worker in workers if worker.info.role == "prefill"] if placement == "strict" else []
    )
    splits = bool(prefill_pool) and max_length - length > 1
    # A worker with a step's worth of prompts queued cannot go idle, and needs no more yet.
    hungry = [
        worker for worker in prefill_pool or workers if worker.backlog_tokens < worker.info.max_step_tokens
    ]
    both_phases, prefill, decode = (
        Demand(length, max_length, length),
        Demand(length, length, length),
        Demand(length, max_length, 0),
    )
    for worker in sorted(hungry, key=_busyness):
        peers = [
            peer for peer in workers if peer.info.role == "decode" and peer.info.kv_id == worker.info.kv_id
        ]
        if not (splits and peers):
            if worker.has_room(both_phases):
                return Route(worker, both_phases)
        elif worker.has_room(prefill) and (roomy := [peer for peer in peers if peer.has_room(decode)]):
            return Route(worker, prefill, (min(roomy, key=_busyness), decode))
    return None


def _busyness(worker: WorkerView) -> tuple[int, int]:
    return worker.sequences, worker.backlog_tokens
