"""A router's workers, kept so that a placement looks at only a few of them. No I/O."""

import math
import statistics
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from kvrelay.blocks import in_bounded_group
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.jobs import Job
from router.dispatch.placement import able_workers
from router.dispatch.prefix import Prefix, leading_among
from router.dispatch.workers import WorkerView

# Of each role: all, up to the first number. Beyond it, the best of the second is close to the best of all.
_FEW_WORKERS, _WORKERS_TO_COMPARE = 12, 6
_FREED_TO_COMPARE = _HOLDERS_TO_REMEMBER = 4
# The index of holders has only a sample of the blocks, which finds nearly every prefix that is worth finding.
_TOKENS_PER_LANDMARK = 64


@dataclass(eq=False)
class _Kind:
    """Workers that can run the same jobs."""

    traits: tuple[object, ...]
    workers: deque[WorkerView] = field(default_factory=deque)
    # Those that have had room since a job last found none there, the latest first.
    freed: OrderedDict[WorkerView, None] = field(default_factory=OrderedDict)

    def next_in_turn(self, count: int) -> Iterable[WorkerView]:
        self.workers.rotate(-count)
        return islice(self.workers, count)


def _traits(worker: WorkerView) -> tuple[object, ...]:
    info = worker.info
    limits = info.max_sequence_tokens, info.vocab_size, info.sampling_revision, info.max_lora_rank
    blocks = info.block_size, info.blocks_to_resume
    state = worker.is_open, worker.is_outdated, info.is_asleep, bool(worker.load.fault)
    return *state, worker.role, info.weights_id, info.kv_id, info.numerics_id, *limits, *blocks


