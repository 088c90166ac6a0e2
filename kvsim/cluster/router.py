"""The real `Dispatcher`, driven as `router.connections` drives it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from kvrelay.settings import Placement
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.network import End, Network, Node
from router.dispatch.dispatcher import Dispatcher, Patience
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView


@dataclass(frozen=True)
class RouterSpec:
    address: str
    placement: Placement
    patience: Patience
    worker_addresses: tuple[str, ...]
    targets: pb.Targets  # For adaptive placement.


class Router(Node):
    def __init__(self, network: Network, spec: RouterSpec) -> None:
        super().__init__(network, spec.address)
        self.spec, self.dispatcher = spec, Dispatcher(spec.placement, spec.patience, self.clock.now)
        self._views: dict[End, WorkerView] = {}
        self._ends: dict[WorkerView, End] = {}
        for address in spec.worker_addresses:
            self.after(0, self._attach, address)
        self.after(self.timing.tick, self._tick)

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in (jobs := list(jobs)) if self.spec.placement == "adaptive" else ():
            job.sequence.targets.CopyFrom(self.spec.targets)
        self.dispatcher.submit(jobs)
        self._flush()

    def cancel(self, job_ids: Iterable[str]) -> None:
        self.dispatcher.cancel(job_ids)
        self._flush()

    def drain_worker(self, address: str) -> None:
        for view in self._views.values():
            if view.address == address:
                self.dispatcher.send(view, pb.Command(drain=pb.Command.Drain()))
        self._flush()

    def _tick(self) -> None:
        self.dispatcher.tick(self.clock.now)
        self._flush()
        self.after(self.timing.tick, self._tick)

    def _attach(self, address: str) -> None:
        end = self.connect(address, "attach")
        end.on_message, end.on_lost = partial(self._on_report, end), partial(self._on_lost, end)

    def _on_report(self, end: End, report: pb.AttachResponse) -> None:
        if view := self._views.get(end):
            self.dispatcher.on_report(view, report, self.clock.now)
        else:
            view = self._views[end] = WorkerView(end.far_address, report.info, report.load)
            self._ends[view] = end
            self.dispatcher.add_worker(view)
        self._flush()

    def _on_lost(self, end: End) -> None:
        if view := self._views.pop(end, None):
            del self._ends[view]
            self.dispatcher.remove_worker(view)
            self._flush()
        self.after(self.timing.reconnect, self._attach, end.far_address)

    def _flush(self) -> None:
        for view in self.dispatcher.take_addressees():
            self._ends[view].send(view.take_outbox())
