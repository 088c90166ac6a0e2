"""Keeps what admins change at run time alike in all routers and workers, over their own links. No I/O.

Every member has all the facts, so a newcomer learns them from any other, and they last while one member does.
News is flooded. A member answers whoever told it only when all that it told have answered, so the first
member learns when the whole cluster has it. That is the echo algorithm.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from kvrelay.v1 import worker_pb2 as pb


@dataclass
class _Wave:
    on_spread: Callable[[], None]
    unanswered: int = 1

    def count_answer(self) -> None:
        self.unanswered -= 1
        if not self.unanswered:
            self.on_spread()


@dataclass(eq=False)
class Neighbour:
    send: Callable[[pb.Gossip], None]
    owes: dict[int, _Wave] = field(default_factory=dict)


class Gossip:
    def __init__(self) -> None:
        self.facts: dict[str, pb.Fact] = {}
        self.on_change: list[Callable[[pb.Fact], None]] = []
        self._neighbours: dict[Neighbour, None] = {}
        self._numbers = itertools.count(1)

    def greeting(self) -> pb.Gossip:
        return pb.Gossip(facts=self.facts.values())

    def publish(self, fact: pb.Fact, now_ns: int, on_spread: Callable[[], None]) -> None:
        """It replaces the known one even if this member's clock is behind."""
        known = self.facts.get(fact.key)
        fact.version = max(now_ns, known.version + 1 if known else 0)
        self._spread([fact], None, on_spread)

    def hear(self, neighbour: Neighbour, message: pb.Gossip) -> None:
        if neighbour not in self._neighbours:
            self._neighbours[neighbour], theirs = None, {one.key: one for one in message.facts}
            # These came after our greeting.
            if missed := [one for key, one in self.facts.items() if _replaces(one, theirs.get(key))]:
                neighbour.send(pb.Gossip(facts=missed))
        if wave := neighbour.owes.pop(message.spread, None):
            wave.count_answer()
        self._spread(message.facts, neighbour, partial(self._answer, neighbour, message.number))

    def learn(self, facts: Iterable[pb.Fact]) -> None:
        self._spread(facts, None, lambda: None)

    def meet(self, neighbour: Neighbour, greeting: pb.Gossip) -> None:
        """For the side that speaks second."""
        self.learn(greeting.facts)
        self._neighbours[neighbour] = None
        neighbour.send(self.greeting())

    def leave(self, neighbour: Neighbour) -> None:
        self._neighbours.pop(neighbour, None)
        while neighbour.owes:
            neighbour.owes.popitem()[1].count_answer()

    def _spread(
        self, facts: Iterable[pb.Fact], source: Neighbour | None, on_spread: Callable[[], None]
    ) -> None:
        news, wave = [one for one in facts if _replaces(one, self.facts.get(one.key))], _Wave(on_spread)
        for fact in news:
            self.facts[fact.key] = own = pb.Fact()
            own.CopyFrom(fact)  # Or it would keep its whole message alive.
            for listener in self.on_change:
                listener(own)
        for neighbour in self._neighbours if news else ():
            if neighbour is not source:
                neighbour.owes[number := next(self._numbers)] = wave
                wave.unanswered += 1
                neighbour.send(pb.Gossip(facts=news, number=number))
        wave.count_answer()

    def _answer(self, neighbour: Neighbour, number: int) -> None:
        if number and neighbour in self._neighbours:
            neighbour.send(pb.Gossip(spread=number))


def _replaces(new: pb.Fact, old: pb.Fact | None) -> bool:
    if old is None or new.version != old.version:
        return old is None or new.version > old.version
    return new.SerializeToString() > old.SerializeToString()
