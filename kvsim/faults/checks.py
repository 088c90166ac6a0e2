"""What must hold, whatever the faults. Some checks read private state, as an audit must."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, product

from kvengine.plan import Chunk, Plan
from kvengine.sequence import SHARED
from kvrelay.blocks import DEVICE, DISK, HOST, TIERS, in_bounded_group, short_hash
from kvrelay.errors import AbortedError, UnavailableError
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.clients import CANCELLED, FINISHED, Clients, Completion, Ending
from kvsim.cluster.fake_device import Kv, expected_tokens, kv_of
from kvsim.cluster.network import End, Node
from kvsim.cluster.router import Router
from kvsim.cluster.worker import Worker
from kvsim.cluster.world import World
from router.dispatch.workers import WorkerView

_LOSSES_TO_ABORT = 3


class ViolationError(Exception):
    def __init__(self, check: str, detail: str) -> None:
        super().__init__(detail)
        self.check = check


def watch(world: World, clients: Clients, killers: Collection[Completion]) -> None:
    """From now on, the event that breaks a rule raises `ViolationError`."""
    world.hooks.acted.add(_check_node)
    world.hooks.step_began.add(_check_isolation)
    _Contents(world, clients)
    _Endings(world, clients, killers)


def leftovers(world: World, clients: Clients) -> Iterator[str]:
    """Once the faults stop, this must come to yield nothing."""
    yield from (f"{one.name} has not ended" for one in clients.completions if one.ending is None)
    if world.in_transit:
        yield "messages are in transit"
    for router in world.routers:
        dispatcher, views = router.dispatcher, router.dispatcher.workers
        yield from _remaining(
            router,
            jobs=dispatcher.jobs or dispatcher.waiting,
            assignments=dispatcher._assignments or dispatcher._hand_ons.by_source,
            promises=any(view.promised or any(vars(view._promised).values()) for view in views),
            commands=any(view.outbox.commands for view in views),
            worker_load=any(
                view.sequences or view.prompt_tokens or view.streams or view.is_reserved for view in views
            ),
            stale_news=any(_is_stale(view, world.nodes.get(view.address)) for view in views),
        )
    for worker in world.workers:
        state, scheduler = worker.state, worker.state.scheduler
        yield from _remaining(
            worker,
            a_freeze=worker.is_frozen,
            a_drain=state.draining,  # One that has drained exits.
            sequences=state._router_of or scheduler.active or scheduler.waiting,
            blocks=scheduler.cache.pool.used or scheduler.spare_blocks != scheduler.cache.pool.total,
            windows_or_state=(bounded := scheduler.cache.bounded) and bounded.pool.used,
            a_backlog=scheduler.backlog_tokens or scheduler.is_isolating,
            transfers=state.receiver.incoming
            or state.loader.incoming
            or state.loader._peers
            or worker.loop.tasks,
            copies=state.tiers.copies or scheduler.cache.loads,
            held_tiers=any(
                one.pools[HOST].used
                or one.pools[DISK].used != len(one.unwritable)
                or one.saving
                or one.writing
                for one in state.tiers._groups
            ),
            reports=state.reports._urgent or state.reports.next_turn_at < math.inf,
        )


def _is_stale(view: WorkerView, worker: Node | None) -> bool:
    if not isinstance(worker, Worker):
        return True
    tiers, cached = worker.state.tiers, {}
    for group, tier in product(range(len(worker.device.pools)), TIERS[::-1]):
        names = map(short_hash, tiers.pools(group)[tier].cached_hashes)
        cached.update(dict.fromkeys(map(in_bounded_group, names) if group else names, tier))
    return view.load != worker.state.load() or view.cached != cached


def _remaining(node: Node, **things: object) -> Iterator[str]:
    return (f"{node.address} has {name.replace('_', ' ')}" for name, left in things.items() if left)


def _check_node(node: Node) -> None:
    if isinstance(node, Router):
        _check_sources(node)
    elif isinstance(node, Worker) and node.is_alive:
        _check_blocks(node)


def _check_blocks(worker: Worker) -> None:
    scheduler, pool = worker.state.scheduler, worker.state.scheduler.cache.pool
    of_steps = [block for step in scheduler._in_flight for one in step.to_release for block in one.blocks]
    held = of_steps + [block for one in scheduler.cache.unreleased for block in one.blocks]
    for sequence in chain(scheduler.running.values(), scheduler.held.values()):
        held += sequence.blocks
    holders = dict.fromkeys(held, 1)
    if len(holders) < len(held):  # Counting is slow, and few blocks are shared.
        holders = dict(Counter(held))
    if holders != pool._holders:
        raise ViolationError("blocks conserved", f"{worker.address} counts {pool._holders}, not {holders}")
    if pool.used + len(pool._blank) + len(pool._evictable) + len(pool._set_aside) != len(pool.generations):
        raise ViolationError("blocks conserved", f"{worker.address} has lost or doubled a free block")
    for copy in scheduler.cache.tiers.copies:
        if (copy.group, copy.target) == (0, DEVICE) and not holders.keys() >= set(copy.targets):
            raise ViolationError("blocks conserved", f"{worker.address} has freed blocks under a load")
    for plan, *_ in worker.in_flight:
        for chunk in plan:
            if chunk.key not in scheduler.running and not set(chunk.blocks).issubset(of_steps):
                raise ViolationError("blocks conserved", f"{chunk.key}'s were freed under a step in flight")


def _check_sources(router: Router) -> None:
    """An early release corrupts nothing, since the pull then fails, so no other check would see it."""
    for job in router.dispatcher.jobs.values():
        if (owner := job.owner) and owner.arrived < owner.told - 1 and not job.source:
            raise ViolationError("source kept", f"{owner.key} lost its source before the KV had arrived")


def _check_isolation(worker: Worker, plan: Plan) -> None:
    scheduler = worker.state.scheduler
    for sequence in scheduler.running.values():
        if sequence.isolation is not SHARED and scheduler.active > 1:
            raise ViolationError("suspects alone", f"{sequence.key} has company on {worker.address}")


class _Contents:
    """Compares tokens and KV with those of a run that nothing disturbed."""

    def __init__(self, world: World, clients: Clients) -> None:
        self._clients = clients
        self._kv: dict[Completion, list[Kv]] = {}
        for completion in clients.completions:
            request = completion.request
            reply = expected_tokens(request.prompt, request.params, completion.choice)
            self._kv[completion] = kv_of((*request.prompt, *reply))
        world.hooks.step_ran.add(self._check_step)
        world.hooks.piece_read.add(self._check_kv)
        clients.got_tokens.add(self._check_tokens)

    def _check_step(self, worker: Worker, plan: Plan) -> None:
        for chunk in plan:
            context = range(chunk.position)
            self._check_kv(chunk.key, context, worker.device.read(chunk.blocks, context))
        for chunk in worker.device.settled(plan) if worker.spec.limits.bounded_blocks else ():
            self._check_bounded(worker, chunk)

    def _check_bounded(self, worker: Worker, chunk: Chunk) -> None:
        pool, window = worker.device.pools[1], worker.spec.limits.window
        if chunk.position > len(self._kv[self._clients.completion_of(chunk.key)]):
            return  # It follows drafts that were accepted past a stop token, and its result is dropped.
        if window:
            seen = range(max(0, chunk.position - window + 1), chunk.position)
            self._check_kv(chunk.key, seen, pool.read(chunk.window_blocks or [], seen))
        elif chunk.position:
            [state] = pool.read([chunk.state.source], range(1))
            if state != self._kv[self._clients.completion_of(chunk.key)][chunk.position - 1]:
                raise ViolationError("own state", f"{chunk.key} went on at {chunk.position} from {state}")

    def _check_kv(self, key: str, positions: range, values: list[Kv]) -> None:
        if values != self._kv[self._clients.completion_of(key)][positions.start : positions.stop]:
            raise ViolationError("own KV", f"{positions} of {key} were read as {values}")

    def _check_tokens(self, completion: Completion, position: int, token_ids: list[int]) -> None:
        if completion.ending is not None:
            raise ViolationError("ends once", f"{completion.name} got tokens after its end")
        due_at = len(completion.request.prompt) + len(completion.tokens)
        due = list(self._kv[completion][-1][due_at : due_at + len(token_ids)])
        if (position, token_ids) != (due_at, due):
            detail = f"{completion.name} got {token_ids} at {position}, not {due} at {due_at}"
            raise ViolationError("same tokens", detail)


class _Endings:
    """Judges each failure by the messages that the router saw, not by the dispatcher's own account."""

    def __init__(self, world: World, clients: Clients, killers: Collection[Completion]) -> None:
        self._world, self._clients, self._killers = world, clients, killers
        self._placed: dict[End, set[str]] = {}
        self._sent_alone: set[str] = set()
        self._admitted: set[str] = set()
        self._losses = Counter[Completion]()
        self._lost_alone_at: dict[Completion, float] = {}
        self._unready_since: dict[Node, float] = {}
        world.hooks.sent.add(self._on_sent)
        world.hooks.received.add(self._on_received)
        world.hooks.lost.add(self._on_lost)
        world.hooks.acted.add(self._note_readiness)
        clients.ended.add(self._judge)

    def _on_sent(self, end: End, message: object) -> None:
        if isinstance(message, pb.AttachRequest):
            placed = self._placed.setdefault(end, set())
            for command in message.commands:
                if (kind := command.WhichOneof("kind")) in ("submit", "receive"):
                    placed.add(command.key)
                elif kind == "release":
                    placed.discard(command.key)
                if kind == "submit" and command.submit.alone:
                    self._sent_alone.add(command.key)

    def _on_received(self, end: End, message: object) -> None:
        if end in self._placed and isinstance(message, pb.AttachResponse):
            for event in message.events:
                if (kind := event.WhichOneof("kind")) == "admitted":
                    self._admitted.add(event.key)
                elif kind == "dropped":
                    self._placed[end].discard(event.key)

    def _on_lost(self, end: End) -> None:
        for key in self._placed.pop(end, ()):
            completion = self._clients.completion_of(key)
            self._losses[completion] += 1
            if key in self._sent_alone and key in self._admitted:
                self._lost_alone_at[completion] = self._world.clock.now

    def _note_readiness(self, node: Node) -> None:
        if isinstance(node, Router):
            for view in node.dispatcher.workers:
                if not view.load.draining:
                    self._unready_since.pop(node, None)
                    return
            self._unready_since.setdefault(node, self._world.clock.now)

    def _judge(self, completion: Completion, ending: Ending) -> None:
        if completion.ending is not None:
            detail = f"{completion.name} ended as {completion.ending!r}, then as {ending!r}"
            raise ViolationError("ends once", detail)
        if ending == CANCELLED or (isinstance(ending, UnavailableError) and self._was_stranded(completion)):
            return
        if isinstance(ending, AbortedError) and self._was_lost_alone(completion):
            return
        if completion in self._killers:
            raise ViolationError("killers aborted", f"{completion.name} ended as {ending!r}")
        if ending != FINISHED:
            raise ViolationError("innocents spared", f"{completion.name} ended as {ending!r}")

    def _was_lost_alone(self, completion: Completion) -> bool:
        just_now = self._lost_alone_at.get(completion) == self._world.clock.now
        return just_now and self._losses[completion] >= _LOSSES_TO_ABORT

    def _was_stranded(self, completion: Completion) -> bool:
        if (router := completion.router) is None or router not in self._unready_since:
            return False
        waited = self._world.clock.now - max(self._unready_since[router], completion.sent_at)
        # The dispatcher knows the time only as of its last tick.
        return waited >= router.spec.patience.for_a_worker - 1.001 * self._world.timing.tick
