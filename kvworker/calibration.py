"""Times a few steps at the start, so that the first requests are not placed blindly."""

import time
from collections.abc import Callable

from kvengine.engine import Engine
from kvengine.plan import GREEDY, Chunk, Plan, work_of
from kvengine.runners.base import Pending
from kvrelay.step_time import StepTimes

Launch = Callable[[Plan], Pending]

# Real steps soon correct the model, so a slow device need not hold up the start.
_MOST_SECONDS = 0.5


def calibrate(engine: Engine, launch: Launch, times: StepTimes) -> float:
    """Returns the time of a step with one token. The steps write to the pool, so it must not be in use."""
    limits, count, started = engine.limits, 1, time.perf_counter()
    measured: list[float] = []
    most = min(limits.max_step_tokens, engine.max_sequence_tokens)
    engine.cores.may_borrow = False
    while count <= most and (count == 1 or time.perf_counter() - started < _MOST_SECONDS):
        plan = [Chunk("calibration", 0, [0] * count, [0] * (count // limits.block_size + 1), (GREEDY,))]
        measured.append(min(_seconds(launch, plan) for _ in range(2)))
        times.observe(work_of(plan), measured[-1])
        count *= 4
    engine.cores.may_borrow = True
    return min(measured)


def _seconds(launch: Launch, plan: Plan) -> float:
    started = time.perf_counter()
    launch(plan)()
    return time.perf_counter() - started
