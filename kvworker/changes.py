"""Wakes a worker's tasks when its state may have changed."""

import asyncio
from collections.abc import Callable


class Changes:
    """Tasks check the state and then wait, with no `await` between, so they miss nothing."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._event, self._on_change = asyncio.Event(), on_change

    def announce(self) -> None:
        self._on_change()
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()
