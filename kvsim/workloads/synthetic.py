"""The built-in mixes of lengths, and the times at which requests arrive."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from kvsim.workloads.request import Request

# Makes the request with this number, which arrives at this time.
Mix = Callable[[int, float], Request]
_AGENT_BLOCK_TOKENS, _OPENING_BLOCKS, _IDS_PER_TASK = 16, 32, 128


def fixed(prompt_tokens: int, output_tokens: int) -> Mix:
    return lambda number, seconds: Request(number, seconds, prompt_tokens, output_tokens)


def chat(seed: int) -> Mix:
    """Log-normal lengths, fitted to a quarter of those in Azure's 2023 conversation trace."""

    def request(number: int, seconds: float) -> Request:
        draw = random.Random(f"chat {seed} {number}")

        def length(median: int, sigma: float, most: int) -> int:
            return min(most, max(2, round(draw.lognormvariate(math.log(median), sigma))))

        return Request(number, seconds, length(190, 0.99, 1024), length(38, 0.86, 250))

    return request


def shifting(period_seconds: float) -> Mix:
    """Mostly prefill for one period, and mostly decode for the next."""
    phases = fixed(512, 16), fixed(32, 256)
    return lambda number, seconds: phases[int(seconds / period_seconds) % 2](number, seconds)


def agents(count: int, seed: int) -> Mix:
    """That many agents take turns. Each prompt is the agent's last, and a little more, until its task ends.

    A task begins with one of two system prompts and a context of its own, of 512 tokens each.
    """

    @cache
    def task(agent: int, index: int) -> list[tuple[int, int]]:
        """Each turn's blocks beyond the system prompt, and its reply's tokens."""
        draw = random.Random(f"agents {seed} {agent} {index}")
        lengths = accumulate(
            (draw.randint(2, 6) for _ in range(draw.randint(7, 15))), initial=_OPENING_BLOCKS
        )
        return [(blocks, draw.randint(8, 24)) for blocks in lengths]

    def request(number: int, seconds: float) -> Request:
        (turn, agent), index = divmod(number, count), 0
        while turn >= len(task(agent, index)):
            turn, index = turn - len(task(agent, index)), index + 1
        blocks, reply = task(agent, index)[turn]
        system, own = agent % 2 * _IDS_PER_TASK, (2 + index * count + agent) * _IDS_PER_TASK
        ids = (*range(system, system + _OPENING_BLOCKS), *range(own, own + blocks))
        return Request(number, seconds, len(ids) * _AGENT_BLOCK_TOKENS, reply, ids, _AGENT_BLOCK_TOKENS)

    return request


def retimed(requests: Sequence[Request]) -> Mix:
    """A trace's prompts and lengths, without its times."""
    return lambda number, seconds: replace(requests[number], arrival_seconds=seconds)


def stall() -> list[Request]:
    """Four streams, and three long prompts that arrive while they run."""
    streams = [Request(number, 0, 32, 256) for number in range(4)]
    return streams + [Request(4 + late, 2 + late, 1536, 2, is_disturbance=True) for late in range(3)]


def arrival_times(count: int, rate: float, variation: float = 1, seed: int = 0) -> list[float]:
    """Gamma intervals with this coefficient of variation: 0 is even, 1 is Poisson, and more is bursty.

    They are stretched to a mean of exactly 1 / `rate`, or a short run would offer another rate than it says.
    """
    draw = random.Random(f"arrivals {seed}")
    intervals = [draw.gammavariate(variation**-2, 1) if variation else 1 for _ in range(count)]
    total = sum(intervals) or 1  # Very bursty intervals can all round to 0.
    return [time / total * count / rate for time in accumulate(intervals[:-1], initial=0.0)]
