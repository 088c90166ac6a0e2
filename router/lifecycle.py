"""What a router's API processes, and their parent, know of each other's state."""

import time

from router.shared_numbers import SharedNumbers

_CLOSED, _EXPECTS_NO_WORKERS = range(2)
_WORKERS, _TICKED_AT = range(2)


class Lifecycle:
    def __init__(self, numbers: SharedNumbers) -> None:
        self._flags = numbers.table("flags", 2).row(0)
        self._each = numbers.table("ticks", 2, is_transient=True)

    @property
    def is_closed(self) -> bool:
        """It takes no more requests, and drains."""
        return bool(self._flags[_CLOSED])

    @property
    def expects_no_workers(self) -> bool:
        return bool(self._flags[_EXPECTS_NO_WORKERS])

    @property
    def worker_counts(self) -> list[int]:
        """The ready workers that each process is linked to."""
        return [*map(int, self._each.column(_WORKERS))]

    def close(self) -> None:
        self._flags[_CLOSED] = True

    def expect_no_workers(self) -> None:
        """From now on, what no worker can run fails without waiting for one."""
        self._flags[_EXPECTS_NO_WORKERS] = True

    def tick(self, workers: int) -> None:
        self._each.own[_WORKERS], self._each.own[_TICKED_AT] = workers, time.monotonic()

    def ticked_at(self, process: int) -> float:
        return self._each.row(process)[_TICKED_AT]
