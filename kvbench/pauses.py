"""How long streams pause when their decode worker is killed, frozen or drained."""

import asyncio
import os
import random
import signal
import statistics
import time
from itertools import pairwise
from typing import Any

from kvbench.figures import Figure
from kvbench.serving import serving
from kvrelay import AsyncClient, KvrelayError, SamplingParams

_STREAMS, _PROMPT_TOKENS, _TOKENS_BEFORE, _TOKENS_AFTER = 4, 128, 48, 48
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}


def measure(model: str) -> list[Figure]:
    """Each fault gets a new cluster, with one prefill and two decode workers."""
    figures, replies = [], []
    for fault in _SIGNALS:
        with serving(model, "--decode-workers", "2") as served:
            figure, tokens = asyncio.run(_pause(served.address, fault))
        figures.append(figure)
        replies.append(tokens)
    if any(tokens != replies[0] for tokens in replies):
        raise KvrelayError("the tokens depended on the fault")
    return figures


async def _pause(address: str, fault: str) -> tuple[Figure, list[list[int]]]:
    times: list[list[float]] = [[] for _ in range(_STREAMS)]
    tokens: list[list[int]] = [[] for _ in range(_STREAMS)]
    under_way = asyncio.Event()

    async def stream(index: int, vocabulary: int) -> None:
        prompt = random.Random(index).choices(range(vocabulary), k=_PROMPT_TOKENS)
        params = SamplingParams(max_tokens=_TOKENS_BEFORE + 4 * _TOKENS_AFTER, seed=index, ignore_eos=True)
        async for part in client.stream(prompt, params):
            times[index].append(time.perf_counter())
            tokens[index] += part.token_ids
            if min(map(len, tokens)) >= _TOKENS_BEFORE:
                under_way.set()

    async with AsyncClient(address) as client:
        vocabulary = (await client.model_info()).vocab_size
        streams = asyncio.gather(*(stream(index, vocabulary) for index in range(_STREAMS)))
        await under_way.wait()
        before = await client.status()
        victim = max(before["workers"], key=lambda worker: worker["running"])
        marks = [len(own) - 1 for own in times]
        os.kill(victim["pid"], _SIGNALS[fault])
        await streams
        after = await client.status()
        if fault == "freeze":
            os.kill(victim["pid"], signal.SIGCONT)

    def gained(field: str) -> Any:
        """By the prefill worker, which does nothing here but recompute."""
        return after["workers"][0][field] - before["workers"][0][field]

    gaps = [[end - start for start, end in pairwise(own)] for own in times]
    pause = max(max(own[mark:][:_TOKENS_AFTER]) for own, mark in zip(gaps, marks, strict=True))
    step = statistics.median(
        gap for own, mark in zip(gaps, marks, strict=True) for gap in own[mark - 16 : mark]
    )
    note = (
        f"{pause / step:.1f} steps of {step * 1e3:.0f} ms; {victim['running']} streams; recomputing "
        f"{gained('prompt_tokens_computed')} tokens took {gained('busy_seconds') * 1e3:.0f} ms"
    )
    return Figure(f"longest pause after a {fault}", f"{pause * 1e3:.0f} ms", note, pause), tokens
