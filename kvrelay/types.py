"""Requests and replies, as the client gives and gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

FinishReason = Literal["stop", "length"]


class Message(TypedDict):
    role: str
    content: str


# Text, token ids, or a conversation for the model's chat template.
Prompt = str | Sequence[int] | Sequence[Message]


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to generate. The same prompt, parameters and seed always give the same tokens."""

    max_tokens: int | None = None  # None runs to the context limit.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 or -1 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None lets the router draw one.
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Prompt tokens that the prefix cache spared.


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole reply, or the next part of a streamed one. The last part has the optional fields."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
