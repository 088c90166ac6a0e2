"""Counts what a run reached, since checks prove nothing about paths that no seed takes."""

from collections import Counter

from kvengine.plan import Plan
from kvengine.sequence import SHARED
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.clients import Clients, Completion, Ending
from kvsim.cluster.network import End, Node
from kvsim.cluster.router import Router
from kvsim.cluster.worker import Worker
from kvsim.cluster.world import World
from kvsim.faults.injection import Faults


class Tally:
    def __init__(self, world: World, clients: Clients, faults: Faults) -> None:
        self._counts = Counter[str]()
        self._nodes: list[Node] = []
        self._accepted: set[str] = set()
        self._arrived: set[str] = set()
        self._ran_alone: set[str] = set()
        self._killers = faults.killers
        world.hooks.started.add(self._nodes.append)
        world.hooks.sent.add(self._on_sent)
        world.hooks.step_began.add(self._on_step)
        clients.ended.add(self._on_end)
        faults.injected.add(lambda kind, victim: self._counts.update([f"fault: {kind}"]))

    def counts(self) -> Counter[str]:
        counts = self._counts.copy()
        counts["suspects run alone"] = len(self._ran_alone)
        for node in self._nodes:
            if isinstance(node, Router):
                counts.update(node.dispatcher.totals)
            elif isinstance(node, Worker):
                counts["preemptions"] += node.state.scheduler.preemptions
                for source, name in enumerate(("the device", "host memory", "disk", "a peer")):
                    counts[f"tokens from {name}"] += node.state.scheduler.cache.tokens_reused[source]
                counts["drafts accepted"] += node.state.load().guesses_accepted
                counts["workers drained"] += node.state.is_drained
        return counts

    def _on_sent(self, end: End, message: object) -> None:
        for event in message.events if isinstance(message, pb.AttachResponse) else ():
            match event.WhichOneof("kind"):
                case "accepted":
                    self._accepted.add(event.key)
                case "hot_prefixes":
                    self._counts["prefixes handed on"] += len(event.hot_prefixes.prefixes)
                case "arrived":
                    self._counts["tails pulled" if event.key in self._arrived else "transfers"] += 1
                    self._arrived.add(event.key)
                case "dropped" if event.key not in self._accepted and " prefix " not in event.key:
                    self._counts["refusals"] += 1
                case "dropped" if event.dropped.move_failed:
                    self._counts["failed transfers"] += 1

    def _on_step(self, worker: Worker, plan: Plan) -> None:
        self._counts["overlapped steps" if len(worker.in_flight) > 1 else "plain steps"] += 1
        self._counts["chunks behind drafts"] += sum(bool(chunk.spare_draws) for chunk in plan)
        if worker.state.scheduler.running[plan[0].key].isolation is not SHARED:
            self._ran_alone.add(plan[0].key)

    def _on_end(self, completion: Completion, ending: Ending) -> None:
        who = "killers" if completion in self._killers else "innocents"
        self._counts[f"{who} {ending if isinstance(ending, str) else ending.code}"] += 1
