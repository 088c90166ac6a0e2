"""One long-lived stream to each worker, which carries the dispatcher's commands and reports."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay.errors import DeadlineExceededError
from kvrelay.gossip import Gossip, Neighbour
from kvrelay.network import PROTOCOL_VERSION, Network
from kvrelay.v1 import worker_pb2 as pb
from router.dialer import DRAIN, RESET, Dialer
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.membership import Membership
from router.dispatch.outdated import OutdatedWorkers
from router.dispatch.workers import WorkerView

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_CLOCK_DRIFT = 1e-3
_SPREADING_SECONDS = 30


@dataclass(eq=False)
class _Link:
    worker: WorkerView
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    is_gone: asyncio.Event = field(default_factory=asyncio.Event)
    is_awaited: bool = False  # Someone waits to see the worker leave.
    is_closing: bool = False
    _least_delay: float = math.inf  # With the difference between the clocks.
    _read_at: float = 0

    def lag_of(self, sent_at: float, now: float) -> float:
        delay = now - sent_at if sent_at else 0
        self._least_delay = min(delay, self._least_delay + (now - self._read_at) * _CLOCK_DRIFT)
        self._read_at = now
        return delay - self._least_delay


class WorkerConnections:
    def __init__(
        self,
        dispatcher: Dispatcher,
        network: Network,
        membership: Membership,
        on_lag: Callable[[float], None],
    ) -> None:
        """`on_lag` is told how much later than usual each report is read."""
        self._on_lag = on_lag
        self.membership_changed = asyncio.Event()
        self.others_by_role, self.gossip = Counter[str](), Gossip()
        self._dispatcher, self._dialer, self._membership = dispatcher, Dialer(network), membership
        self.ask, self._outdated = self._dialer.ask, OutdatedWorkers(dispatcher, self.gossip.facts)
        self.gossip.on_change.append(self._review_workers)
        self._listed: set[str] = set()
        self._others: dict[str, str] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._resets: set[asyncio.Task[None]] = set()
        self._links: dict[WorkerView, _Link] = {}

    def connect(self, addresses: Collection[str], others: Mapping[str, str] | None = None) -> None:
        """Keeps trying `addresses`. `others` has the role of each worker that is left to other routers.

        A link to one of those closes once no job uses it. Any other link that works stays, listed or not,
        so a bad list harms nothing.
        """
        if (lists := (set(addresses), dict(others or {}))) == (self._listed, self._others):
            return
        self._listed, self._others = lists
        self.others_by_role = Counter(self._others.values())
        for address in addresses:
            if address not in self._tasks:
                self._tasks[address] = asyncio.create_task(self._keep_link(address))
        for link in self._links.values():
            self._follow_lists(link)
        self.flush()

    @property
    def addresses(self) -> list[str]:
        """Of the links that work."""
        return [worker.address for worker in self._links]

    @property
    def every_address(self) -> list[str]:
        """Also of the workers that are left to other routers, or have no link just now."""
        return [*{*self.addresses, *self._listed, *self._others}]

    def close(self) -> None:
        self._listed, self._others = set(), {}
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        for task in self._resets:
            task.cancel()

    def flush(self) -> None:
        """Call after anything that may have made the dispatcher give commands."""
        if self._outdated.not_let_go:
            self._outdated.let_go()
        for worker in self._dispatcher.take_addressees():
            self._links[worker].has_mail.set()

    async def drain(self, worker_id: str) -> WorkerView | None:
        """Returns the last that was heard of that worker, once its link has ended. None if there is none."""
        worker = self._dispatcher.workers.by_id.get(worker_id)
        if worker and not (link := self._links[worker]).is_closing:
            link.is_awaited = True
            self._dispatcher.send(worker, DRAIN)
            self.flush()
            await link.is_gone.wait()
            return worker
        return await self._dialer.drain([worker.address] if worker else list(self._others), worker_id)

    async def publish(self, fact: pb.Fact) -> None:
        """Returns once every router and worker has it."""
        has_spread = asyncio.Event()
        self.gossip.publish(fact, time.time_ns(), has_spread.set)
        self.flush()
        try:
            await asyncio.wait_for(has_spread.wait(), _SPREADING_SECONDS)
        except TimeoutError:
            raise DeadlineExceededError(
                f"the change is made, but not every router and worker confirmed it in {_SPREADING_SECONDS} s"
            ) from None

    def reset_prefix_caches(self) -> None:
        """A linked worker does so before it sees any later job from this router, and the others soon."""
        linked = [worker for worker, link in self._links.items() if not link.is_closing]
        for worker in linked:
            self._dispatcher.send(worker, RESET)
        self.flush()
        if unlinked := self._others.keys() - {worker.address for worker in linked}:
            self._resets.add(task := asyncio.create_task(self._dialer.reset_prefix_caches(unlinked)))
            task.add_done_callback(self._resets.discard)

    def _review_workers(self, fact: pb.Fact) -> None:
        if fact.WhichOneof("value") in ("checkpoint", "is_asleep"):
            for worker in [*self._dispatcher.workers]:
                self._dispatcher.set_outdated(worker, self._outdated.review(worker))

    def _follow_lists(self, link: _Link) -> None:
        worker = link.worker
        is_known = worker.address in self._listed or worker.address in self._others
        is_retired = worker.address not in self._listed
        if is_known and is_retired != worker.is_retired and not link.is_closing:
            self._dispatcher.set_retired(worker, is_retired)
            link.has_mail.set()
            self.membership_changed.set()

    async def _keep_link(self, address: str) -> None:
        worker: WorkerView | None = None  # The last one that was there.
        causes_logged: set[object] = set()

        def complain(cause: object, details: str | None) -> None:
            if cause not in causes_logged:
                causes_logged.add(cause)
                log.warning("no link to the worker at %s: %s", address, details)

        while address in self._listed:
            try:
                async with self._dialer.attached(address) as (call, hello):
                    if hello and (reason := self._why_refused(hello.info)):
                        complain(reason, reason)
                    elif hello:
                        causes_logged.clear()
                        await self._converse(
                            worker := WorkerView(address, hello.info, hello.load), hello, call
                        )
                        if worker.is_outdated and not worker.is_draining:
                            continue  # It has ended the link to change, and greets again when it has.
            except grpc.aio.AioRpcError as error:
                # A worker that has drained stays listed for a moment. A refusal is from its successor.
                has_drained = worker and worker.load.draining and not worker.sequences
                if not has_drained or error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    complain(error.code(), error.details())
            except Exception:
                log.exception("dropped the link to %s", address)
            await asyncio.sleep(_RETRY_SECONDS)
        del self._tasks[address]

    def _why_refused(self, info: pb.WorkerInfo) -> str | None:
        if abs(info.protocol_version - PROTOCOL_VERSION) > 1:
            return f"it speaks protocol {info.protocol_version}, too far from {PROTOCOL_VERSION}"
        return self._membership.why_refused(info, (one.info for one in self._dispatcher.workers.samples))

    async def _converse(self, worker: WorkerView, hello: pb.AttachResponse, call: Any) -> None:
        dispatcher = self._dispatcher
        if worker.id in dispatcher.workers.by_id:
            return  # It is listed under two addresses.
        self._warn_if_unlike(worker.info)
        link = self._links[worker] = _Link(worker)
        sender = asyncio.create_task(self._send_commands(link, call))
        worker.is_retired = worker.address in self._others and worker.address not in self._listed
        neighbour = Neighbour(lambda message: dispatcher.outbox(worker).gossip.append(message))
        for greeting in hello.gossip:  # A worker of the first release has none.
            self.gossip.meet(neighbour, greeting)
        worker.is_outdated = self._outdated.review(worker)
        dispatcher.add_worker(worker)
        log.info("%s has joined, at %s", worker.id, worker.address)
        try:
            self.membership_changed.set()
            self.flush()
            while (report := await call.read()) is not grpc.aio.EOF:
                now = time.monotonic()
                self._on_lag(link.lag_of(report.sent_at, now))
                if report.gossip:
                    for message in report.gossip:
                        self.gossip.hear(neighbour, message)
                dispatcher.on_report(worker, report, now)
                self.flush()
                if worker.is_retired:
                    link.has_mail.set()
        finally:
            log.info("%s has left%s", worker.id, " this router's share" * link.is_closing)
            sender.cancel()
            self.gossip.leave(neighbour)
            del self._links[worker]
            self._outdated.not_let_go.pop(worker, None)
            link.is_gone.set()
            dispatcher.remove_worker(worker)
            self.membership_changed.set()
            self.flush()

    async def _send_commands(self, link: _Link, call: Any) -> None:
        worker = link.worker
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The reading side reports it.
            while not link.is_closing:
                await link.has_mail.wait()
                link.has_mail.clear()
                while worker.outbox.ListFields():
                    await call.write(worker.take_outbox())
                link.is_closing = worker.is_retired and not (
                    link.is_awaited or self._dispatcher.is_using(worker)
                )
            await call.done_writing()

    def _warn_if_unlike(self, new: pb.WorkerInfo) -> None:
        unlike = {one.kv_id: one.info for one in self._dispatcher.workers.samples if one.kv_id != new.kv_id}
        for old in unlike.values():
            pairs = {
                name: (new.kv_traits.get(name), old.kv_traits.get(name))
                for name in {*new.kv_traits, *old.kv_traits}
            }
            differences = "; ".join(
                f"{name}: {a} against {b}" for name, (a, b) in sorted(pairs.items()) if a != b
            )
            log.warning("%s and %s will not exchange KV. They differ in %s", new.id, old.id, differences)
