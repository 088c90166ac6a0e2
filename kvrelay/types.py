"""Requests and replies, as the client gives and gets them."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

MAX_REQUEST_BYTES = 16 << 20
MAX_TOP_LOGPROBS = 20

FinishReason = Literal["stop", "length", "tool_calls", "repetition"]

# As in OpenAI's API: `role` and `content`, and perhaps `name`, `tool_calls` or `tool_call_id`.
Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation with options. Tools and `tool_choice` are written as in OpenAI's API."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None is True, unless the final message is continued.
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # "none" switches thinking off.


# Text, token ids, or a conversation for the model's chat template.
Prompt = str | Sequence[int] | Sequence[Message] | Chat


@dataclass(unsafe_hash=True, kw_only=True, slots=True)  # Scripts for vLLM change its fields.
class SamplingParams:
    """How to generate. The same prompt, parameters and seed always give the same tokens."""

    # For these six, None takes the model's default.
    max_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy.
    top_k: int | None = None  # 0 or -1 keeps all.
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None lets the router draw one.
    n: int = 1
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # How many of the likeliest tokens to give beside each token's own.
    logprob_token_ids: Sequence[int] = ()  # Given in place of the likeliest.
    prompt_logprobs: int | None = None  # As `logprobs`, for the prompt's tokens.
    echo: bool = False
    return_prompt_text: bool = False
    return_token_ids: bool = False  # Of the prompt. A completion always has its own.
    fit_max_tokens: bool = False  # To the room that the prompt leaves, in place of a refusal.
    detokenize: InitVar[bool] = True  # Scripts for vLLM pass it. The text is given either way.
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    allowed_token_ids: Sequence[int] | None = None
    bad_words: str | Sequence[str] = ()
    # With `max_pattern_size`, `min_count`, and perhaps `min_pattern_size`.
    repetition_detection: Mapping[str, int] | None = None
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as leave room for the reply.
    truncation_side: Literal["left", "right"] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    # At most one of these says what the text must be.
    json_object: bool = False
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Prompt tokens that the prefix cache spared.


@dataclass(frozen=True, slots=True)
class Timings:
    """Queue, prefill and decode add up to the whole. The other two also count from the first token."""

    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    second_token_ms: float
    decode_ms: float


@dataclass(slots=True)
class TokenLogprob:
    token_id: int
    piece: bytes  # May be part of a character.
    logprob: float | None  # None for a prompt's first token.
    top: Sequence["TokenLogprob"] = ()
    text_offset: int = 0
    rank: int = 0  # From 1, for the tokens that `prompt_logprobs` asks for.


@dataclass(slots=True)
class ToolCall:
    """In a stream, a call's first part has its id and name, and each has more of its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Completion:
    """A whole completion, or the next part of a streamed one."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    index: int = 0  # The prompt's index times `n`, plus the choice's.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    seed: int | None = None  # In the first part and the last.
    origin: str = field(default="", compare=False)  # What resuming needs, in a part that changes it.

    # Only the last part has these.
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    numerics_changed: bool = False  # Workers with different arithmetic made its tokens.
    timings: Timings | None = field(default=None, compare=False)
    request_id: str | None = field(default=None, compare=False)
    stop_reason: str | int | None = None  # The request's stop string or stop token, if one ended it.

    prompt_text: str = ""  # In the first part, with `return_prompt_text`.
    prompt_token_ids: list[int] = field(default_factory=list)  # In that of a prompt's first completion.
    # In the last part: the ids of the weights, the numerics and any adapter, joined by hyphens.
    system_fingerprint: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
    adapters: list[str] = field(default_factory=list)  # The LoRA adapters that this caller may use.
