"""What one step computes, as plain data. Only a `Processing` is tied to the process that samples."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from kvengine.sampling.params import Sampling
from kvrelay.step_time import Work

if TYPE_CHECKING:
    from kvengine.sampling.logits_processor import LogitsProcessor

# Below this, dividing logits by the temperature only loses precision.
_GREEDY_BELOW = 1e-5
_pack_integer = struct.Struct("<q").pack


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


GREEDY = Draw(0, 0, 1, 0, 0)


def draws_for(params: Sampling, choice: int) -> Callable[[int], Draw]:
    """Gives the draw for the token at a position. It keeps no state, so any worker can repeat it."""
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return lambda position: GREEDY
    seeded = hashlib.blake2b(_pack_integer(params.seed) + _pack_integer(choice), digest_size=8)
    temperature, top_k, top_p, min_p = params.temperature, max(0, params.top_k), params.top_p, params.min_p

    def draw_at(position: int) -> Draw:
        hasher = seeded.copy()
        hasher.update(_pack_integer(position))
        uniform = (int.from_bytes(hasher.digest(), "little") >> 11) * 2.0**-53
        return tuple.__new__(Draw, (temperature, top_k, top_p, min_p, uniform))  # Half the time of `Draw()`.

    return draw_at


class Processing(NamedTuple):
    processor: "LogitsProcessor"
    # Generated tokens that it has not seen. If the chunk is unsettled, the step before's follow them.
    new_token_ids: list[int]


class Score(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its place or those that were asked for."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    rank: int = 0  # From 1, under `prompt_logprobs`.


class ScoreOptions(NamedTuple):
    """How scores differ from the model's log-probabilities of a chunk's `logprobs` likeliest tokens."""

    logprob_token_ids: Sequence[int] = ()  # For the drawn tokens.
    prompt_logprobs: int | None = None  # For the `scored` tokens, which then have ranks too.
    gives_logits: bool = False
    # The rest is for the drawn tokens.
    is_processed: bool = False
    temperature: float = 1
    keeps_only_best: bool = False  # A top-k of 1, which is drawn as if it were greedy.

    @classmethod
    def of(cls, params: Sampling) -> "ScoreOptions | None":
        if not (params.logprob_token_ids or params.logprobs_mode or params.prompt_logprobs is not None):
            return None
        kind, _, unit = params.logprobs_mode.partition("_")
        sharpening = (
            (1.0, False) if params.temperature < _GREEDY_BELOW else (params.temperature, params.top_k == 1)
        )
        return cls(
            params.logprob_token_ids,
            params.prompt_logprobs,
            unit == "logits",
            kind == "processed",
            *sharpening,
        )


_NO_OPTIONS = ScoreOptions()
NO_SLOT, MOST_CHECKPOINTS = -1, 2


class StateSlots(NamedTuple):
    """Where a chunk reads and writes recurrent state. Of draft tokens, only accepted ones stay in it."""

    source: int  # With `NO_SLOT`, it starts from zeros.
    target: int
    checkpoints: tuple[tuple[int, int], ...] = ()  # The state of so many tokens also goes to that slot.


_SCRATCH = StateSlots(NO_SLOT, 0)


@dataclass(slots=True)  # A frozen one takes four times as long to make.
class Chunk:
    """Consecutive tokens of one sequence.

    One that was planned while the step before still sampled for its key is *unsettled*. It begins with
    that step's last token, and moves on by one position for each draft token that step accepts.
    """

    key: str
    position: int
    token_ids: list[int] | None  # None if it is unsettled.
    # The sequence's own list. It may only grow, so a runner that has seen it takes just the new entries.
    blocks: list[int]
    # One for each of the chunk's last tokens that predicts a new one; none in mid-prompt.
    draws: tuple[Draw, ...]
    processing: Processing | None = None
    # If set, the drawn and `scored` tokens get scores, with this many of the likeliest.
    logprobs: int | None = None
    # The prompt tokens that the chunk's first tokens predict.
    scored: Sequence[int] = ()
    # This many of its last tokens are draft tokens, which may not be what the draws give.
    num_drafts: int = 0
    # What a draft model computes first. It then replaces the draft tokens with its own.
    draft_chunk: "Chunk | None" = None

    # The rest is for an unsettled chunk. These follow `draws`: one for each draft token of the step before.
    spare_draws: tuple[Draw, ...] = ()
    continuation: Sequence[int] = ()  # Its draft tokens, and one more for each spare draw.
    preceding: Sequence[int] = ()  # Known tokens that it starts with. At most one, if it may move.

    score_options: ScoreOptions = _NO_OPTIONS
    # For the bounded cache group. Without a table of its own, a window takes the numbers of `blocks`.
    window_blocks: list[int] | None = None
    state: StateSlots = _SCRATCH
    lora_slot: int = NO_SLOT

    def __len__(self) -> int:
        return len(self.preceding) + 1 + self.num_drafts if self.token_ids is None else len(self.token_ids)

    @property
    def draft_ids(self) -> Sequence[int]:
        if self.token_ids is None:
            return self.continuation
        return self.token_ids[-self.num_drafts :] if self.num_drafts else ()

    def settled(self, last_tokens: list[int]) -> "Chunk":
        """What an unsettled chunk is, once the step before has given `last_tokens`."""
        shift = len(last_tokens) - 1 if self.spare_draws else 0
        known = [*self.preceding, *last_tokens[-1 - shift :]][shift:]
        call, draft = self.processing, self.draft_chunk
        return replace(
            self,
            position=self.position + shift,
            token_ids=[*known, *self.continuation[shift : shift + self.num_drafts]],
            draws=(self.draws + self.spare_draws)[shift : shift + len(self.draws)],
            processing=call and Processing(call.processor, call.new_token_ids + last_tokens),
            draft_chunk=draft.settled(last_tokens) if draft and draft.token_ids is None else draft,
            spare_draws=(),
            continuation=(),
            preceding=(),
        )

    def standing(self, drawn: list[int]) -> list[int]:
        """Those up to the first that was not drafted. The rest followed a wrong token."""
        pairs = enumerate(zip(drawn, self.draft_ids, strict=False))
        wrong = (index for index, (token, draft_id) in pairs if token != draft_id)
        return drawn[: next(wrong, len(drawn)) + 1] if self.num_drafts else drawn


Plan = list[Chunk]


def settle(plan: Plan, last_tokens: Mapping[str, list[int]]) -> Plan:
    return [chunk.settled(last_tokens[chunk.key]) if chunk.token_ids is None else chunk for chunk in plan]


def tokens_by_key(plan: Plan, tokens: list[list[int]]) -> dict[str, list[int]]:
    return {chunk.key: own for chunk, own in zip(plan, tokens, strict=True) if own}


def work_of(plan: Plan) -> Work:
    if [chunk for chunk in plan if chunk.token_ids is not None or chunk.num_drafts or chunk.preceding]:
        work = Work.of([(chunk.position, len(chunk)) for chunk in plan])
        # What a sequence costs is mostly its row of logits.
        return work._replace(sequences=work.sequences + sum([chunk.num_drafts for chunk in plan]))
    context = sum([chunk.position for chunk in plan]) + len(plan)  # The usual step, counted faster.
    return Work(1, len(plan), len(plan), context, context)


class Drafting(NamedTuple):
    """A draft model's part in a step."""

    work: Work = Work()
    seconds: float = 0


NO_DRAFTING = Drafting()


@dataclass(frozen=True, slots=True)
class Sampled:
    tokens: list[list[int]]  # For each chunk, in the plan's order.
    scores: dict[str, list[Score]] = field(default_factory=dict)
    rejections: dict[str, str] = field(default_factory=dict)  # Why a sequence cannot go on.
    drafting: Drafting = NO_DRAFTING
