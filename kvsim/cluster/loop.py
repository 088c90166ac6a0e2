"""Just enough of an event loop to run a worker's real coroutines in virtual time."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from kvsim.cluster.clock import Action
from kvtransfer.transfer import TransferError


class VirtualLoop:
    def __init__(self, time: Callable[[], float], after: Callable[[float, Action], None]) -> None:
        self.time, self._after = time, after
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._ready = deque[tuple[Action, tuple[Any, ...]]]()
        self._as_asyncios: Any = self

    def run(self, action: Action, *args: Any) -> None:
        """Then runs all that it has woken. What a callback raises comes out here."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self._as_asyncios)
        try:
            action(*args)
            while self._ready and outer is not self._as_asyncios:
                callback, arguments = self._ready.popleft()
                callback(*arguments)
        finally:
            asyncio._set_running_loop(outer)

    def cancel_all(self) -> None:
        self.run(lambda: [task.cancel() for task in self.tasks])

    def call_soon(self, callback: Action, *args: Any, context: Context | None = None) -> None:
        self._ready.append((callback, args))

    def call_at(self, when: float, callback: Action) -> asyncio.Handle:
        handle = asyncio.Handle(callback, (), self._as_asyncios)
        self._after(when - self.time(), lambda: handle.cancelled() or callback())
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self._as_asyncios)

    def create_task(self, coroutine: Any, **_: object) -> asyncio.Task[Any]:
        self.tasks[task := asyncio.Task(coroutine, loop=self._as_asyncios)] = None
        task.add_done_callback(self._on_done)
        return task

    def get_debug(self) -> bool:
        return False

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[task]
        if not (task.cancelled() or isinstance(task.exception(), TransferError)):
            task.result()


def _raise_bugs(record: logging.LogRecord) -> bool:
    """A real worker logs a transfer's failure and goes on. Here failures are expected, and bugs must show."""
    is_simulated = isinstance(asyncio._get_running_loop(), VirtualLoop)
    if is_simulated and record.exc_info and (bug := record.exc_info[1]):
        raise bug
    return not is_simulated


logging.getLogger("kvworker.transfers").addFilter(_raise_bugs)
