"""Chooses workers for a job, as late as possible, so that it goes to whichever frees up first."""

from collections.abc import Collection, Iterable
from functools import partial

from kvrelay.settings import Placement
from router.dispatch.adaptive import choose_adaptively
from router.dispatch.jobs import TRANSFERS_TO_TRY, Assignment, Job
from router.dispatch.reuse import reuse_on
from router.dispatch.workers import Route, WorkerView

_STEPS_PER_SEQUENCE = 4  # By about so many, each other sequence delays a reply.


def able_workers(job: Job, workers: Iterable[WorkerView]) -> list[WorkerView]:
    """If any would give the same bits as its tokens so far, only those. Then likewise for its own pool."""
    able = [worker for worker in workers if job.can_run_on(worker)]
    if origin := job.origin:
        able = [worker for worker in able if worker.info.numerics_id == origin.numerics_id] or able
    is_batch = job.is_batch
    return [worker for worker in able if worker.is_for_batch == is_batch] or able


def choose_route(placement: Placement, job: Job, able: Collection[WorkerView]) -> Route | None:
    """None means that the job should wait in the router."""
    busyness = partial(_busyness, job.adapter)
    if job.is_suspect:
        free = [w for w in able if not w.is_reserved and w.load.waiting < w.info.max_sequences]
        return Route(min(free, key=busyness), job.demand()._replace(isolated=True)) if free else None
    if placement == "adaptive" and not job.is_batch:
        return choose_adaptively(job, able)
    prefill_pool = [worker for worker in able if worker.role == "prefill"] if placement == "strict" else []
    reuses = reuse_on(job, able, may_fetch=placement != "colocated")
    hungry = [
        w
        for w in prefill_pool or able
        if not w.is_full and w.wants(job.length - reuses[w].cached, batch=job.is_batch)
    ]
    decoders = (
        [peer for peer in able if peer.role == "decode"] if prefill_pool and job.may_disaggregate else []
    )
    decode, length = job.demand(prompt=False), job.length
    roomy = [peer for peer in decoders if peer.has_room(decode)] if hungry else []
    # A prefix matters only if it is most of the prompt, or one system prompt would draw all requests.
    for worker in sorted(hungry, key=lambda w: (2 * reuses[w].own <= length, busyness(w))):
        reuse = reuses[worker]
        if not any(peer.kv_id == worker.kv_id for peer in decoders):
            if worker.has_room(both := reuse.demand(job)):
                return Route(worker, both, None, reuse.peer)
        elif (peers := [peer for peer in roomy if peer.kv_id == worker.kv_id]) and worker.has_room(
            prefill := reuse.demand(job, reply=False)
        ):
            return Route(worker, prefill, (min(peers, key=busyness), decode), reuse.peer)
    return None


def destinations_for(owner: Assignment, able: Iterable[WorkerView]) -> list[WorkerView]:
    """Those that could take over a running job with its KV."""
    demand = owner.job.demand(prompt=False)
    return [
        peer
        for peer in able
        if peer is not owner.worker
        and peer.kv_id == owner.worker.kv_id
        and owner.failed_destinations.count(peer.info.id) < TRANSFERS_TO_TRY
        and peer not in owner.job.lacking_adapter
        and peer.has_room(demand)
    ]


def choose_destination(placement: Placement, job: Job, peers: Iterable[WorkerView]) -> WorkerView | None:
    """For a draining worker's job. None means that it should stay where it is."""
    has_pools = placement != "colocated"
    return min(
        peers,
        key=lambda peer: (has_pools and peer.role != "decode", _busyness(job.adapter, peer)),
        default=None,
    )


def _busyness(adapter: str, worker: WorkerView) -> tuple[int, int]:
    return worker.sequences + worker.steps_to_get(adapter) // _STEPS_PER_SEQUENCE, worker.prompt_tokens
