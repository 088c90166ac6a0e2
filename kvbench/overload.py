"""What a cluster completes at ten times its capacity, beside its peak, and its memory meanwhile."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine

import psutil

from kvbench.figures import Figure
from kvbench.serving import Served, serving
from kvrelay import AsyncClient, OverloadedError, SamplingParams

_PARAMS, _PROMPT_TOKENS = SamplingParams(max_tokens=16, ignore_eos=True), 16
_CLIENTS_AT_PEAK, _QUEUE, _FACTOR, _ROUNDS = 96, 128, 10, 3

_Ask = Callable[[], Coroutine[None, None, None]]


def measure(model: str, seconds: float) -> list[Figure]:
    # The pool is small because the prefix cache would otherwise grow all the while, as it is meant to.
    with serving(model, "--max-queued-requests", str(_QUEUE), "--num-kv-blocks", "512") as served:
        return asyncio.run(_measure(served, seconds))


async def _measure(served: Served, seconds: float) -> list[Figure]:
    rng, outcomes, figures = random.Random(0), Counter[str](), []

    async def ask() -> None:
        try:
            await client.generate(rng.choices(vocabulary, k=_PROMPT_TOKENS), _PARAMS)
            outcomes["done"] += 1
        except OverloadedError:
            outcomes["refused"] += 1

    async def rate_under(load: Awaitable[object]) -> float:
        """The first third lets the queue fill."""
        loading = asyncio.ensure_future(load)
        await asyncio.sleep(seconds / 3)
        outcomes.clear()
        await asyncio.sleep(seconds)
        loading.cancel()
        done = outcomes["done"]
        await asyncio.gather(loading, return_exceptions=True)
        return done / seconds

    async with AsyncClient(served.address) as client:
        vocabulary = range((await client.model_info()).vocab_size)
        for _ in range(_ROUNDS):
            peak = await rate_under(asyncio.gather(*(_closed_loop(ask) for _ in range(_CLIENTS_AT_PEAK))))
            rate = await rate_under(_open_loop(ask, _FACTOR * peak, rng))
            memory = sum(child.memory_info().rss for child in psutil.Process(served.pid).children()) / 1e6
            note = (
                f"{rate:.1f} requests/s against a peak of {peak:.1f}; {outcomes['refused'] / seconds:.0f} "
                f"refused a second; router and workers hold {memory:.0f} MB"
            )
            figures.append(Figure(f"completed at {_FACTOR} x", f"{rate / peak:.0%}", note, rate / peak))
    return figures


async def _closed_loop(ask: _Ask) -> None:
    while True:
        await ask()


async def _open_loop(ask: _Ask, rate: float, rng: random.Random) -> None:
    due = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(ask())
            due += rng.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
