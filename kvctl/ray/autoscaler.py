"""One pool's size, from the demand that routers report. No I/O."""

import math

from kvctl.ray.deployment import Deployment, Pool


class Autoscaler:
    def __init__(self, size: int, now: float) -> None:
        self.size = size
        self._enough_at = self._needed_at = now

    def follow(self, demand: float | None, pool: Pool, timing: Deployment, now: float) -> None:
        """`demand` is in members. None, as while the pool changes, holds the size for a while."""
        size, wanted = self.size, self.size if demand is None else math.ceil(demand)
        self._enough_at = now if wanted <= size else self._enough_at
        self._needed_at = now if wanted >= size else self._needed_at
        if now - self._enough_at > timing.scale_up_seconds:
            size = min(wanted, 2 * size)  # A queue overstates a lasting need.
        elif now - self._needed_at > timing.cooldown_seconds:
            size -= 1
        size = min(max(size, pool.least), pool.most)
        if size != self.size:
            self.size, self._enough_at, self._needed_at = size, now, now
