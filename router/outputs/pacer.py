"""Gives streams their turns to write to clients, a few in each turn of the event loop.

A message to a client costs several times more than taking in a token. If all streams wrote after
every report, a busy router would fall ever further behind its workers. This way it keeps reading,
and a stream whose turn comes late sends several tokens in one message.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_PER_TURN = 16


class Pacer:
    def __init__(self) -> None:
        self._due: deque[Callable[[], None]] = deque()

    def add(self, take_turn: Callable[[], None]) -> None:
        """`take_turn` must not raise."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._give_turns)
        self._due.append(take_turn)

    def _give_turns(self) -> None:
        due = self._due
        for _ in range(min(_PER_TURN, len(due))):
            due[0]()
            due.popleft()
        if due:
            asyncio.get_running_loop().call_soon(self._give_turns)
