"""Tells each worker the pace of reports that this router now wants. No I/O."""

import math
from collections.abc import Callable

from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.fleet import Fleet
from router.dispatch.pace import Pace, pace_for
from router.dispatch.workers import WorkerView

# A router counts as short of room for this long after a job found no place, so that its pace does not flap.
_SHORTAGE_SECONDS = 1


class Pacing:
    def __init__(self, workers: Fleet, outbox: Callable[[WorkerView], pb.AttachRequest]) -> None:
        self._workers, self._outbox, self._short_until = workers, outbox, -math.inf

    def is_short_of_room(self, now: float) -> bool:
        return now < self._short_until

    def pace(self, now: float) -> Pace:
        return pace_for(len(self._workers), self.is_short_of_room(now))

    def tell(self, worker: WorkerView, now: float) -> None:
        """A worker is told only when it next matters, so that a new pace costs no message to all."""
        if worker.pace != (pace := self.pace(now)):
            worker.pace, asked = pace, self._outbox(worker).pace
            asked.news_seconds, asked.room_seconds = pace
            asked.takes_hot_prefixes = True

    def note_miss(self, tried: list[WorkerView], now: float) -> None:
        self._short_until = now + _SHORTAGE_SECONDS
        pace = self.pace(now)
        for worker in tried:
            if worker.pace is not pace:
                self.tell(worker, now)
