"""Calls between a worker's first rank and one of the others, over a private pair of sockets.

Calls take effect in the order in which they were sent, which is what keeps the ranks' pools alike.
"""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

# As long as a router waits for a frozen worker. They are counted, not timed, since this process may be
# the one that was stopped.
_SILENT_SECONDS = 4
_BEAT_SECONDS = 0.5
_GREETING = 0


class RankLink:
    """Both ends are alike. A call runs the method of that name on the other end's `handler`."""

    handler: object

    def __init__(self, connection: Connection, on_lost: Callable[[str], None]) -> None:
        """`on_lost` runs on another thread, since the event loop may be stuck in writing to a frozen rank."""
        self._connection, self._on_lost, self._loop = connection, on_lost, asyncio.get_running_loop()
        self.greeting: asyncio.Future[Any] = self._loop.create_future()
        self._answers, self._numbers = {_GREETING: self.greeting}, itertools.count(_GREETING + 1)
        self._writing = threading.Lock()
        threading.Thread(target=self._read, name="rank link", daemon=True).start()

    async def greet(self, outcome: object) -> None:
        """Sets the other end's `greeting`, or fails it. Then it gives signs of life for ever."""
        self._send(_GREETING, "", outcome)
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self._send(None, "", None)

    def tell(self, method: str, *arguments: object) -> None:
        """Any thread may call it."""
        self._send(None, method, arguments)

    def ask(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """For a method that returns an awaitable."""
        answer = self._answers[number := next(self._numbers)] = self._loop.create_future()
        answer.add_done_callback(lambda _: self._answers.pop(number))
        self._send(number, method, arguments)
        return answer

    def _send(self, number: int | None, method: str, body: object) -> None:
        with self._writing, suppress(OSError):  # The reader reports it.
            self._connection.send((number, method, body))

    def _read(self) -> None:
        silent = 0
        try:
            while silent < _SILENT_SECONDS or not self.greeting.done():
                silent = 0 if self._connection.poll(1) else silent + self.greeting.done()
                if not silent and self._connection.poll():
                    self._loop.call_soon_threadsafe(self._handle, *self._connection.recv())
        except (EOFError, OSError):
            self._on_lost("has exited")
        else:
            self._on_lost(f"has been silent for {_SILENT_SECONDS} s")

    def _handle(self, number: int | None, method: str, body: Any) -> None:
        if method:
            result = getattr(self.handler, method)(*body)
            if number is not None:
                asyncio.ensure_future(result).add_done_callback(partial(self._answer, number))
        elif number is not None and (answer := self._answers.get(number)) and not answer.done():
            (answer.set_exception if isinstance(body, Exception) else answer.set_result)(body)

    def _answer(self, number: int, work: asyncio.Future[Any]) -> None:
        if not work.cancelled():  # Only the asker cancels, and it has stopped waiting.
            self._send(number, "", work.exception() or work.result())


async def on_all_ranks(
    own: Awaitable[Any], others: Iterable[RankLink], method: str, *arguments: object
) -> list[Any]:
    """It waits for all even if one fails, so that none is still at work when the next call comes."""
    outcomes = await asyncio.gather(
        own, *(link.ask(method, *arguments) for link in others), return_exceptions=True
    )
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
