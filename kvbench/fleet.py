"""`python -m kvbench.fleet TRACE [TRACE]`: each placement's goodput on a simulated fleet of one size.

With two traces, the load alternates between them. In place of a trace, `agents` is that workload at 16 times
its lengths.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from kvengine.cache.sizing import TierBytes
from kvplan.costs.chips import find_chip
from kvplan.costs.model import footprint_of
from kvplan.costs.rig import Rig
from kvplan.costs.roofline import least_seconds
from kvplan.costs.shapes import model_folder
from kvplan.layout import Layout, Pool
from kvplan.traffic import Traffic
from kvplan.trial import Terms, Trial, collect_garbage_rarely
from kvrelay.config import load_settings
from kvrelay.settings import Placement
from kvsim.workloads.request import Request
from kvsim.workloads.synthetic import agents
from kvsim.workloads.traces import read_trace

# The rates tried are the ceiling's, less this factor each time.
_RUNG, _RUNGS = 1.025, 100
_BUDGETS = (768, 1024, 512, 384, 256)
_SPLITS_TO_TRY = 4
_AGENT_SCALE, _AGENT_TURNS, _FIRST_TURN_DELAY = 16, 12, 3


class Fleet:
    def __init__(self, rig: Rig, workers: int, phases: Sequence[Traffic], terms: Terms) -> None:
        self._rig, self._workers, self._phases, self._terms = rig, workers, phases, terms
        self._least = [least_seconds(rig, one.lengths(), rig.base_limits) for one in phases]
        # No placement can keep up with more, in the heaviest phase.
        self.ceiling = workers / max(one.together for one in self._least)

    def layouts(self, placement: Placement) -> list[Layout]:
        rig, workers, limits = self._rig, self._workers, self._rig.base_limits

        def split(prefillers: int) -> Layout:
            return Layout(placement, Pool(rig, prefillers), Pool(rig, workers - prefillers), limits)

        def load(prefillers: int) -> float:
            return max(
                max(one.prefill / prefillers, one.decode / (workers - prefillers)) for one in self._least
            )

        if placement == "colocated":
            return [replace(split(0), limits=limits._replace(max_num_batched_tokens=one)) for one in _BUDGETS]
        if placement == "strict":
            return [*map(split, sorted(range(1, workers), key=load)[:_SPLITS_TO_TRY])]
        return [split(workers // 2)]

    def load(self, rate: float, phase_seconds: float) -> tuple[list[Request], int]:
        """And how many of the requests only warm up."""
        requests: list[Request] = []
        for index, phase in enumerate(self._phases):
            start, first = index * phase_seconds, len(requests)
            requests += [
                replace(one, number=first + one.number, arrival_seconds=start + one.arrival_seconds)
                for one in phase.at_rate(rate, round(rate * phase_seconds))
            ]
        return requests, len(requests) // 5 * (len(self._phases) == 1)

    def passes(self, layout: Layout, rate: float, phase_seconds: float) -> bool:
        result = Trial(layout, self._terms, *self.load(rate, phase_seconds)).run()
        verdict = f"passed, with {result.share_meeting_targets:.1%}" if result.passed else "failed"
        print(f"  {rate:.1f} requests/s on {_name(layout)}: {verdict}", flush=True)
        return result.passed


class AgentFleet(Fleet):
    """Each agent takes a task's usual number of turns, whatever the rate."""

    def __init__(self, rig: Rig, workers: int, count: int, terms: Terms) -> None:
        mix, self._count = agents(count, seed=0), count
        requests = [mix(number, 0).scaled(length=_AGENT_SCALE) for number in range(count * _AGENT_TURNS)]
        super().__init__(rig, workers, [Traffic(requests)], terms)

    def load(self, rate: float, phase_seconds: float) -> tuple[list[Request], int]:
        """The first turns only warm up. All are new text, so they come more slowly."""
        requests = self._phases[0].at_rate(rate, self._count * _AGENT_TURNS)
        end = requests[self._count].arrival_seconds
        delays = (_FIRST_TURN_DELAY * min(end, one.arrival_seconds) for one in requests)
        pairs = zip(requests, delays, strict=True)
        return [
            replace(one, arrival_seconds=one.arrival_seconds + delay) for one, delay in pairs
        ], self._count


def _highest(layouts: list[Layout], passes: Callable[[Layout, int], bool]) -> tuple[int, Layout]:
    """Bisects for the first rung that any layout passes. One that fails a rung is tried no higher."""
    failed, passed, best = -1, _RUNGS, layouts[0]
    while passed - failed > 1:
        rung = failed + max(1, (passed - failed) // 3)  # A failure shows sooner, so it leans towards those.
        if found := next((one for one in layouts if passes(one, rung)), None):
            passed, best, layouts = rung, found, layouts[layouts.index(found) :]
        else:
            failed = rung
    return passed, best


def _name(layout: Layout) -> str:
    return f"{layout.placement}, {layout}, steps of {layout.limits.max_num_batched_tokens}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--model", default="llama-3-8b")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--ttft-target-ms", type=float, default=500)
    parser.add_argument("--tpot-target-ms", type=float, default=25)
    parser.add_argument("--link-gb-per-second", type=float, default=50)
    parser.add_argument("--swap-space", type=float, default=0, help="GiB of host memory for each worker")
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--placement", choices=get_args(Placement), action="append")
    parser.add_argument("--seconds", type=float, default=25, help="of each trace, in the search")
    parser.add_argument("--period", type=float, help="of each trace, in trials that confirm the result")
    options = parser.parse_args()
    with model_folder(options.model) as folder:
        rig = Rig(footprint_of(folder, load_settings({"model": options.model})), find_chip(options.gpu))
    terms = Terms(
        options.ttft_target_ms / 1e3,
        options.tpot_target_ms / 1e3,
        options.link_gb_per_second * 1e9,
        TierBytes(int(options.swap_space * (1 << 30))),
    )
    if options.traces == [Path("agents")]:
        fleet: Fleet = AgentFleet(rig, options.workers, options.agents, terms)
    else:
        fleet = Fleet(rig, options.workers, [Traffic(read_trace(path)) for path in options.traces], terms)
    rates = [fleet.ceiling / _RUNG**rung for rung in range(_RUNGS)] + [math.nan]
    print(f"The ceiling is {fleet.ceiling:.1f} requests/s.")
    collect_garbage_rarely()
    for placement in options.placement or get_args(Placement):
        rung, layout = _highest(
            fleet.layouts(placement), lambda one, rung: fleet.passes(one, rates[rung], options.seconds)
        )
        if options.period:  # Short periods forgive an overload, so the rung and the best layout may change.
            confirmed = (
                (lower, one)
                for lower in range(rung, _RUNGS)
                for one in fleet.layouts(placement)
                if all(
                    fleet.passes(one, rates[lower], seconds) for seconds in (options.seconds, options.period)
                )
            )
            rung, layout = next(confirmed, (_RUNGS, layout))
        print(f"Simulated goodput: {rates[rung]:.1f} requests/s on {_name(layout)}", flush=True)


if __name__ == "__main__":
    main()
