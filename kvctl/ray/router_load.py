"""How busy a router is, by the CPU time of its processes."""

import time
from contextlib import suppress

import psutil


class LoadMeter:
    def __init__(self, pid: int, api_server_count: int) -> None:
        self._parent, self._api_server_count = psutil.Process(pid), api_server_count
        self._last = self._clocks()

    def read(self) -> float:
        """Since the last reading. At 1, every API process fills a core."""
        before, self._last = self._last, self._clocks()
        passed, used = (new - old for new, old in zip(self._last, before, strict=True))
        return used / passed / self._api_server_count

    def _clocks(self) -> tuple[float, float]:
        used = 0.0
        for process in (self._parent, *self._parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                # With the children that have ended, or the sum would fall.
                used += times.user + times.system + times.children_user + times.children_system
        return time.monotonic(), used
