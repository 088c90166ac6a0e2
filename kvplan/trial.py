"""Serves requests on a simulated layout, and judges it by the rule of `kvrelay bench serve`."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from kvengine.cache.sizing import TierBytes
from kvplan.layout import Layout
from kvplan.machines import machine_of
from kvplan.rate_search import PASS_PERCENT
from kvrelay.errors import KvrelayError
from kvrelay.figures import percentiles
from kvrelay.settings import Settings
from kvrelay.v1 import worker_pb2 as pb
from kvsim.performance.calm import START_SECONDS, calm_world
from kvsim.performance.router_cost import reading_seconds
from kvsim.workloads.request import Request
from router.dispatch.jobs import Job, Origin
from router.dispatch.prefix import Prefix

# Blocks cost the simulation more than anything else in a prompt, so it takes the largest that leave a typical
# sequence this many. Each sequence then wastes at most about 3% more of its KV memory than it really would.
_BLOCKS_PER_SEQUENCE = 24
# Likewise, a reply of any length is reported and judged about as often as one of this many tokens.
_TOKENS_PER_STRIDE, _LONGEST_UNJUDGED_SECONDS = 512, 10


class Terms(NamedTuple):
    """The targets, the link and the KV tiers, which all of a plan's trials have in common."""

    ttft_seconds: float
    tpot_seconds: float
    link_bytes_per_second: float  # Into and out of each chip, for KV.
    tiers: TierBytes = TierBytes()

    @classmethod
    def of(cls, settings: Settings, link_bytes_per_second: float) -> "Terms":
        assert settings.tpot_target_ms
        tiers = TierBytes(settings.swap_bytes, settings.disk_bytes)
        return cls(settings.first_token_seconds, settings.tpot_target_ms / 1e3, link_bytes_per_second, tiers)


class Spread(NamedTuple):
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Result:
    """Of the requests that count and have ended. A trial that cannot pass may have been stopped early."""

    passed: bool
    share_meeting_targets: float
    first_token_ms: Spread | None
    time_per_token_ms: Spread | None
    output_tokens_per_second: float
    cached_share: float
    requests: int
    seconds: float
    # Why it failed. These count requests in flight too, and one request may be in both.
    late_first_tokens: int
    slow_replies: int
    first_token_limit_ms: float  # Below the target if the sample is short.
    is_stopped_early: bool


class OutOfTimeError(Exception):
    pass


class _Reply:
    """The dispatcher's `Output`."""

    __slots__ = ("cached", "first", "last", "left", "request", "trial")

    def __init__(self, trial: "Trial", request: Request) -> None:
        self.trial, self.request, self.left = trial, request, request.output_tokens
        self.first, self.last, self.cached = math.inf, math.inf, 0

    def admitted(self, cached_tokens: int) -> None:
        if self.first == math.inf:
            self.cached = cached_tokens

    def kv_arrived(self) -> None:
        pass

    def set_origin(self, origin: Origin) -> None:
        self.first = min(self.first, self.trial.now)

    def push(self, token_ids: list[int], report: pb.Event.Tokens) -> bool:
        self.left -= len(token_ids)
        if not self.left:
            self.last = self.trial.now
            self.trial.end(self)
        return not self.left

    def reject(self, reason: str) -> None:
        raise KvrelayError(reason)

    def fail(self, error: KvrelayError) -> None:
        raise error

    def has_missed(self, terms: Terms, now: float) -> bool:
        return self.is_late(terms, now) or self.is_slow(terms, now)

    def is_late(self, terms: Terms, now: float) -> bool:
        return min(self.first, now) - self.request.arrival_seconds > terms.ttft_seconds

    def is_slow(self, terms: Terms, now: float) -> bool:
        return min(self.last, now) - self.first > (self.request.output_tokens - 1) * terms.tpot_seconds


