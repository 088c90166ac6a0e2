"""Turns the command's options into a load, or says which of them is wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvrelay.errors import StartupError
from kvsim.workloads import synthetic
from kvsim.workloads.request import Request
from kvsim.workloads.synthetic import Mix
from kvsim.workloads.traces import read_trace, spread_ties

WORKLOADS = ("solo", "decode", "prefill", "stall", "chat", "shifting", "agents", "fixed")
_SECONDS_AT_A_RATE = 60
_AGENTS, _AGENT_TURNS, _TOOL_SECONDS = 16, 12, 1.0
_MOST_SCHEDULED = 1_000_000


@dataclass(frozen=True)
class Load:
    """It ends at `requests` or at `seconds`. With no `concurrency`, arrivals wait for no reply."""

    mix: Mix
    requests: int | None
    seconds: float | None = None
    concurrency: int | None = None
    # If set, request n waits for the reply to request n - `concurrency`, and then this long on average.
    pause_seconds: float = 0

    @classmethod
    def scheduled(cls, requests: Sequence[Request]) -> "Load":
        return cls(lambda number, _: requests[number], len(requests))


@dataclass(frozen=True)
class Options:
    """Each is the flag of that name."""

    workload: str | None = None
    trace: Path | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    period: float | None = None
    concurrency: int | None = None
    rate: float | None = None
    arrival_cv: float | None = None
    requests: int | None = None
    seconds: float | None = None
    length_scale: float = 1
    time_scale: float | None = None
    spread_ties: bool = True
    seed: int = 0


class _Workload(NamedTuple):
    mix: Mix
    concurrency: int | None = None
    requests: int | None = None
    seconds: float | None = None
    pause_seconds: float = 0


class Plan:
    def __init__(self, options: Options) -> None:
        self.options = options
        default = "trace" if options.trace else "fixed" if options.input_tokens else "chat"
        self.name = options.workload or default
        _check(options, self.name)
        # The requests of a workload that has its own times.
        self._timed = synthetic.stall() if self.name == "stall" else []
        if options.trace:
            self._timed = read_trace(options.trace)
            if (options.requests or 0) > len(self._timed):
                raise StartupError(f"--requests: {options.trace} holds only {len(self._timed)}")
            if options.spread_ties:
                self._timed = spread_ties(self._timed)
        self._workload = self._find_workload()

    def load(self) -> Load:
        options, workload = self.options, self._workload
        if options.rate:
            return self.at_rate(options.rate)
        if not (concurrency := options.concurrency or workload.concurrency):
            scale = {"length": options.length_scale, "time": options.time_scale or 1}
            requests = [request.scaled(**scale) for request in self._timed[: options.requests]]
            end = options.seconds or math.inf
            return Load.scheduled([request for request in requests if request.arrival_seconds < end])
        if options.requests or options.seconds:
            requests_at_most = options.requests or len(self._timed) or None
            return Load(self._request, requests_at_most, options.seconds, concurrency, workload.pause_seconds)
        # A built-in count must not hold back a greater concurrency.
        count = workload.requests and (len(self._timed) or max(workload.requests, concurrency))
        return Load(self._request, count, workload.seconds, concurrency, workload.pause_seconds)

    def at_rate(self, rate: float, fewest: int = 1) -> Load:
        options = self.options
        seconds = options.seconds or self._workload.seconds or _SECONDS_AT_A_RATE
        count = options.requests or max(fewest, round(rate * seconds))
        count = min(count, len(self._timed) or count)
        if count > _MOST_SCHEDULED:
            raise StartupError(f"--rate: {count:,} requests are more than the limit of {_MOST_SCHEDULED:,}")
        variation = 1 if options.arrival_cv is None else options.arrival_cv
        times = synthetic.arrival_times(count, rate, variation, options.seed)
        return Load.scheduled([self._request(number, time) for number, time in enumerate(times)])

    def _request(self, number: int, seconds: float) -> Request:
        return self._workload.mix(number, seconds).scaled(length=self.options.length_scale)

    def _find_workload(self) -> _Workload:
        options, period = self.options, self.options.period or 60
        if self._timed:
            return _Workload(synthetic.retimed(self._timed), requests=len(self._timed))
        if options.input_tokens and options.output_tokens:
            return _Workload(synthetic.fixed(options.input_tokens, options.output_tokens), 16, 48)
        agents = options.concurrency or _AGENTS
        return {
            "agents": _Workload(
                synthetic.agents(agents, options.seed), agents, agents * _AGENT_TURNS, None, _TOOL_SECONDS
            ),
            "solo": _Workload(synthetic.fixed(64, 128), 1, 3),
            "decode": _Workload(synthetic.fixed(32, 128), 32, 32),
            "prefill": _Workload(synthetic.fixed(1024, 4), 8, 8),
            "chat": _Workload(synthetic.chat(options.seed), 16, 48),
            "shifting": _Workload(synthetic.shifting(period), 16, seconds=4 * period),
        }[self.name]


def check_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not 0 < value < math.inf:
            raise StartupError(f"--{name.replace('_', '-')}: must be above 0, not {value:g}")


def check_arrival_cv(variation: float | None) -> None:
    if variation and not 0.01 <= variation <= 10:
        raise StartupError("--arrival-cv: must be 0, or from 0.01 to 10")


def _check(options: Options, name: str) -> None:
    """An option that would have no effect is refused, since the run would not be the one that was meant."""
    positive = "input_tokens output_tokens period concurrency rate requests seconds length_scale time_scale"
    check_positive(**{flag: getattr(options, flag) for flag in positive.split()})
    lengths, variation = (options.input_tokens, options.output_tokens), options.arrival_cv
    check_arrival_cv(variation)
    is_retimed, is_limited = options.rate or options.concurrency, options.requests or options.seconds
    problems = {
        f"no workload is called {name!r}; there are {', '.join(WORKLOADS)}": (
            options.workload and name not in WORKLOADS
        ),
        "give a workload or --trace, not both": options.workload and options.trace,
        "give --concurrency, or --rate or --goodput, not both": options.rate and options.concurrency,
        "give --requests or --seconds, not both": options.requests and options.seconds,
        "a fixed mix needs both --input-tokens and --output-tokens": (
            (name == "fixed" or any(lengths)) and not all(lengths)
        ),
        f"{name} has its own lengths; --length-scale changes them": any(lengths) and name != "fixed",
        "--period is only for the shifting workload": options.period and name != "shifting",
        "--arrival-cv needs --rate or --goodput": variation is not None and not options.rate,
        "stall has its own seven arrivals; --time-scale moves them": (
            name == "stall" and (is_retimed or is_limited)
        ),
        "--time-scale is only for stall, or a trace at its own times": (
            options.time_scale and (is_retimed or name not in ("trace", "stall"))
        ),
    }
    for problem, applies in problems.items():
        if applies:
            raise StartupError(problem)
