"""A router's workers, kept so that a placement looks at only a few of them. No I/O."""

from collections import defaultdict
from collections.abc import Iterator

from kvrelay.blocks import in_bounded_group
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView

# Of each role. The best of this many is close to the best of all.
_WORKERS_TO_COMPARE = 12
_HOLDERS_TO_REMEMBER = 4


class Fleet:
    def __init__(self) -> None:
        self._by_role: dict[str, list[WorkerView]] = defaultdict(list)
        self._all: dict[WorkerView, None] = {}
        self._holders: dict[int, tuple[WorkerView, ...]] = {}  # The latest to cache each block.
        self._turn = 0
        self.block_sizes: set[int] = set()

    def __iter__(self) -> Iterator[WorkerView]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    @property
    def has_throughput_pool(self) -> bool:
        return any(not worker.load.draining for worker in self._by_role.get("throughput", ()))

    @property
    def shortlists_to_see_all(self) -> int:
        return -(-max(map(len, self._by_role.values()), default=0) // _WORKERS_TO_COMPARE) or 1

    def add(self, worker: WorkerView) -> None:
        self._all[worker] = None
        self._by_role[worker.role].append(worker)
        self.block_sizes = self.block_sizes | {worker.info.block_size}

    def remove(self, worker: WorkerView) -> None:
        self.note_cache(worker, pb.CacheNews(evicted=worker.cached))
        del self._all[worker]
        self._by_role[worker.role].remove(worker)
        self.block_sizes = {other.info.block_size for other in self._all}

    def set_role(self, worker: WorkerView, role: str) -> None:
        self._by_role[worker.role].remove(worker)
        self._by_role[role].append(worker)
        worker.role = role

    def note_cache(self, worker: WorkerView, events: pb.CacheNews) -> None:
        holders = self._holders
        worker.cached.difference_update(events.evicted)
        worker.cached.update(events.stored)
        for hashed in events.evicted:
            if others := tuple(one for one in holders.pop(hashed, ()) if one is not worker):
                holders[hashed] = others
        for hashed in events.stored:
            holders[hashed] = (worker, *holders.get(hashed, ()))[:_HOLDERS_TO_REMEMBER]

    def shortlist(self, job: Job) -> list[WorkerView]:
        """All of a small fleet. Of a large one, the next few in turn, and those with the longest prefix."""
        self._turn += _WORKERS_TO_COMPARE
        chosen: list[WorkerView] = []
        for group in self._by_role.values():
            start = self._turn % len(group) if len(group) > _WORKERS_TO_COMPARE else 0
            few = group[start : start + _WORKERS_TO_COMPARE]
            chosen += few + group[: min(start, _WORKERS_TO_COMPARE - len(few))]
        for size in self.block_sizes if len(chosen) < len(self._all) else ():
            if count := job.prefix.blocks_among(self._holders, size):
                hashes = job.prefix.hashes(size)
                chosen += (holders := self._holders[hashes[count - 1]])
                needed = holders[0].info.blocks_to_resume
                if needed and (count := job.prefix.resumable(self._holders, size, count, needed)):
                    chosen += self._holders[in_bounded_group(hashes[count - 1])]
        return list(dict.fromkeys(chosen))
