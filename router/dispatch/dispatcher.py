"""A job's life in the router: reports and the time in, commands out. No I/O.

    waiting --Submit--> owner --Admitted--> Receive to the next worker, which pulls the KV so far
                          | its last token, and a pause
                          v
               Resume to the receiver, now the owner --Arrived--> Release to the source

After a prefill, the owner pauses at its first token. In a drain, or to make way for prompts, it is
told to Offer, decodes on while its KV is copied, and is told to Pause once that has Arrived.

Only the owner makes tokens, and only the router changes the owner, so tokens cannot come out of
order. Each assignment has a key of its own, and events under a released key are ignored. Whenever
a job has nowhere to go on, even because its worker died, it waits again with its tokens so far.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.errors import AbortedError, KvrelayError, OverloadedError, UnavailableError
from kvrelay.loads import has_gained_room
from kvrelay.settings import Placement
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.adaptive import better_home
from router.dispatch.fleet import Fleet
from router.dispatch.hand_on import HandOns
from router.dispatch.jobs import MIXED, Assignment, Job, Origin
from router.dispatch.pacing import Pacing
from router.dispatch.placement import choose_destination, choose_route, destinations_for
from router.dispatch.roles import Roles
from router.dispatch.waiting import Turns, Waiting
from router.dispatch.workers import Demand, WorkerView

# After this long, batch work no longer lets interactive requests go first.
_AGEING_SECONDS = 30
# From one worker. The next tick sees what they changed.
_MIGRATIONS_PER_TICK = 4
_WORKERS_TO_TRY = 8  # For an adapter that some cannot load.


@dataclass(frozen=True)
class Patience:
    """How many seconds a job may wait."""

    for_its_turn: float
    for_a_worker: float


class Dispatcher:
    """Commands collect in each worker's `outbox`. Call `tick` several times a second.

    The work for a report or a job does not grow with the number of workers.
    """

    def __init__(self, placement: Placement, patience: Patience, now: float) -> None:
        self.placement, self.patience, self._now = placement, patience, now
        self.workers, self._roles, self._surveyed_at = Fleet(), Roles(now), now
        self.jobs: dict[str, Job] = {}
        self.waiting = Waiting()
        self.totals = Counter[str]()  # Of "failovers", "migrations" and "kv_bytes_moved".
        self._assignments: dict[str, Assignment] = {}
        self._assignments_on: dict[WorkerView, dict[Assignment, None]] = {}
        self._addressees: dict[WorkerView, None] = {}
        # Those whose jobs each tick tries to migrate.
        self._draining: dict[WorkerView, None] = {}
        self._crowded: dict[WorkerView, None] = {}
        self._missed: set[Job] = set()  # They have found no place since room was last gained.
        self._pacing = Pacing(self.workers, self.outbox)
        self._hand_ons = HandOns(self.workers, self.send)

    @property
    def ready_weights(self) -> set[str]:
        return {worker.info.weights_id for worker in self.workers.samples if worker.is_open}

    def is_using(self, worker: WorkerView) -> bool:
        return bool(self._assignments_on[worker])

    def outbox(self, worker: WorkerView) -> pb.AttachRequest:
        self._addressees[worker] = None
        return worker.outbox

    def send(self, worker: WorkerView, command: pb.Command) -> None:
        self.outbox(worker).commands.append(command)

    def take_addressees(self) -> Iterable[WorkerView]:
        """The workers whose outboxes have gained something since the last call."""
        addressees, self._addressees = self._addressees, {}
        return addressees

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.jobs[job.id], job.submitted_at = job, self._now
            self.waiting.add(job)
            if job.follows:
                self.jobs[job.follows].followers.append(job.id)
        self._place_waiting()

    def cancel(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            if job := self.jobs.get(job_id):
                self._end(job)
        self._place_waiting()

    def fail_all(self, error: KvrelayError, among: Iterable[Job] | None = None) -> None:
        for job in list(self.jobs.values() if among is None else among):
            self._fail(job, error)

    def add_worker(self, worker: WorkerView) -> None:
        worker.heard_at = worker.ticked_at = self._now
        self._assignments_on[worker] = {}
        self.workers.add(worker)
        self._pacing.tell(worker, self._now)
        self._on_opened_or_closed(worker)
        self._place_waiting()

    def set_retired(self, worker: WorkerView, is_retired: bool) -> None:
        """A retired worker gets no new job."""
        if worker.is_retired != is_retired:
            worker.is_retired = is_retired
            self._on_opened_or_closed(worker)
            self._place_waiting()

    def set_outdated(self, worker: WorkerView, is_outdated: bool) -> None:
        if worker.is_outdated != is_outdated:
            worker.is_outdated = is_outdated
            self._on_opened_or_closed(worker)
            self._place_waiting()

    def remove_worker(self, worker: WorkerView) -> None:
        self.workers.remove(worker)
        self._missed.clear()
        for assignment in [*reversed(self._assignments_on[worker])]:  # So that the oldest is queued first.
            job = assignment.job
            if assignment is job.receiver:
                self._forget(assignment)
            elif assignment.isolated and assignment.admitted and not worker.load.draining:
                reason = "workers were lost three times while they ran it, the last time with nothing else"
                self._fail(job, AbortedError(f"this request was stopped, because {reason}"))
            else:
                if assignment is job.owner and not worker.load.draining:
                    job.count_loss()
                self.totals["failovers"] += 1
                self._requeue(job)
        del self._assignments_on[worker]
        self._hand_ons.remove_worker(worker)
        for workers in (self._addressees, self._draining, self._crowded):
            workers.pop(worker, None)
        self._place_waiting()

    def on_report(self, worker: WorkerView, report: pb.AttachResponse, now: float) -> None:
        self._now, was_draining, assignments = now, worker.is_draining, self._assignments
        if report.HasField("load"):
            self._on_load(worker, report.load)
        if report.HasField("cache"):
            self.workers.note_cache(worker, report.cache)
        for event in report.events:
            if (assignment := assignments.get(event.key)) is None:
                self._hand_ons.on_event(worker, event, now)
                continue
            # Nearly every event has tokens, and asking for its kind would cost as much as reading them.
            if token_ids := (tokens := event.tokens).token_ids[:]:
                self._on_tokens(assignment, token_ids, tokens)
                continue
            match event.WhichOneof("kind"):
                case "accepted":
                    worker.settle(assignment.key)
                    self._missed.clear()
                case "admitted":
                    if seconds := event.admitted.fetch_seconds_per_token:
                        worker.note_fetch(seconds)
                    self._on_admitted(assignment, event.admitted.cached_tokens)
                case "arrived":
                    self._on_arrived(assignment, event.arrived.tokens)
                case "dropped":
                    self._on_dropped(assignment, event.dropped)
                case "rejected":
                    self._end(assignment.job)
                    assignment.job.output.reject(event.rejected.reason)
        if worker.is_draining and not was_draining:
            self._evacuate(worker)
        self._place_waiting()

    def tick(self, now: float) -> None:
        self._now, patience = now, self.patience
        if any(worker.is_outdated and worker.is_open for worker in self.workers.samples):
            self.waiting.restart_clocks(now)
        for job in self.waiting.stranded_before(now - patience.for_a_worker):
            self._fail(job, self._why_stranded(job, patience.for_a_worker))
        for job in self._overdue(self.waiting.stranded):
            self._fail(job, self._why_stranded(job, patience.for_its_turn))
        for job in self._overdue(self.waiting.queued):
            self._fail(job, OverloadedError(f"no worker had room within {patience.for_its_turn:g} s"))
        # As often as news comes, which is the more seldom the more workers there are.
        if now - self._surveyed_at >= self._pacing.pace(now).news_seconds:
            self._surveyed_at = now
            for worker in self.workers:
                worker.tick(now)
            if self.placement == "adaptive":
                self._roles.follow(self.workers, now)
        for worker in self._draining:
            self._evacuate(worker)
        self._hand_ons.tick(now)
        self._make_way_for_prompts()
        self._missed.clear()  # Predictions, targets and caches drift too.
        self._place_waiting()

    def _on_load(self, worker: WorkerView, load: pb.WorkerLoad) -> None:
        before, worker.heard_at = worker.load, self._now
        worker.update(load)
        if before.adapters_loaded or load.adapters_loaded:
            self.workers.note_adapters(worker, before.adapters_loaded, load.adapters_loaded)
        self.totals["kv_bytes_moved"] += max(0, load.kv_bytes_received - before.kv_bytes_received)
        if worker.is_draining != before.draining or load.fault != before.fault:
            self._on_opened_or_closed(worker)
        elif has_gained_room(before, load):
            self._on_room(worker)
        if self.placement == "adaptive" and _is_crowded(worker):
            self._crowded[worker] = None
        self._pacing.tell(worker, self._now)

    def _on_opened_or_closed(self, worker: WorkerView) -> None:
        """Closing counts as room, since jobs that preferred it may now go elsewhere."""
        self.workers.regroup(worker)
        if worker.is_draining:
            self._draining[worker] = None
        self.waiting.rescue(worker)
        self._on_room(worker)

    def _on_room(self, worker: WorkerView) -> None:
        self.workers.note_room(worker)
        self._missed.clear()

    def _overdue(self, jobs: Iterable[Job]) -> list[Job]:
        """A job that has begun is owed its end, however long ago it came."""
        expiry = self._now - self.patience.for_its_turn
        return [job for job in jobs if job.submitted_at <= expiry and not job.origin]

    def _place_waiting(self) -> None:
        interactive, batch = self.waiting.interactive, self.waiting.batch
        if not (interactive or batch):
            return
        self._place_from(batch, submitted_by=self._now - _AGEING_SECONDS)
        self._place_from(interactive)
        if not interactive.first or self.workers.has_throughput_pool:
            self._place_from(batch)

    def _place_from(self, turns: Turns, submitted_by: float = math.inf) -> None:
        while (job := turns.first) and job.submitted_at <= submitted_by:
            if job in self._missed:
                return
            if not (able := self._able(job)):
                self.waiting.strand(job, self._now)
                continue
            if (route := choose_route(self.placement, job, able)) is None:
                self._on_miss(job, able)
                return
            turns.place(job)
            owner = job.owner = self._assign(job, route.worker, route.demand)
            if route.receiver:
                owner.hands_off, job.receiver = True, self._assign(job, *route.receiver)
            submit = self._command(owner).submit
            submit.hand_off, submit.alone = owner.hands_off, owner.isolated
            submit.sequence.CopyFrom(job.sequence)
            submit.waited_seconds = self._now - job.submitted_at
            if peer := route.peer:
                submit.peer_prefix.addresses.extend(peer.addresses)
                submit.peer_prefix.blocks = (job.length - route.demand.prompt_tokens) // peer.block_size

    def _on_miss(self, job: Job, tried: list[WorkerView]) -> None:
        self._missed.add(job)
        self.workers.note_miss(job, tried)
        self._pacing.note_miss(tried, self._now)

    def _evacuate(self, worker: WorkerView) -> None:
        """What cannot migrate yet stays, and is tried again at the next tick."""
        for assignment in [*reversed(self._assignments_on[worker])]:
            job = assignment.job
            if assignment is not job.owner:
                continue
            if not (able := self._able(job)):
                # The request's other choices could not join it here, so it starts afresh while it can.
                if job.weights and not job.weights.is_final and any(map(job.fits, self.workers.samples)):
                    self._requeue(job)
            elif not assignment.admitted:
                self._requeue(job)
            elif assignment.can_migrate:
                destinations = destinations_for(assignment, able)
                self._migrate(assignment, choose_destination(self.placement, job, destinations))

    def _make_way_for_prompts(self) -> None:
        """A prefill worker decodes while it is idle, and gives those streams up when it no longer is."""
        self._crowded = dict.fromkeys(filter(_is_crowded, self._crowded))
        for worker in self._crowded:
            owners = (one for one in self._assignments_on[worker] if one.has_tokens and one.can_migrate)
            for owner in [one for one in owners if not one.job.is_batch][:_MIGRATIONS_PER_TICK]:
                decoders = self.workers.shortlist(owner.job, role="decode")
                self._migrate(owner, better_home(owner.job, worker, destinations_for(owner, decoders)))

    def _migrate(self, owner: Assignment, destination: WorkerView | None) -> None:
        if destination:
            owner.job.receiver = self._assign(owner.job, destination, owner.job.demand(prompt=False))
            self._command(owner).offer.SetInParent()

    def _able(self, job: Job) -> list[WorkerView]:
        able = self.workers.shortlist(job, seeks_room=self._pacing.is_short_of_room(self._now))
        if not job.lacking_adapter:
            return able
        return [one for one in able if one not in job.lacking_adapter] or able

    def _on_admitted(self, owner: Assignment, cached_tokens: int) -> None:
        job, owner.admitted = owner.job, True
        job.output.admitted(cached_tokens)
        if owner.isolated:  # From here on, the worker's loss is this job's doing.
            self._command(owner).resume.SetInParent()
        elif (receiver := job.receiver) and not receiver.told:
            receiver.admitted, receiver.told = True, job.length
            order = self._command(receiver).receive
            order.sequence.CopyFrom(job.sequence)
            order.sequence.cache_salt = job.salt_for_transfer(owner.worker, receiver.worker)
            order.source_address, order.source_key = owner.worker.address, owner.key
            order.source_rank_addresses.extend(owner.worker.info.rank_addresses)

    def _on_tokens(self, assignment: Assignment, token_ids: list[int], tokens: pb.Event.Tokens) -> None:
        job = assignment.job
        known = job.token_ids
        if assignment is not job.owner or tokens.position != len(known):
            self._fail(job, KvrelayError(f"worker {assignment.worker.id} sent a token out of turn"))
            return
        if (count := len(token_ids)) == 1:  # Several times faster than `extend`.
            known.append(token_ids[0])
        else:
            known.extend(token_ids)
        assignment.served[job.tenant] += count
        if not assignment.has_tokens:
            self._on_first_tokens(assignment)
        if job.output.push(token_ids, tokens):
            self._end(job)
        elif not tokens.paused:
            if assignment.isolated and not job.is_suspect:
                self._requeue(job)
        elif (receiver := job.receiver) and receiver.told:
            self._command(receiver).resume.CopyFrom(pb.Command.Resume(token_ids=known[receiver.told :]))
            job.source, job.owner, job.receiver, receiver.told = assignment, receiver, None, len(known)
            receiver.resumed_at = self._now
            self._release_source_if_copied(job)
        else:
            self._requeue(job)

    def _on_first_tokens(self, assignment: Assignment) -> None:
        job, info, assignment.has_tokens = assignment.job, assignment.worker.info, True
        job.sequence.score_prompt = False
        if job.weights:
            job.weights.is_final = True
        self.waiting.call_followers(job)
        is_alike = job.origin is None or job.origin.numerics_id == info.numerics_id
        if job.origin != (origin := Origin(info.weights_id, info.numerics_id if is_alike else MIXED)):
            job.origin = origin
            job.output.set_origin(origin)

    def _on_arrived(self, assignment: Assignment, tokens: int) -> None:
        job, assignment.arrived = assignment.job, tokens
        job.output.kv_arrived()
        if assignment is job.receiver and job.owner and not job.owner.hands_off:
            job.owner.hands_off = True
            self.totals["migrations"] += 1
            self._command(job.owner).pause.SetInParent()
        self._release_source_if_copied(job)

    def _on_dropped(self, assignment: Assignment, dropped: pb.Event.Dropped) -> None:
        job, was_receiver = assignment.job, assignment is assignment.job.receiver
        job.failed_transfers += dropped.move_failed
        if dropped.move_failed and was_receiver and job.owner:
            job.owner.failed_destinations.append(assignment.worker.info.id)
        self._forget(assignment)
        if dropped.adapter_fault:
            is_last = assignment.worker in job.lacking_adapter or len(job.lacking_adapter) >= _WORKERS_TO_TRY
            job.lacking_adapter += (assignment.worker,)
            if is_last and not job.owner:
                self._fail(job, AbortedError(f"the adapter cannot be loaded: {dropped.adapter_fault}"))
                return
        if not (was_receiver or job.owner):
            self._requeue(job)

    def _release_source_if_copied(self, job: Job) -> None:
        # The last token has no KV yet.
        if job.source and job.owner and job.owner.arrived >= job.owner.told - 1:
            job.owner.worker.note_lag(
                job.source.worker.info.id, (self._now - job.owner.resumed_at) / job.length
            )
            self._release(job.source)

    def _why_stranded(self, job: Job, seconds: float) -> KvrelayError:
        waited, ready = f"within {seconds:g} s", self.ready_weights
        if job.weights_id and ready and job.weights_id not in ready:
            return AbortedError(f"the weights that this reply began on are gone, and did not return {waited}")
        causes = (
            one.load.fault or "the cluster is asleep" * one.info.is_asleep for one in self.workers.samples
        )
        cause = next((f": {one}" for one in causes if one), "")
        return UnavailableError(f"no worker that can run this request was ready {waited}{cause}")

    def _requeue(self, job: Job) -> None:
        self._release_all(job)
        self.waiting.add_first(job)

    def _fail(self, job: Job, error: KvrelayError) -> None:
        self._end(job)
        job.output.fail(error)

    def _end(self, job: Job) -> None:
        self._release_all(job)
        self.waiting.call_followers(job)
        self.waiting.remove(job)
        del self.jobs[job.id]

    def _assign(self, job: Job, worker: WorkerView, demand: Demand) -> Assignment:
        job.epoch += 1
        key = f"{job.id}/{job.epoch}"
        worker.promise(key, demand)
        if weights := job.weights:
            weights.id, weights.assignments = weights.id or worker.info.weights_id, weights.assignments + 1
        assignment = Assignment(key, job, worker, self.waiting.turns_of(job).served, demand.isolated)
        self._assignments[key], self._assignments_on[worker][assignment] = assignment, None
        return assignment

    def _release_all(self, job: Job) -> None:
        for assignment in (job.owner, job.receiver, job.source):
            if assignment:
                self._release(assignment)

    def _release(self, assignment: Assignment) -> None:
        self._command(assignment).release.SetInParent()
        self._forget(assignment)

    def _forget(self, assignment: Assignment) -> None:
        worker = assignment.worker
        del self._assignments[assignment.key], self._assignments_on[worker][assignment]
        if assignment.key in worker.promised:
            worker.settle(assignment.key)
            self.workers.note_room(worker)
        self._missed.clear()
        job = assignment.job
        job.owner, job.receiver, job.source = (
            None if other is assignment else other for other in (job.owner, job.receiver, job.source)
        )
        if weights := job.weights:
            weights.assignments -= 1
            if not (weights.assignments or weights.is_final):
                weights.id = None
                for sample in self.workers.samples:
                    self.waiting.rescue(sample)

    def _command(self, assignment: Assignment) -> pb.Command:
        """To fill in. A command that is built elsewhere costs a copy of its tokens."""
        return self.outbox(assignment.worker).commands.add(key=assignment.key)


def _is_crowded(worker: WorkerView) -> bool:
    return (
        worker.role == "prefill"
        and worker.streams > 0
        and worker.prompt_tokens >= worker.info.max_step_tokens
    )
