"""The jobs that no worker has, and whose turn is next. No I/O."""

from collections import defaultdict
from collections.abc import Iterator

from kvrelay.priority_queue import PriorityQueue
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView


class Turns:
    """The jobs of one priority. The tenant that has been served the fewest tokens goes next.

    Within a tenant, a job's order is the count of tokens at which it would be done if it went at
    once. So a short prompt passes a long one, but only until others have had that one's length.
    """

    def __init__(self) -> None:
        self._queues: dict[str, PriorityQueue[Job]] = {}  # Of the tenants that are waiting.
        self.served, self._placed = defaultdict[str, int](int), defaultdict[str, int](int)
        self._level = 0  # What the last tenant to have a turn had been served.
        self._first_order = 0

    def __iter__(self) -> Iterator[Job]:
        return (job for queue in self._queues.values() for job in queue)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __bool__(self) -> bool:
        return bool(self._queues)

    @property
    def first(self) -> Job | None:
        return self._queues[min(self._queues, key=self.served.__getitem__)].first if self._queues else None

    def add(self, job: Job, *, ahead: bool = False) -> None:
        if job.tenant not in self._queues:  # Time away earns no credit.
            self._queues[job.tenant] = PriorityQueue()
            self.served[job.tenant] = max(self.served[job.tenant], self._level)
        self._first_order -= ahead
        order = self._first_order if ahead else self._placed[job.tenant] + job.length
        self._queues[job.tenant].add(job.id, job, order)

    def remove(self, job: Job) -> None:
        if (queue := self._queues.get(job.tenant)) and queue.remove(job.id) and not queue:
            del self._queues[job.tenant]

    def place(self, job: Job) -> None:
        self.remove(job)
        self._level = self.served[job.tenant]
        self._placed[job.tenant] += job.length
        self.served[job.tenant] += job.length


class Waiting:
    """A job is queued, follows another job, or is stranded: no worker could run it, even if idle."""

    def __init__(self) -> None:
        self.interactive, self.batch = Turns(), Turns()
        self._following: dict[str, Job] = {}
        self._stranded: dict[str, tuple[Job, float]] = {}  # With the time since when.

    def __len__(self) -> int:
        return len(self.interactive) + len(self.batch) + len(self._following) + len(self._stranded)

    @property
    def queued(self) -> list[Job]:
        return [*self.interactive, *self.batch]

    @property
    def stranded(self) -> list[Job]:
        return [job for job, _ in self._stranded.values()]

    def turns_of(self, job: Job) -> Turns:
        return self.batch if job.is_batch else self.interactive

    def add(self, job: Job) -> None:
        if job.follows:
            self._following[job.id] = job
        else:
            self.turns_of(job).add(job)

    def add_first(self, job: Job) -> None:
        self.turns_of(job).add(job, ahead=True)

    def remove(self, job: Job) -> None:
        self.turns_of(job).remove(job)
        for place in (self._following, self._stranded):
            place.pop(job.id, None)

    def call_followers(self, leader: Job) -> None:
        while leader.followers:
            if follower := self._following.pop(leader.followers.pop(), None):
                self.add_first(follower)

    def strand(self, job: Job, now: float) -> None:
        self.turns_of(job).remove(job)
        self._stranded[job.id] = job, now

    def rescue(self, worker: WorkerView) -> None:
        for job in [job for job in reversed(self.stranded) if job.can_run_on(worker)]:
            del self._stranded[job.id]
            self.add_first(job)

    def restart_clocks(self, now: float) -> None:
        """Of the stranded jobs that any weights would do for."""
        self._stranded |= {job.id: (job, now) for job in self.stranded if not job.weights_id}

    def stranded_before(self, time: float) -> list[Job]:
        return [job for job, since in self._stranded.values() if since <= time]
