"""Runs the copies between tiers that the scheduler orders. One has ended when every rank has made it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from kvengine.cache.tiers import Copy
from kvworker.state import WorkerState
from kvworker.tensor_parallel.rank_link import RankLink


class Copied(NamedTuple):
    blocks: int  # From the first. Fewer than all if the disk failed.
    seconds: float


class Copier(Protocol):
    def copy(self, copy: Copy) -> Awaitable[Copied]:
        """Copies that touch the device are queued in the order of the calls."""


class Copies:
    def __init__(
        self, own: Copier, state: WorkerState, on_end: Callable[[], None], followers: Sequence[RankLink]
    ) -> None:
        self._own, self._state, self._on_end, self._followers = own, state, on_end, followers
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raises if a copy to or from the device has failed, since its memory is then in doubt."""
        if self._failure:
            raise self._failure

    def start_new(self) -> None:
        for copy in self._state.tiers.take_copies():
            parts = [self._own.copy(copy), *(link.ask("copy", copy) for link in self._followers)]
            self._tasks.add(task := asyncio.create_task(self._finish(copy, parts)))
            task.add_done_callback(self._tasks.discard)

    async def _finish(self, copy: Copy, parts: list[Awaitable[Copied]]) -> None:
        try:
            blocks, seconds = zip(*await asyncio.gather(*parts), strict=True)
            self._state.finish_copy(copy, min(blocks), max(seconds))
        except Exception as error:
            self._failure = error
        self._on_end()
