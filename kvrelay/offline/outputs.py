"""What `LLM` returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.types import Completion, TokenLogprob


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: (
        int | None
    )  # From 1. None for a generated token that is not among the likeliest that were asked for.
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: (
        list[dict[int, Logprob]] | None
    )  # At each place, by id: the token there, and then the likeliest.
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(slots=True)
class RequestOutput:
    request_id: str  # Its place among the prompts.
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    seed: int | None
    system_fingerprint: str
    finished: bool = True


def output_of(
    place: int, prompt: str | None, completions: Sequence[Completion], *, are_ranked: bool
) -> RequestOutput:
    """The alternatives `are_ranked` unless the request has named them."""
    first, outputs = completions[0], []
    for one in completions:
        tables = [_table(entry, are_ranked) for entry in one.logprobs] or None
        total = sum(entry.logprob or 0 for entry in one.logprobs) if tables else None
        outputs.append(
            CompletionOutput(
                one.index, one.text, one.token_ids, total, tables, one.finish_reason, one.stop_reason
            )
        )
    return RequestOutput(
        str(place),
        prompt,
        first.prompt_token_ids,
        [None if entry.logprob is None else _table(entry, True) for entry in first.prompt_logprobs] or None,
        outputs,
        first.usage.cached_tokens if first.usage else 0,
        first.seed,
        first.system_fingerprint,
    )


def _table(entry: TokenLogprob, are_ranked: bool) -> dict[int, Logprob]:
    others = ((rank * are_ranked, one) for rank, one in enumerate(entry.top, 1))
    return {
        one.token_id: Logprob(one.logprob or 0.0, rank or None, one.piece.decode(errors="replace"))
        for rank, one in ((entry.rank, entry), *others)
    }
