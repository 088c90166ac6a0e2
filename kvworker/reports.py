"""What a worker tells each of its routers, and when. No I/O.

Events go at once, and only to the router that placed their sequence. *News* is the load and the changes to
the cache. It goes at once to a router whose own sequences have come or gone, and to all when the worker
drains. Otherwise it goes at the router's `Pace`, along with tokens if there are any. News of nothing is
never sent, so an idle worker is silent.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from kvrelay.loads import has_gained_room
from kvrelay.v1 import worker_pb2 as pb
from kvworker.kv_events import KvEvents

# Routers take turns to get news alone, so that its cost to the worker does not grow with their number.
TURN_SECONDS = 0.005


@dataclass(eq=False, slots=True)
class _Listener:
    router: Hashable
    load: pb.WorkerLoad  # The last that it was sent.
    told_at: float
    outbox: pb.AttachResponse = field(default_factory=pb.AttachResponse)
    news_seconds: float = 0
    room_seconds: float = 0
    takes_hot_prefixes: bool = False
    is_owed_news: bool = False
    is_being_written: bool = True
    # The counts of changes as of which it is known to have missed no news, and no gain of room.
    has_news_of: int = -1
    has_room_of: int = -1

    @property
    def news_at(self) -> float:
        return self.told_at + self.news_seconds

    @property
    def room_at(self) -> float:
        return self.told_at + self.room_seconds


class Reports:
    """Call `note_change` and `take` after any change, and `take` again at `next_turn_at`."""

    def __init__(self) -> None:
        self.kv_events = KvEvents()
        self.next_turn_at = math.inf
        self._listeners: dict[Hashable, _Listener] = {}
        self._urgent: dict[_Listener, None] = {}
        self._changes, self._last_turn_at = 0, -math.inf
        self._load: pb.WorkerLoad | None = None  # Counting it walks every sequence.

    def attach(self, router: Hashable, load: pb.WorkerLoad, now: float) -> None:
        """`load` is that of its greeting, which is now being written."""
        self._listeners[router] = _Listener(router, load, now, has_news_of=self._changes)
        self.kv_events.attach(router)
        if self.kv_events.has_news(router):
            self.owe_news(router)

    def detach(self, router: Hashable) -> None:
        self._urgent.pop(self._listeners.pop(router), None)
        self.kv_events.detach(router)

    def set_pace(self, router: Hashable, pace: pb.Pace) -> None:
        listener = self._listeners[router]
        listener.news_seconds, listener.room_seconds = pace.news_seconds, pace.room_seconds
        listener.takes_hot_prefixes = pace.takes_hot_prefixes

    @property
    def has_routers(self) -> bool:
        return bool(self._listeners)

    @property
    def taker_of_hot_prefixes(self) -> Hashable | None:
        return next((one.router for one in self._listeners.values() if one.takes_hot_prefixes), None)

    def outbox(self, router: Hashable) -> pb.AttachResponse:
        """To add events to. They are built in place, since a copy is slow."""
        self._urgent[listener := self._listeners[router]] = None
        return listener.outbox

    def owe_news(self, router: Hashable) -> None:
        self._urgent[listener := self._listeners[router]] = None
        listener.is_owed_news = True

    def owe_news_to_all(self) -> None:
        for router in self._listeners:
            self.owe_news(router)

    def owes(self, router: Hashable) -> bool:
        return self._listeners[router] in self._urgent

    def note_change(self) -> None:
        self._changes, self._load = self._changes + 1, None
        self.next_turn_at = self._last_turn_at + TURN_SECONDS

    def note_written(self, router: Hashable) -> None:
        """Until then the router gets no other report, so a slow one gets fewer and longer ones."""
        listener = self._listeners[router]
        listener.is_being_written = False
        if listener.has_news_of != self._changes:
            due_at = max(self._last_turn_at + TURN_SECONDS, min(listener.news_at, listener.room_at))
            self.next_turn_at = min(self.next_turn_at, due_at)

    def take(
        self, now: float, count_load: Callable[[], pb.WorkerLoad]
    ) -> list[tuple[Hashable, pb.AttachResponse]]:
        def load() -> pb.WorkerLoad:
            if self._load is None:
                self._load = count_load()
            return self._load

        ready = [one for one in self._urgent if not one.is_being_written]
        reports = [(one.router, self._report(one, now, load)) for one in ready]
        if now >= self.next_turn_at:
            for one in self._take_turn(now, load):
                one.is_owed_news = True
                reports.append((one.router, self._report(one, now, load)))
        return reports

    def _report(
        self, listener: _Listener, now: float, load: Callable[[], pb.WorkerLoad]
    ) -> pb.AttachResponse:
        self._urgent.pop(listener, None)
        report, listener.outbox, listener.is_being_written = listener.outbox, pb.AttachResponse(), True
        # Early, since news beside tokens saves a message.
        if listener.is_owed_news or now >= listener.told_at + listener.news_seconds / 2:
            listener.load, listener.told_at, listener.is_owed_news = load(), now, False
            listener.has_news_of = self._changes
            report.load.CopyFrom(listener.load)
            if cache := self.kv_events.take(listener.router):
                report.cache.CopyFrom(cache)
                if self.kv_events.has_news(listener.router):
                    self.owe_news(listener.router)
        return report

    def _take_turn(self, now: float, load: Callable[[], pb.WorkerLoad]) -> list[_Listener]:
        """Of those that are due to hear of room, and of those due any news, the one that has waited longest.

        If the first to hear of room takes it, the rest need never hear.
        """
        changes, next_at = self._changes, math.inf
        behind = [one for one in self._listeners.values() if one.has_news_of != changes]
        for_room = for_news = None
        for one in sorted(behind, key=lambda one: one.told_at):
            if one.is_being_written:
                continue
            if one.room_seconds < one.news_seconds and one.has_room_of != changes:
                if for_room or now < one.room_at:
                    next_at = min(next_at, one.room_at)
                elif has_gained_room(one.load, load()):
                    for_room = one
                    continue
                else:
                    one.has_room_of = changes
            if for_news or now < one.news_at:
                next_at = min(next_at, one.news_at)
            elif one.load != load() or self.kv_events.has_news(one.router):
                for_news = one
            else:
                one.has_news_of = changes
        if chosen := [one for one in (for_room, for_news) if one]:
            self._last_turn_at = now
        self.next_turn_at = max(next_at, self._last_turn_at + TURN_SECONDS)
        return chosen