def _stride(worker: WorkerView) -> int:
    """With windows or state, a prompt can go on only after certain blocks, so a sample will not do."""
    return 1 if worker.blocks_to_resume else max(1, _TOKENS_PER_LANDMARK // worker.block_size)


class Fleet:
    def __init__(self) -> None:
        self._kinds: dict[tuple[object, ...], _Kind] = {}
        self._kind_of: dict[WorkerView, _Kind] = {}
        self._holders: dict[int, tuple[WorkerView, ...]] = {}  # The latest to cache each landmark.
        self._with_adapter: dict[str, dict[WorkerView, None]] = {}  # Those with each in a slot.
        self.by_id: dict[str, WorkerView] = {}
        self._sum_up()

    def __iter__(self) -> Iterator[WorkerView]:
        return iter(self._kind_of)

    def __len__(self) -> int:
        return len(self._kind_of)

    @property
    def lone_step_seconds(self) -> float:
        """The median, which in a large fleet is that of a sample."""
        share = min(1, 2 * _FEW_WORKERS / max(1, len(self)))
        groups = (islice(one.workers, math.ceil(share * len(one.workers))) for one in self._kinds.values())
        return statistics.median([worker.lone_step_seconds for group in groups for worker in group] or [0])

    def add(self, worker: WorkerView) -> None:
        self.by_id[worker.id] = worker
        self._join_kind(worker)
        self.note_adapters(worker, (), worker.load.adapters_loaded)

    def remove(self, worker: WorkerView) -> None:
        self.note_cache(worker, pb.CacheNews(evicted=worker.cached))
        self.note_adapters(worker, worker.load.adapters_loaded, ())
        self._leave_kind(worker)
        del self._kind_of[worker], self.by_id[worker.id]
        self._sum_up()

    def regroup(self, worker: WorkerView) -> None:
        """Call when it has opened or closed."""
        if self._kind_of[worker].traits != _traits(worker):
            self._leave_kind(worker)
            self._join_kind(worker)

    def set_role(self, worker: WorkerView, role: str) -> None:
        worker.role = role
        self.regroup(worker)

    def note_cache(self, worker: WorkerView, news: pb.CacheNews) -> None:
        holders, cached, stride = self._holders, worker.cached, _stride(worker)
        for hashed in news.evicted[:]:
            cached.pop(hashed, None)
            if not hashed % stride and (known := holders.pop(hashed, None)) and known != (worker,):
                holders[hashed] = tuple(one for one in known if one is not worker)
        for tier, stored in enumerate((news.stored[:], news.in_host[:], news.on_disk[:])):
            for hashed in [one for one in stored if not (one % stride or one in cached)]:
                holders[hashed] = (worker, *holders.get(hashed, ()))[:_HOLDERS_TO_REMEMBER]
            cached.update(dict.fromkeys(stored, tier))

    def note_adapters(self, worker: WorkerView, before: Iterable[str], now: Iterable[str]) -> None:
        old, new = set(before), set(now)
        for adapter in new - old:
            self._with_adapter.setdefault(adapter, {})[worker] = None
        for adapter in old - new:
            del (holders := self._with_adapter[adapter])[worker]
            if not holders:
                del self._with_adapter[adapter]

    def note_room(self, worker: WorkerView) -> None:
        if kind := self._kind_of.get(worker):
            kind.freed[worker] = None
            kind.freed.move_to_end(worker, last=False)

    def note_miss(self, job: Job, tried: Iterable[WorkerView]) -> None:
        """One that has room may only have lacked a partner for the other phase, so it goes to the back."""
        demand = job.demand(prompt=False)
        for worker in tried:
            if worker in (freed := self._kind_of[worker].freed):
                freed.move_to_end(worker) if worker.has_room(demand) else freed.pop(worker)

    def shortlist(self, job: Job, *, seeks_room: bool = False, role: str | None = None) -> list[WorkerView]:
        """Of those that are best able to run it: all, if they are few.

        Otherwise the next few of each role in turn, those with the longest prefix or its adapter, and if
        it `seeks_room`, those that were last freed. It is empty only if no worker can run the job.
        """
        able = able_workers(job, (one for one in self.samples if role in (None, one.role)))
        kinds, sizes = {self._kind_of[one]: one.role for one in able}, dict[str, int]()
        for kind, its_role in kinds.items():
            sizes[its_role] = sizes.get(its_role, 0) + len(kind.workers)
        chosen: list[WorkerView] = []
        for kind, its_role in kinds.items():
            if sizes[its_role] <= _FEW_WORKERS:
                chosen += kind.workers
                continue
            share = len(kind.workers) / sizes[its_role]
            chosen += kind.next_in_turn(math.ceil(share * _WORKERS_TO_COMPARE))
            if seeks_room:
                chosen += islice(kind.freed, math.ceil(share * _FREED_TO_COMPARE))
        if max(sizes.values(), default=0) <= _FEW_WORKERS:
            return chosen
        for sample in {(one.block_size, one.blocks_to_resume): one for one in able}.values():
            chosen += (
                one for one in self._longest_holders(job.prefix, sample) if self._kind_of[one] in kinds
            )
        holders = self._with_adapter.get(job.adapter, {})
        for holder in [*islice(holders, _HOLDERS_TO_REMEMBER)]:
            holders[holder] = holders.pop(holder)  # They take turns.
            chosen += [holder] * (self._kind_of[holder] in kinds)
        return list(dict.fromkeys(chosen))

    def _longest_holders(self, prefix: Prefix, like: WorkerView) -> Iterator[WorkerView]:
        holders, size, needed = self._holders, like.block_size, like.blocks_to_resume
        if count := leading_among(hashes := prefix.hashes(size), holders, _stride(like)):
            yield from holders[hashes[count - 1]]
            if needed and (count := prefix.resumable(holders, size, count, needed)):
                yield from holders[in_bounded_group(hashes[count - 1])]

    def _join_kind(self, worker: WorkerView) -> None:
        traits = _traits(worker)
        kind = self._kind_of[worker] = self._kinds.setdefault(traits, _Kind(traits))
        kind.workers.append(worker)
        self._sum_up()

    def _leave_kind(self, worker: WorkerView) -> None:
        kind = self._kind_of[worker]
        kind.workers.remove(worker)
        kind.freed.pop(worker, None)
        if not kind.workers:
            del self._kinds[kind.traits]

    def _sum_up(self) -> None:
        # One of each kind. What holds for these, of the ids and limits, holds for all.
        self.samples = [kind.workers[0] for kind in self._kinds.values()]
        self.open_count = sum(len(kind.workers) for kind in self._kinds.values() if kind.workers[0].is_open)
        self.block_sizes = {worker.block_size for worker in self.samples}
        self.has_throughput_pool = any(worker.is_for_batch and worker.is_open for worker in self.samples)
