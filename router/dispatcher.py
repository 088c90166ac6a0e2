"""A request's life in the router: reports in, commands out. No I/O.

    queued --Submit--> prefill worker --Admitted--> Receive to a decode worker, which pulls the KV
                             | first token
                             v
                       Resume to the decode worker, now the owner --Arrived--> Release to the donor

Only the owner makes tokens, and only the router changes the owner, so tokens cannot come out of
order. Each placement has a key of its own, and events under a released key are ignored. Whenever
a sequence has nowhere to go on, it is queued again with its tokens so far.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay.settings import Placement
from kvrelay.v1 import worker_pb2 as pb
from router.placement import choose_route
from router.workers import Demand, WorkerView

NO_WORKER = "no worker is ready"


class Output(Protocol):
    def admitted(self, cached_tokens: int) -> None: ...

    def kv_arrived(self) -> None: ...

    def push(self, token_ids: list[int], report: pb.Event.Tokens) -> bool:
        """Takes new tokens, whose scores are in `report`, and says whether they end the completion."""

    def reject(self, reason: str) -> None: ...

    def fail(self, error: KvrelayError) -> None: ...


class Job(NamedTuple):
    id: str
    sequence: pb.SequenceSpec
    output: Output
    # An earlier job with the same prompt. After its first token, this one will find the prompt cached.
    follows: str | None = None


@dataclass(eq=False)
class _Stay:
    """One placement of a request on one worker."""

    key: str
    request: "_Request"
    worker: WorkerView
    hands_off: bool = False
    admitted: bool = False
    arrived: bool = False


@dataclass(eq=False)
class _Request:
    id: str
    sequence: pb.SequenceSpec  # Grows as tokens come.
    output: Output
    epoch: int = 0
    has_tokens: bool = False
    followers: list[str] = field(default_factory=list)
    owner: _Stay | None = None
    receiver: _Stay | None = None  # The next owner.
    donor: _Stay | None = None  # The last owner, until its KV has been copied.

    @property
    def is_running(self) -> bool:
        return self.owner is not None and self.owner.admitted


class Dispatcher:
    """Commands collect in each worker's `outbox`."""

    def __init__(self, placement: Placement, max_queued: int) -> None:
        self.placement, self._max_queued = placement, max_queued
        self.workers: list[WorkerView] = []
        self.requests: dict[str, _Request] = {}
        self.queue: OrderedDict[str, _Request] = OrderedDict()
        self._following: dict[str, _Request] = {}
        self._stays: dict[str, _Stay] = {}

    @property
    def queued(self) -> int:
        return len(self.queue) + len(self._following)

    def submit(self, jobs: Iterable[Job]) -> None:
        """Takes all of them or none."""
        if not self.workers:
            raise UnavailableError(NO_WORKER)
        if self.queued >= self._max_queued:
            raise OverloadedError(f"{self._max_queued} requests are already queued; try again later")
        for job in jobs:
            request = self.requests[job.id] = _Request(job.id, job.sequence, job.output)
            (self._following if job.follows else self.queue)[job.id] = request
            if job.follows:
                self.requests[job.follows].followers.append(job.id)
        self._place_queued()

    def cancel(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            if request := self.requests.get(job_id):
                self._end(request)
        self._place_queued()

    def add_worker(self, worker: WorkerView) -> None:
        self.workers.append(worker)
        self._place_queued()

    def remove_worker(self, worker: WorkerView) -> None:
        self.workers.remove(worker)
        for stay in [stay for stay in self._stays.values() if stay.worker is worker]:
            if stay is stay.request.owner:
                self._fail(stay.request, f"worker {worker.info.id} was lost")
            else:
                self._forget(stay)
        if not self.workers:
            for request in list(self.requests.values()):
                self._fail(request, NO_WORKER)
        self._place_queued()

    def on_report(self, worker: WorkerView, report: pb.AttachResponse) -> None:
        worker.load = report.load
        for event in report.events:
            if (stay := self._stays.get(event.key)) is None:
                continue
            match event.WhichOneof("kind"):
                case "tokens":
                    self._on_tokens(stay, event.tokens)
                case "accepted":
                    worker.settle(stay.key)
                case "admitted":
                    self._on_admitted(stay, event.admitted.cached_tokens)
                case "arrived":
                    stay.arrived = True
                    stay.request.output.kv_arrived()
                    self._release_donor_if_copied(stay.request)
                case "dropped":
                    self._on_dropped(stay)
                case "rejected":
                    self._end(stay.request)
                    stay.request.output.reject(event.rejected.reason)
        self._place_queued()

    def _place_queued(self) -> None:
        while request := next(iter(self.queue.values()), None):
            sequence = request.sequence
            max_length = sequence.prompt_length + sequence.sampling.max_tokens
            if (
                route := choose_route(self.placement, self.workers, len(sequence.token_ids), max_length)
            ) is None:
                return
            del self.queue[request.id]
            owner = request.owner = self._begin_stay(request, route.worker, route.demand)
            if route.receiver:
                owner.hands_off = True
                request.receiver = self._begin_stay(request, *route.receiver)
            submit = pb.Command.Submit(sequence=sequence, hand_off=owner.hands_off)
            owner.worker.outbox.append(pb.Command(key=owner.key, submit=submit))

    def _on_admitted(self, owner: _Stay, cached_tokens: int) -> None:
        request, was_admitted, owner.admitted = owner.request, owner.admitted, True
        request.output.admitted(cached_tokens)
        if (receiver := request.receiver) and not was_admitted:
            receiver.admitted = True
            receive = pb.Command.Receive(
                sequence=request.sequence, source_address=owner.worker.address, source_key=owner.key
            )
            receiver.worker.outbox.append(pb.Command(key=receiver.key, receive=receive))

    def _on_tokens(self, stay: _Stay, tokens: pb.Event.Tokens) -> None:
        request, token_ids = stay.request, tokens.token_ids[:]
        known = request.sequence.token_ids
        if stay is not request.owner or tokens.position != len(known):
            self._fail(request, f"worker {stay.worker.info.id} sent a token out of turn")
            return
        known.extend(token_ids)
        if not request.has_tokens:
            request.has_tokens = True
            request.sequence.score_prompt = False
            self._queue_followers(request)
        if request.output.push(token_ids, tokens):
            self._end(request)
        elif receiver := request.receiver:
            request.donor, request.owner, request.receiver = stay, receiver, None
            resume = pb.Command.Resume(token_ids=token_ids)
            receiver.worker.outbox.append(pb.Command(key=receiver.key, resume=resume))
            self._release_donor_if_copied(request)
        elif stay.hands_off:
            self._requeue(request)

    def _on_dropped(self, stay: _Stay) -> None:
        was_owner = stay is stay.request.owner
        self._forget(stay)
        if was_owner:
            self._requeue(stay.request)

    def _release_donor_if_copied(self, request: _Request) -> None:
        if request.donor and request.owner and request.owner.arrived:
            self._release(request.donor)

    def _requeue(self, request: _Request) -> None:
        self._release_all(request)
        self._queue_first(request)

    def _queue_followers(self, leader: _Request) -> None:
        while leader.followers:
            if follower := self._following.pop(leader.followers.pop(), None):
                self._queue_first(follower)

    def _queue_first(self, request: _Request) -> None:
        self.queue[request.id] = request
        self.queue.move_to_end(request.id, last=False)

    def _fail(self, request: _Request, reason: str) -> None:
        self._end(request)
        request.output.fail(UnavailableError(reason))

    def _end(self, request: _Request) -> None:
        self._release_all(request)
        self._queue_followers(request)
        self.queue.pop(request.id, None)
        self._following.pop(request.id, None)
        del self.requests[request.id]

    def _begin_stay(self, request: _Request, worker: WorkerView, demand: Demand) -> _Stay:
        request.epoch += 1
        key = f"{request.id}/{request.epoch}"
        worker.promise(key, demand)
        self._stays[key] = _Stay(key, request, worker)
        return self._stays[key]

    def _release_all(self, request: _Request) -> None:
        for stay in (request.owner, request.receiver, request.donor):
            if stay:
                self._release(stay)

    def _release(self, stay: _Stay) -> None:
        stay.worker.outbox.append(pb.Command(key=stay.key, release=pb.Command.Release()))
        self._forget(stay)

    def _forget(self, stay: _Stay) -> None:
        del self._stays[stay.key]
        stay.worker.settle(stay.key)
        request = stay.request
        request.owner, request.receiver, request.donor = (
            None if other is stay else other for other in (request.owner, request.receiver, request.donor)
        )
