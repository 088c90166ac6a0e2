"""Counters and histograms over all of a router's API processes. They outlast a process that is replaced.

prometheus_client's own take a lock and search their buckets in order, which for each token is too slow.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from os import getpid

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.shared_numbers import SharedNumbers


class Counter(Collector):
    def __init__(self, numbers: SharedNumbers, model_name: str, name: str, meaning: str, *label: str) -> None:
        """It may have one label beside the model's name."""
        self._numbers, self._model_name = numbers, model_name
        self._name, self._meaning, self._label = name, meaning, label

    def cell(self, label_value: str = "") -> "memoryview[float]":
        """Add to its one number."""
        return self._numbers.table(f"{self._name} {label_value}").own

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=["model_name", *self._label])
        for value, table in self._numbers.named(f"{self._name} ").items():
            family.add_metric([self._model_name, value], table.total())
        yield family


class Histogram(Collector):
    def __init__(
        self, numbers: SharedNumbers, model_name: str, name: str, meaning: str, bounds: Sequence[float]
    ) -> None:
        self._model_name, self._name, self._meaning = model_name, name, meaning
        self._bounds = [*bounds, float("inf")]
        self._table = numbers.table(name, len(self._bounds) + 1)  # The sum comes last.
        self._own = self._table.own

    def observe(self, value: float) -> None:
        self._own[bisect_left(self._bounds, value)] += 1
        self._own[-1] += value

    def collect(self) -> Iterator[Metric]:
        *counts, total = map(self._table.total, range(len(self._own)))
        family = HistogramMetricFamily(self._name, self._meaning, labels=["model_name"])
        buckets = zip(map(floatToGoString, self._bounds), accumulate(counts), strict=True)
        family.add_metric([self._model_name], [*buckets], total)
        yield family


class Processes(Collector):
    """The usual `process_` metrics. If there are several processes, a label tells them apart."""

    def __init__(self, numbers: SharedNumbers) -> None:
        self._pids = numbers.table("pid", is_transient=True)
        self._pids.own[0] = getpid()

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for index, pid in enumerate(pids := self._pids.column()):
            labels = {"api_server": str(index)} if len(pids) > 1 else {}
            for one in ProcessCollector(pid=partial(int, pid), registry=None).collect():
                family = families.setdefault(one.name, Metric(one.name, one.documentation, one.type))
                family.samples += [sample._replace(labels=labels) for sample in one.samples]
        yield from families.values()
