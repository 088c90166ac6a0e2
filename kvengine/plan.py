"""What one step computes, as plain data. Only a `Steer` is tied to the process that samples."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from kvengine.sampling import Sampling
from kvrelay.step_time import Work

if TYPE_CHECKING:
    from kvengine.steering import Steering

# Below this, dividing logits by the temperature only loses precision.
_GREEDY_BELOW = 1e-5


class Draw(NamedTuple):
    """How to pick one token.

    Top-k, top-p and min-p filter in that order and keep ties. The token is the first, in
    vocabulary order, at which the cumulative probability passes `uniform`.
    """

    temperature: float  # 0 picks the most likely token.
    top_k: int  # 0 keeps all.
    top_p: float
    min_p: float
    uniform: float

    @classmethod
    def at(cls, params: Sampling, choice: int, position: int) -> "Draw":
        """The draw for the token at `position`. It keeps no state, so any worker can repeat it."""
        if params.temperature < _GREEDY_BELOW or params.top_k == 1:
            return GREEDY
        digest = hashlib.blake2b(struct.pack("<qqq", params.seed, choice, position), digest_size=8).digest()
        uniform = (int.from_bytes(digest, "little") >> 11) / (1 << 53)
        return cls(params.temperature, max(0, params.top_k), params.top_p, params.min_p, uniform)


GREEDY = Draw(0, 0, 1, 0, 0)


class Steer(NamedTuple):
    steering: "Steering"
    # Generated tokens that it has not seen. A token that is not yet known follows them.
    new_token_ids: list[int]


class Score(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its place."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)  # Nothing changes one, but a frozen one takes four times as long to make.
class Chunk:
    """Consecutive tokens of one sequence."""

    key: str
    position: int
    # None stands for the one token that the step before samples for this key, not yet known.
    token_ids: list[int] | None
    blocks: list[int]
    # One for each of the chunk's last tokens that predicts a new one; none in mid-prompt.
    draws: tuple[Draw, ...]
    steer: Steer | None = None
    # If set, the drawn and `scored` tokens get scores, with this many of the likeliest.
    logprobs: int | None = None
    # The prompt tokens that the chunk's first tokens predict.
    scored: Sequence[int] = ()
    # This many of its last tokens are guesses at what the draw before each will give.
    guesses: int = 0
    # What a draft model computes first. It then replaces the guesses with its own.
    draft: "Chunk | None" = None

    def __len__(self) -> int:
        return 1 if self.token_ids is None else len(self.token_ids)

    @property
    def guessed(self) -> list[int]:
        return self.token_ids[-self.guesses :] if self.guesses and self.token_ids else []

    def standing(self, drawn: list[int]) -> list[int]:
        """Those up to the first that was not guessed. The rest followed a wrong token."""
        wrong = (
            i for i, (token, guess) in enumerate(zip(drawn, self.guessed, strict=False)) if token != guess
        )
        return drawn[: next(wrong, len(drawn)) + 1] if self.guesses else drawn


Plan = list[Chunk]


def for_other_ranks(plan: Plan) -> Plan:
    """Only the first rank's tokens count, so the others draw in the cheapest way."""
    return [
        replace(one, draws=(GREEDY,) * len(one.draws), steer=None, logprobs=None, draft=None) for one in plan
    ]


def work_of(plan: Plan) -> Work:
    work = Work.of((chunk.position, len(chunk)) for chunk in plan)
    # What a sequence costs is mostly its row of logits.
    return work._replace(sequences=work.sequences + sum(chunk.guesses for chunk in plan))


class Drafting(NamedTuple):
    """A draft model's part in a step."""

    work: Work = Work()
    seconds: float = 0


NO_DRAFTING = Drafting()


@dataclass(frozen=True, slots=True)
class Sampled:
    tokens: list[list[int]]  # For each chunk, in the plan's order.
    scores: dict[str, list[Score]] = field(default_factory=dict)
    rejections: dict[str, str] = field(default_factory=dict)  # Why a sequence's grammar failed.
    drafting: Drafting = NO_DRAFTING
