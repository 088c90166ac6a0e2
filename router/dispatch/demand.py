"""How many workers each pool could use. Ray's autoscaler and KEDA both go by this. No I/O."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvrelay.settings import Placement
from kvrelay.v1.worker_pb2 import Targets
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView

_FULL = 0.8  # The rest is for bursts, and for the time that a new worker takes to load.


class PoolDemand(NamedTuple):
    """In workers. Over several routers, take the largest `running` and add all `queued`."""

    running: float
    queued: float


def pool_demands(
    placement: Placement,
    workers: Iterable[WorkerView],
    waiting: Sequence[Job],
    targets: Targets,
    others: Mapping[str, int] | None = None,
) -> dict[str, PoolDemand]:
    """`others` counts by role the workers outside the router's share, which is taken for a sample of them."""
    ready = _weighted([worker for worker in workers if worker.is_open], others or {})
    for_batch = [worker for worker in ready if worker.is_for_batch]
    latency = {worker: weight for worker, weight in ready.items() if not worker.is_for_batch}
    interactive = [job for job in waiting if not (for_batch and job.sequence.batch)]
    places = max((worker.info.max_sequences for worker in for_batch), default=1)
    running = sum(ready[worker] * _fullness(worker) for worker in for_batch)
    throughput = PoolDemand(running, (len(waiting) - len(interactive)) / places)
    return _latency_demands(placement, latency, interactive, targets) | {"throughput": throughput}


def _weighted(ready: list[WorkerView], others: Mapping[str, int]) -> dict[WorkerView, float]:
    """How many workers each stands for. Those of the role "" did not say theirs."""
    own = Counter(worker.info.role for worker in ready)
    weights = {role: 1 + others.get(role, 0) / own[role] + others.get("", 0) / len(ready) for role in own}
    return {worker: weights[worker.info.role] for worker in ready}


def _latency_demands(
    placement: Placement, weights: dict[WorkerView, float], waiting: Sequence[Job], targets: Targets
) -> dict[str, PoolDemand]:
    """Each phase's work counts for its own pool, whichever worker does it."""
    ready = list(weights)
    pools = {role: [worker for worker in ready if worker.info.role == role] for role in ("prefill", "decode")}
    decoders = (pools["decode"] if placement == "strict" else []) or ready
    to_prefill = to_decode = 0.0
    # Queued prompts are the decode pool's fault if they wait for its room.
    if waiting and not any(one.has_room(waiting[0].demand(prompt=False)) for one in decoders):
        to_decode = (
            len(waiting) * len(decoders) / max(len(decoders), sum(one.sequences for one in decoders), 1)
        )
    elif waiting:
        prefillers = pools["prefill"] or ready
        seconds = sum(job.length for job in waiting) * statistics.fmean(one.cost.token for one in prefillers)
        to_prefill = min(len(waiting), seconds / targets.first_token_seconds)
    prefill = PoolDemand(sum(weights[one] * _for_prompts(one, targets) for one in ready), to_prefill)
    decode = PoolDemand(sum(weights[one] * _for_streams(one, targets) for one in ready), to_decode)
    if placement != "colocated" and all(pools.values()):
        return {"prefill": prefill, "decode": decode}
    running, queued = max(prefill.running, decode.running), to_prefill + to_decode
    shares = {
        role: sum(weights[one] for one in pool) / max(1, sum(weights.values()))
        for role, pool in pools.items()
    }
    return {role: PoolDemand(running * share, queued * share) for role, share in shares.items()}


def _for_prompts(worker: WorkerView, targets: Targets) -> float:
    """One sequence cannot be shared among workers."""
    backlog = min(
        worker.sequences, worker.load.backlog_tokens * worker.cost.token / targets.first_token_seconds
    )
    return max(min(worker.prompt_share / _FULL, max(1, worker.sequences)), backlog)


def _for_streams(worker: WorkerView, targets: Targets) -> float:
    slowness = worker.decode_seconds / targets.per_token_seconds
    return max(_fullness(worker), min(worker.load.streams, slowness))


def _fullness(worker: WorkerView) -> float:
    load, info = worker.load, worker.info
    streams = load.streams + load.batch_sequences
    return min(streams, max(load.kv_blocks_used / info.kv_blocks_total, streams / info.max_sequences) / _FULL)