class Trial:
    def __init__(
        self,
        layout: Layout,
        terms: Terms,
        requests: Sequence[Request],
        warm_up: int = 0,
        most_ttft_seconds: float = math.inf,
        *,
        fast_forwards: bool = True,
    ) -> None:
        """The first `warm_up` requests do not count. Each must fit every worker's pool."""
        self._terms = terms._replace(ttft_seconds=min(terms.ttft_seconds, most_ttft_seconds))  # To judge by.
        self._count, self._warm_up = len(requests) - warm_up, warm_up
        length = sum(one.prompt_tokens + one.output_tokens for one in requests) // len(requests)
        block_size, machines = 16 * max(1, length // (16 * _BLOCKS_PER_SEQUENCE)), []
        for role, (rig, workers) in layout.pools.items():
            machines += [
                machine_of(role, rig, layout.limits, block_size, terms.link_bytes_per_second, terms.tiers)
            ] * workers
        targets = pb.Targets(first_token_seconds=terms.ttft_seconds, per_token_seconds=terms.tpot_seconds)
        reply = sum(one.output_tokens for one in requests) // len(requests)
        self._stride = max(1, reply // _TOKENS_PER_STRIDE)
        self.world = calm_world(
            machines, layout.placement, targets, fast_forwards=fast_forwards, stride=self._stride
        )
        [self._router] = self.world.routers
        self._unsent, self._in_flight = enumerate(requests), dict[_Reply, bool]()  # With whether it counts.
        self._ended: list[_Reply] = []
        self._missed = 0
        self._send_next_in_time()

    @property
    def now(self) -> float:
        return self.world.clock.now - START_SECONDS

    def run(
        self,
        *,
        to_the_end: bool = False,
        deadline: float = math.inf,
        on_progress: Callable[[int], None] | None = None,
    ) -> Result:
        """`deadline` is by `time.time`, and `on_progress` is told how many requests have ended."""
        clock, allowed = self.world.clock, self._count * (100 - PASS_PERCENT) // 100
        with closing(self.world):
            while len(self._ended) < self._count and (to_the_end or self._misses() <= allowed):
                if time.time() > deadline:
                    raise OutOfTimeError
                clock.run_until(clock.now + min(self._stride, _LONGEST_UNJUDGED_SECONDS))
                if on_progress:
                    on_progress(len(self._ended))
        return self._result(passed=self._misses() <= allowed)

    def end(self, reply: _Reply) -> None:
        if self._in_flight.pop(reply):
            self._ended.append(reply)
            self._missed += reply.has_missed(self._terms, math.inf)

    def _misses(self) -> int:
        now = self.now
        return self._missed + sum(
            counts and one.has_missed(self._terms, now) for one, counts in self._in_flight.items()
        )

    def _send_next_in_time(self) -> None:
        if following := next(self._unsent, None):
            self.world.clock.at(following[1].arrival_seconds + START_SECONDS, self._send, *following)

    def _send(self, index: int, request: Request) -> None:
        self._in_flight[reply := _Reply(self, request)] = index >= self._warm_up
        sampling = pb.Sampling(max_tokens=request.output_tokens, repetition_penalty=1)
        prompt = _prompt(request)
        sequence = pb.SequenceSpec(token_ids=prompt, prompt_length=len(prompt), sampling=sampling)
        job = Job(str(index), sequence, reply, prefix=Prefix(prompt, ""))
        self.world.clock.after(reading_seconds(len(prompt)), self._router.submit, [job])
        self._send_next_in_time()

    def _result(self, *, passed: bool) -> Result:
        ended = self._ended
        judged = len(ended) + self._misses() - self._missed
        start = min((one.request.arrival_seconds for one in ended), default=0)
        seconds = max((one.last for one in ended), default=self.now) - start
        streams = (one for one in ended if one.request.output_tokens > 1)
        counted, terms = [*ended, *(one for one, counts in self._in_flight.items() if counts)], self._terms
        return Result(
            passed=passed,
            share_meeting_targets=(len(ended) - self._missed) / judged,
            first_token_ms=_spread(one.first - one.request.arrival_seconds for one in ended),
            time_per_token_ms=_spread(
                (one.last - one.first) / (one.request.output_tokens - 1) for one in streams
            ),
            output_tokens_per_second=sum(one.request.output_tokens for one in ended) / seconds,
            cached_share=sum(one.cached for one in ended)
            / max(1, sum(one.request.prompt_tokens for one in ended)),
            requests=judged,
            seconds=seconds,
            late_first_tokens=sum(one.is_late(terms, self.now) for one in counted),
            slow_replies=sum(one.is_slow(terms, self.now) for one in counted),
            first_token_limit_ms=1e3 * terms.ttft_seconds,
            is_stopped_early=len(ended) < self._count,
        )


def collect_garbage_rarely() -> None:
    """For a process that runs trials, which hold millions of objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def _prompt(request: Request) -> list[int]:
    """Only which parts are shared matters here, so each part repeats one token."""
    tokens: list[int] = []
    for block_id, end in request.block_ends():
        tokens += [hash(block_id) % (1 << 29) * 2 + 1] * (end - len(tokens))
    return tokens + [request.number * 2 + 2] * (request.prompt_tokens - len(tokens))


def _spread(seconds: Iterable[float]) -> Spread | None:
    if not (values := list(seconds)):
        return None
    return Spread(*(round(1000 * one, 3) for one in percentiles(values, 50, 90, 99)))
