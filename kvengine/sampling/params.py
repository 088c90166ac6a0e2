"""How a sequence's tokens are picked, as the router settled it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    max_tokens: int
    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    grammar: str = ""
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[tuple[int, ...]] = ()
    logprob_token_ids: Sequence[int] = ()
    prompt_logprobs: int | None = None
    logprobs_mode: str = ""  # Empty is raw_logprobs.

    @property
    def bans_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def needs_processor(self) -> bool:
        """Whether the logits are changed before the draw."""
        return bool(self.penalises or self.logit_bias or self.min_tokens or self.grammar or self.bans_tokens)
