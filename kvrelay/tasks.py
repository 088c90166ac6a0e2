"""Running coroutines side by side."""

import asyncio
from collections.abc import Awaitable


async def until_one_ends(*work: Awaitable[object]) -> None:
    """Then cancels the others, and raises whatever that one raised."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
