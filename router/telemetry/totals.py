"""The dispatchers' counts, added up over a router's API processes."""

from collections import Counter
from collections.abc import Callable

from kvrelay.settings import POOLS
from router.dispatch.demand import PoolDemand
from router.dispatch.dispatcher import Dispatcher
from router.shared_numbers import SharedNumbers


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
        self._published = Counter[str]()

    def publish(self) -> dict[str, PoolDemand]:
        """It walks every job. Returns the demand of this process alone."""
        dispatcher, demands = self._dispatcher, self._own_demand()
        own: dict[str, float] = {pool: demand.queued for pool, demand in demands.items()}
        own["requests"], own["queued"] = len(dispatcher.jobs), len(dispatcher.waiting)
        own["running"] = sum(job.is_running for job in dispatcher.jobs.values())
        for name, value in own.items():
            self._gauges[name].own[0] = value
        for name, table in self._counters.items():
            table.own[0] += dispatcher.totals[name] - self._published[name]
            self._published[name] = dispatcher.totals[name]
        return demands

    def counts(self) -> dict[str, int]:
        self.publish()
        counts = {name: int(table.total()) for name, table in (self._gauges | self._counters).items()}
        # Every process counts the same bytes.
        return counts | {"kv_bytes_moved": int(max(self._counters["kv_bytes_moved"].column()))}

    def demand(self) -> dict[str, PoolDemand]:
        return {pool: own._replace(queued=self._gauges[pool].total()) for pool, own in self.publish().items()}
