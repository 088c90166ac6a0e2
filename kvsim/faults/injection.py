"""Breaks the world at seeded times, and restarts whatever exits."""

from collections.abc import Callable
from random import Random

from kvengine.cache.tiers import Copy
from kvengine.plan import Plan
from kvrelay.blocks import DEVICE, DISK
from kvsim.cluster.clients import Clients, Completion
from kvsim.cluster.fake_device import expected_tokens
from kvsim.cluster.hooks import Hook
from kvsim.cluster.network import End, Node
from kvsim.cluster.router import Router
from kvsim.cluster.transport import PULL
from kvsim.cluster.worker import Worker
from kvsim.cluster.world import World

# After this, only killers do harm, and for as long again the mishaps of loads.
LAST_FAULT_AT = 0.8


class Faults:
    def __init__(self, world: World, clients: Clients, rng: Random) -> None:
        self.injected: Hook[str, str] = Hook()  # The kind, and whom it hit.
        # A worker dies when it computes this position of the completion, or a later one.
        self.killers: dict[Completion, int] = {}
        self._world, self._clients, self._rng = world, clients, rng
        self._pull_failure_rate = rng.choice([0, 0, 0.03, 0.3])
        self._load_mishap_rate = rng.choice([0, 0.1, 0.5])
        world.hooks.copy_began.add(self._maybe_spoil_load)
        world.hooks.exited.add(self._restart)
        world.hooks.received.add(self._maybe_spoil_pull)
        world.hooks.step_ran.add(self._die_of_killers)
        self._choose_killers()
        self._schedule()

    def _choose_killers(self) -> None:
        completions = self._clients.completions
        for killer in self._rng.sample(completions, self._rng.choice([0, 0, 0, 0, 1, 1, 2])):
            request = killer.request
            reply = expected_tokens(request.prompt, request.params, killer.choice)[: request.stop_after]
            self.killers[killer] = self._rng.randrange(len(request.prompt) + len(reply) - 1)

    def _schedule(self) -> None:
        # Each seed has a few kinds, so that some seeds pile up the same fault.
        kinds = [self._crash, self._freeze, self._cut_router, self._cut_peers, self._lose_router]
        kinds += [self._cancel, self._break_disk, self._drain, self._drain, self._drain]
        kinds = self._rng.sample(kinds, self._rng.randint(1, 5))
        span = self._rng.choice([LAST_FAULT_AT / 3, LAST_FAULT_AT])
        for _ in range(self._rng.randint(0, 8)):
            self._world.clock.at(self._rng.uniform(0, span), self._strike, self._rng.choice(kinds))

    def _strike(self, fault: Callable[[Worker, Router], None]) -> None:
        workers, routers = self._world.workers, self._world.routers
        if workers and routers:
            # An idle worker's troubles show little.
            weights = [1 + 3 * worker.state.scheduler.active for worker in workers]
            fault(self._rng.choices(workers, weights)[0], self._rng.choice(routers))

    def _crash(self, worker: Worker, router: Router) -> None:
        self.injected.fire("crash", worker.address)
        self._kill(worker)

    def _lose_router(self, worker: Worker, router: Router) -> None:
        self.injected.fire("router loss", router.address)
        self._kill(router)

    def _freeze(self, worker: Worker, router: Router) -> None:
        if not worker.is_frozen:
            self.injected.fire("freeze", worker.address)
            worker.freeze()
            self._world.clock.after(self._outage(), worker.wake if self._rng.random() < 0.7 else worker.exit)

    def _cut_router(self, worker: Worker, router: Router) -> None:
        self.injected.fire("router link cut", f"{router.address} {worker.address}")
        self._world.cut(router.address, worker.address, self._outage())

    def _cut_peers(self, worker: Worker, router: Router) -> None:
        if others := [other.address for other in self._world.workers if other is not worker]:
            pulling = [end.far_address for end in worker.ends if end.service == PULL]
            peer = self._rng.choice(pulling or others)
            self.injected.fire("worker link cut", f"{worker.address} {peer}")
            self._world.cut(worker.address, peer, self._outage())

    def _drain(self, worker: Worker, router: Router) -> None:
        self.injected.fire("drain", worker.address)
        if self._rng.random() < 0.5:
            worker.do(worker.drain)  # As on a signal.
        else:
            router.do(router.drain_worker, worker.address)

    def _break_disk(self, worker: Worker, router: Router) -> None:
        self.injected.fire("bad disk", worker.address)
        disk, worker.tiers.fails_writes = worker.spec.disk, self._rng.random() < 0.5
        for slot in self._rng.sample(sorted(disk), len(disk) // 3):
            disk[slot] = disk[slot][0][1:] + b"!", []

    def _cancel(self, worker: Worker, router: Router) -> None:
        reply = self._rng.choice(self._clients.replies)
        self.injected.fire("cancel", reply[0].request.name)
        self._clients.cancel(reply)

    def _maybe_spoil_pull(self, end: End, message: object) -> None:
        if end.service != PULL or self._world.clock.now > LAST_FAULT_AT or not end.far:
            return
        if self._rng.random() >= self._pull_failure_rate:
            return
        source = end.far.node
        if isinstance(source, Worker) and end.far in source.transport.copies:
            self.injected.fire("skipped or repeated KV", f"{end.node.address} {end.far_address}")
            source.transport.copies[end.far] = self._rng.choice([0, 2])
        else:
            self.injected.fire("broken pull", f"{end.node.address} {end.far_address}")
            end.sever(0)

    def _maybe_spoil_load(self, worker: Worker, copy: Copy) -> None:
        """Loads are short and few, so a fault at a random time would hardly ever hit one."""
        if (
            copy.target != DEVICE
            or self._world.clock.now > 2 * LAST_FAULT_AT
            or self._rng.random() >= self._load_mishap_rate
        ):
            return
        if copy.source == DISK and self._rng.random() < 0.5:
            self.injected.fire("bad disk", worker.address)
            worker.spec.disk.pop((copy.group, self._rng.choice(copy.sources)), None)
        else:
            router = self._rng.choice(self._world.routers or [None])
            self._world.clock.after(0, self._cut_at_once, worker, router)

    def _cut_at_once(self, worker: Worker, router: Router | None) -> None:
        """The worker then frees all that the router gave it."""
        for end in [end for end in worker.ends if router and end.far_address == router.address]:
            self.injected.fire("router link cut", f"{end.far_address} {worker.address}")
            end.sever(0)

    def _die_of_killers(self, worker: Worker, plan: Plan) -> None:
        for chunk in plan if self.killers else ():
            fatal = self.killers.get(self._clients.completion_of(chunk.key))
            # An unsettled chunk moves on by as many drafts as the step before accepts.
            if fatal is not None and chunk.position + len(chunk.spare_draws) + len(chunk) > fatal:
                self.injected.fire("killer", f"{chunk.key} on {worker.address}")
                self._kill(worker)
                return

    def _kill(self, node: Node) -> None:
        if self._rng.random() < 0.3:  # Its host went too, so nothing tells its peers.
            for end in node.ends:
                end.sever(self._world.timing.ping_timeout)
        node.exit()

    def _restart(self, node: Node) -> None:
        assert isinstance(node, Worker | Router)
        self._world.clock.after(self._outage(), self._world.start, node.spec)

    def _outage(self) -> float:
        """Shorter or longer than the ping timeout, and than the least patience."""
        return self._rng.uniform(0.01, 0.45)
