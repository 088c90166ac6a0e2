"""How much of a prompt each worker need not compute, and what getting that to its device would cost."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from kvrelay.blocks import DEVICE, DISK, HOST
from router.dispatch.jobs import Job
from router.dispatch.workers import Demand, WorkerView

# A fetch costs its messages, and the step that the prompt misses meanwhile.
_FETCH_SECONDS = 0.002


class Reuse(NamedTuple):
    """In tokens."""

    cached: int = 0
    on_device: int = 0
    own: int = 0  # The rest is the peer's.
    seconds: float = 0
    peer: WorkerView | None = None

    def demand(self, job: Job, *, reply: bool = True) -> Demand:
        return job.demand(reply=reply, cached=self.cached, loaded=self.cached - self.on_device)


def reuse_on(job: Job, workers: Iterable[WorkerView], *, may_fetch: bool) -> dict[WorkerView, Reuse]:
    """Each may fetch from the one among them that has the most, if that is faster than computing."""
    reuses = {worker: _own(job, worker, cached) for worker, cached in job.cached_on(workers).items()}
    best: dict[str, tuple[WorkerView, Reuse]] = {}
    for worker, reuse in reuses.items() if may_fetch else ():
        if reuse.cached and ((known := best.get(worker.cache_id)) is None or reuse[:2] > known[1][:2]):
            best[worker.cache_id] = worker, reuse
    for worker, own in reuses.items() if best else ():
        peer, its = best.get(worker.cache_id, (worker, own))
        if (gain := its.cached - own.cached) > 0:
            seconds = _FETCH_SECONDS + gain * (worker.fetch_seconds + its.seconds / its.cached)
            if seconds + worker.cost.step < worker.cost.chunk(own.cached, gain):
                reuses[worker] = Reuse(its.cached, own.on_device, own.cached, own.seconds + seconds, peer)
    return reuses


def _own(job: Job, worker: WorkerView, cached: int) -> Reuse:
    size, tiers = worker.block_size, worker.cached
    if not cached or not tiers.get((hashes := job.prefix.hashes(size))[(blocks := cached // size) - 1]):
        return Reuse(cached, cached, cached)
    # A prefix's later blocks move down first.
    on_device, above_disk = (
        bisect_left(hashes, tier, hi=blocks, key=lambda one: tiers.get(one, DEVICE)) for tier in (HOST, DISK)
    )
    load = worker.load
    seconds = (above_disk - on_device) * load.host_block_seconds + (
        blocks - above_disk
    ) * load.disk_block_seconds
    computing = worker.cost.chunk(on_device * size, cached - on_device * size)
    return Reuse(cached, on_device * size, cached, min(seconds, computing))
