"""The dispatchers' counts, added up over a router's API processes."""

import time
from collections import Counter
from collections.abc import Callable

from kvrelay.settings import POOLS
from router.dispatch.demand import PoolDemand
from router.dispatch.dispatcher import Dispatcher
from router.shared_numbers import SharedNumbers

_DEMAND_SECONDS = 1


class Totals:
    """Another process's part is as of its last `publish`."""

    def __init__(
        self, numbers: SharedNumbers, dispatcher: Dispatcher, demand: Callable[[], dict[str, PoolDemand]]
    ) -> None:
        self._dispatcher, self._own_demand = dispatcher, demand
        self._gauges = {
            name: numbers.table(name, is_transient=True) for name in ("requests", "queued", "running", *POOLS)
        }
        self._counters = {name: numbers.table(name) for name in ("failovers", "migrations", "kv_bytes_moved")}
        self._published, self._demand_at = Counter[str](), 0.0

    def publish(self) -> None:
        """It walks every job."""
        dispatcher = self._dispatcher
        self._gauges["requests"].own[0] = len(dispatcher.jobs)
        self._gauges["queued"].own[0] = len(dispatcher.waiting)
        self._gauges["running"].own[0] = sum(job.is_running for job in dispatcher.jobs.values())
        for name, table in self._counters.items():
            table.own[0] += dispatcher.totals[name] - self._published[name]
            self._published[name] = dispatcher.totals[name]
        if not dispatcher.waiting:
            for pool in POOLS:
                self._gauges[pool].own[0] = 0
        elif time.monotonic() - self._demand_at > _DEMAND_SECONDS:
            self.demand()

    def counts(self) -> dict[str, int]:
        self.publish()
        counts = {name: int(table.total()) for name, table in (self._gauges | self._counters).items()}
        # Every process counts the same bytes.
        return counts | {"kv_bytes_moved": int(max(self._counters["kv_bytes_moved"].column()))}

    def demand(self) -> dict[str, PoolDemand]:
        """It walks every worker."""
        demands, self._demand_at = self._own_demand(), time.monotonic()
        for pool, own in demands.items():
            self._gauges[pool].own[0] = own.queued
        return {pool: own._replace(queued=self._gauges[pool].total()) for pool, own in demands.items()}
