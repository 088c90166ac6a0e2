"""Converts between the plain types and their protobuf messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, cast

from kvrelay.errors import InvalidRequestError
from kvrelay.types import Completion, FinishReason, Message, Prompt, SamplingParams, Usage
from kvrelay.v1 import inference_pb2 as pb

_REASON_CODES: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_REASONS = {code: reason for reason, code in _REASON_CODES.items()}


@contextmanager
def packing(field: str) -> Iterator[None]:
    """Names the field whose value a message cannot carry."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field}: {error}") from None


def is_chat(prompt: Prompt) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)


def pack_prompt(prompt: Prompt) -> pb.Prompt:
    if isinstance(prompt, bytes | Mapping):
        raise TypeError("must be text, a list of token ids or a list of messages")
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt)
    if is_chat(prompt):
        if not all(isinstance(turn.get("content"), str) for turn in cast(Sequence[Message], prompt)):
            raise TypeError("each message's content must be text")
        return pb.Prompt(
            chat=pb.Chat(messages=[pb.ChatMessage(**turn) for turn in cast(Sequence[Message], prompt)])
        )
    return pb.Prompt(token_ids=pb.TokenIds(ids=cast(Sequence[int], prompt)))


def unpack_prompt(prompt: pb.Prompt) -> Prompt:
    if prompt.HasField("token_ids"):
        return list(prompt.token_ids.ids)
    if prompt.HasField("chat"):
        return [Message(role=turn.role, content=turn.content) for turn in prompt.chat.messages]
    return prompt.text


def pack_params(params: SamplingParams) -> pb.SamplingParams:
    message = pb.SamplingParams()
    values: dict[str, Any] = asdict(params) | {"stop": params.stop_strings}
    for name, value in values.items():
        with packing(name):
            message.MergeFrom(pb.SamplingParams(**{name: value}))
    return message


def unpack_params(params: pb.SamplingParams) -> SamplingParams:
    values: dict[str, Any] = {field.name: value for field, value in params.ListFields()}
    values.update(stop=tuple(params.stop), stop_token_ids=tuple(params.stop_token_ids))
    return SamplingParams(**values)


def pack_completion(completion: Completion) -> pb.Completion:
    message = pb.Completion(text=completion.text, token_ids=completion.token_ids)
    if usage := completion.usage:
        message.finish_reason, message.seed = _REASON_CODES[completion.finish_reason], completion.seed or 0
        message.usage.prompt_tokens = usage.prompt_tokens
        message.usage.completion_tokens = usage.completion_tokens
        message.usage.cached_tokens = usage.cached_tokens
    return message


def unpack_completion(message: pb.Completion) -> Completion:
    if not message.HasField("usage"):
        return Completion(message.text, list(message.token_ids))
    usage = Usage(message.usage.prompt_tokens, message.usage.completion_tokens, message.usage.cached_tokens)
    return Completion(
        message.text, list(message.token_ids), _REASONS.get(message.finish_reason), usage, message.seed
    )


def status_as_dict(status: pb.GetStatusResponse) -> dict[str, Any]:
    """As `/status` gives it. Protobuf's own JSON form would turn 64-bit counts into strings."""

    def fields(message: pb.GetStatusResponse | pb.WorkerStatus) -> dict[str, Any]:
        return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}

    return fields(status) | {"workers": [fields(worker) for worker in status.workers]}
