"""Gives streams their turns to write to clients, a few in each turn of the event loop.

A message to a client costs several times more than taking in a token. If all streams wrote after
every report, a busy router would fall ever further behind its workers. This way it keeps reading,
and a stream whose turn comes late sends several tokens in one message.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_PER_TURN = 16
# gRPC's reads queue behind its writes. So while reports come this late, turns are this far apart.
_LATE_SECONDS, _PAUSE_SECONDS = 0.005, 0.01


class Pacer:
    def __init__(self) -> None:
        self._due: deque[Callable[[], None]] = deque()
        self._is_behind = False
        self._pause: asyncio.TimerHandle | None = None

    def add(self, take_turn: Callable[[], None]) -> None:
        """`take_turn` must not raise."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._give_turns)
        self._due.append(take_turn)

    def note_lag(self, seconds: float) -> None:
        """Of a worker's report."""
        self._is_behind = seconds > _LATE_SECONDS
        if self._pause and not self._is_behind:
            self._pause.cancel()
            self._pause = None
            asyncio.get_running_loop().call_soon(self._give_turns)

    def _give_turns(self) -> None:
        due, self._pause = self._due, None
        for _ in range(min(_PER_TURN, len(due))):
            due[0]()
            due.popleft()
        if due and self._is_behind:
            self._is_behind = False  # Until another report says so.
            self._pause = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._give_turns)
        elif due:
            asyncio.get_running_loop().call_soon(self._give_turns)
