"""How long a worker's steps take: a linear model, which each worker fits as it runs. No I/O."""

import math
from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

# A step must be planned this many times shorter than its target: at least for delivery, and more where
# steps often overrun their prediction. The margin settles where one step in `_OVERRUNS` passes it.
_LEAST_MARGIN, _MOST_MARGIN, _OVERRUNS, _MARGIN_PACE = 1.1, 1.5, 40, 0.08
# Prompts always get this share of the target, so that streams cannot starve them.
_LEAST_SLACK = 1 / 8
# A step is efficient when it takes this many times its fixed cost.
_EFFICIENT = 3
# With no targets, streams may make prompts take this many times as long as in full steps.
_PROMPT_DELAY = 1.08
# Variances of logarithms: of a step's time, of each step's drift, and of what is not known.
_NOISE, _COMMON_DRIFT, _OWN_DRIFT = 0.15**2, 0.04**2, 0.02**2
_FIRST_DOUBT, _MOST_DOUBT = 2.0**2, 0.5**2
_MOST_SLOWDOWN, _MOSTLY = 2, 0.75
_SURPRISE = 2.5**2  # An error of this many times the noise is taken for a change of speed.


class Work(NamedTuple):
    """What a step has to do."""

    steps: float = 0
    tokens: float = 0
    sequences: float = 0
    context: float = 0  # Tokens whose KV is read.
    pairs: float = 0  # Of a query and a key.

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> "Work":
        """One step, from each chunk's position and length."""
        tokens = sequences = context = pairs = 0
        for position, count in spans:
            tokens, sequences, context = tokens + count, sequences + 1, context + position + count
            pairs += count * (position + (count + 1) // 2)
        return cls(1, tokens, sequences, context, pairs)


class StepCost(NamedTuple):
    """Seconds for each unit of `Work`. All zero for a worker that has measured nothing."""

    step: float = 0
    token: float = 0
    sequence: float = 0
    context: float = 0
    pair: float = 0

    def seconds(self, work: Work) -> float:
        return float(sum(map(mul, self, work)))

    def decode_step(self, streams: int, context: int) -> float:
        return self.step + streams * (self.token + self.sequence) + context * (self.context + self.pair)

    def chunk(self, position: int, count: int) -> float:
        """What a chunk adds to a step."""
        per_token = self.token + self.pair * (position + count / 2)
        return self.sequence + self.context * (position + count) + count * per_token

    def tokens_within(self, seconds: float, position: int, most: int) -> int:
        """The longest chunk that adds no more than that."""
        fixed = self.chunk(position, 0)
        per_token = (self.chunk(position, most) - fixed) / most
        return (
            most if per_token * most <= seconds - fixed else max(0, int((seconds - fixed) / (per_token or 1)))
        )

    def slack(self, decode_seconds: float, target: float, margin: float = _LEAST_MARGIN) -> float:
        """The time that a step may give to other work, beside streams that have a per-token target.

        A worker that cannot meet the target at least takes steps that are efficient.
        """
        slack = target / margin - decode_seconds
        floor = _EFFICIENT * self.step - decode_seconds if slack < 0 else 0
        return max(slack, floor, _LEAST_SLACK * max(target, decode_seconds))

    def efficient_slack(self, decode_seconds: float, token_budget: int) -> float:
        """The least time for prompts in which they take only a little longer than in full steps."""
        if not (full := self.token * token_budget):
            return math.inf
        return decode_seconds / (_PROMPT_DELAY * (1 + decode_seconds / full) - 1)


# Only the ratios count. They lie between a CPU's and a GPU's.
_FIRST_GUESS = StepCost(1, 2e-2, 1e-2, 3e-5, 3e-6)
# A cost that has all but vanished explains no error, so the filter would never raise it again. Each
# therefore keeps this share of the least time that any step has taken for one of its units.
_FLOOR_SHARES = StepCost(1 / 2, 1 / 4, 1 / 16, 1 / 16, 1 / 16)
_STEPS_BEFORE_FLOORS = 30  # Until then, it may have seen only small ones.


class StepTimes:
    """Fits a `StepCost` to the steps that it sees, with a Kalman filter on the costs' logarithms.

    A step corrects only the costs that it depends on, so hours of decoding do not erase what is
    known of prompts. All costs may drift together quickly, as when a neighbour takes a core.
    """

    def __init__(self) -> None:
        self.cost, self.margin = StepCost(), _LEAST_MARGIN
        self._shortest, self._least, self._overrun, self._steps = math.inf, StepCost(), 0.0, 0
        size = range(len(self.cost))
        self._covariance = [[_FIRST_DOUBT * (row == column) for column in size] for row in size]

    def observe(self, work: Work, seconds: float, boost: float = 1) -> None:
        """A step on borrowed cores ran up to `boost` times faster than the worker can promise."""
        if seconds <= 0:
            return
        if not self.cost.step:
            scale = seconds / _FIRST_GUESS.seconds(work)
            self.cost = StepCost(*(scale * one for one in _FIRST_GUESS))
            # No step so far need have had many of a unit, so guesses bound the costs too.
            self._least = self.cost._replace(token=self.cost.step / 4)
        expected = self.cost.seconds(work)
        # A step whose end is seen late makes the next seem shorter by as much.
        unseen, self._overrun, self._steps = self._overrun, max(0, seconds - expected), self._steps + 1
        bounds = ((seconds + unseen) / amount if amount else math.inf for amount in work)
        self._least = StepCost(*map(min, self._least, bounds))
        if seconds < expected <= seconds * boost:
            return
        seconds *= boost if seconds < expected else 1
        is_mostly_fixed = self.cost.step > _MOSTLY * expected
        self._shortest = min(math.inf if is_mostly_fixed else self._shortest, seconds + unseen)
        has_overrun = seconds > expected * self.margin
        margin = self.margin * math.exp(_MARGIN_PACE * (has_overrun - 1 / _OVERRUNS))
        self.margin = max(_LEAST_MARGIN, min(margin, _MOST_MARGIN))
        error = _within_one(math.log(seconds / expected))
        drift = error**2 if error**2 > _SURPRISE * _NOISE else _COMMON_DRIFT
        for index, row in enumerate(covariance := self._covariance):
            if row[index] < _MOST_DOUBT:
                row[index] += _OWN_DRIFT
            row[:] = [one + drift for one in row]
        shares = [cost * amount / expected for cost, amount in zip(self.cost, work, strict=True)]
        spread = [sum(map(mul, row, shares)) for row in covariance]
        variance = sum(map(mul, spread, shares)) + _NOISE
        gains = [one / variance for one in spread]
        for row, gain in zip(covariance, gains, strict=True):
            row[:] = [one - gain * other for one, other in zip(row, spread, strict=True)]
        fixed, *others = (
            cost * math.exp(_within_one(gain * error)) for cost, gain in zip(self.cost, gains, strict=True)
        )
        # Steps of one size cannot tell the fixed cost from the rest, but the last short one bounds it.
        self.cost = StepCost(min(fixed, _MOST_SLOWDOWN * self._shortest), *others)
        if self._steps > _STEPS_BEFORE_FLOORS:
            self.cost = StepCost(*map(max, self.cost, map(mul, self._least, _FLOOR_SHARES)))


def _within_one(value: float) -> float:
    return max(-1, min(value, 1))
