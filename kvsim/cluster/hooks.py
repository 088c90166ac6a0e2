"""How faults and checks see the world, without its knowing of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVarTuple

from kvengine.cache.tiers import Copy
from kvengine.plan import Plan
from kvsim.cluster.fake_device import Kv

if TYPE_CHECKING:
    from kvsim.cluster.network import End, Node
    from kvsim.cluster.worker import Worker

Args = TypeVarTuple("Args")


class Hook(Generic[*Args]):
    def __init__(self) -> None:
        self._listeners: list[Callable[[*Args], None]] = []

    def add(self, listener: Callable[[*Args], None]) -> None:
        self._listeners.append(listener)

    def fire(self, *args: *Args) -> None:
        for listener in self._listeners:
            listener(*args)


class Hooks:
    def __init__(self) -> None:
        self.started: Hook[Node] = Hook()
        self.acted: Hook[Node] = Hook()  # After each event that a node handles.
        self.exited: Hook[Node] = Hook()
        self.sent: Hook[End, object] = Hook()
        # The rest fire just before the node deals with what happened.
        self.received: Hook[End, object] = Hook()
        self.lost: Hook[End] = Hook()
        self.step_began: Hook[Worker, Plan] = Hook()
        self.step_ran: Hook[Worker, Plan] = Hook()
        self.copy_began: Hook[Worker, Copy] = Hook()
        self.piece_read: Hook[str, range, list[Kv]] = Hook()  # The source's key, positions and values.
