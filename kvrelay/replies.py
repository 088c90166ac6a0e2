"""Converts replies between the plain types and their protobuf messages."""

from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from kvrelay.types import Completion, FinishReason, ModelInfo, Timings, TokenLogprob, ToolCall, Usage
from kvrelay.v1 import inference_pb2 as pb

_REASON_CODES: dict[FinishReason, pb.FinishReason.ValueType] = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
    "repetition": pb.FINISH_REASON_REPETITION,
}
_REASONS = {code: reason for reason, code in _REASON_CODES.items()}


def pack_completion(part: Completion) -> pb.Completion:
    message = pb.Completion(
        text=part.text, token_ids=part.token_ids, index=part.index, reasoning=part.reasoning
    )
    if part.seed is not None:
        message.seed = part.seed
    if part.origin:
        message.origin = part.origin
    if part.prompt_text:
        message.prompt_text = part.prompt_text
    if part.prompt_token_ids:
        message.prompt_token_ids.extend(part.prompt_token_ids)
    for call in part.tool_calls:
        message.tool_calls.add(**asdict(call))
    for entry in part.logprobs:
        _add_logprob(message.logprobs, entry)
    for entry in part.prompt_logprobs:
        _add_logprob(message.prompt_logprobs, entry)
    if part.finish_reason:
        assert part.usage
        assert part.timings
        ending = pb.Completion(
            finish_reason=_REASON_CODES[part.finish_reason],
            usage=pb.Usage(**asdict(part.usage)),
            numerics_changed=part.numerics_changed,
            timings=pb.Timings(**asdict(part.timings)),
            request_id=part.request_id or "",
            system_fingerprint=part.system_fingerprint,
        )
        message.MergeFrom(ending)
        if isinstance(part.stop_reason, str):
            message.stop_string = part.stop_reason
        elif part.stop_reason is not None:
            message.stop_token_id = part.stop_reason
    return message


def unpack_completion(message: pb.Completion) -> Completion:
    part = Completion(
        message.text,
        list(message.token_ids),
        message.index,
        message.reasoning,
        [ToolCall(**_fields(call)) for call in message.tool_calls],
        [*map(_unpack_logprob, message.logprobs)],
        [*map(_unpack_logprob, message.prompt_logprobs)],
        origin=message.origin,
        prompt_text=message.prompt_text,
    )
    if message.prompt_token_ids:
        part.prompt_token_ids = list(message.prompt_token_ids)
    if message.HasField("seed"):
        part.seed = message.seed
    if message.finish_reason:
        part.finish_reason, part.numerics_changed = _REASONS[message.finish_reason], message.numerics_changed
        part.usage, part.timings = Usage(**_fields(message.usage)), Timings(**_fields(message.timings))
        part.request_id, part.system_fingerprint = message.request_id, message.system_fingerprint
        if kind := message.WhichOneof("stop_reason"):
            part.stop_reason = getattr(message, kind)
    return part


def unpack_model_info(info: pb.GetModelInfoResponse) -> ModelInfo:
    values: dict[str, Any] = _fields(info) | {
        "eos_token_ids": [*info.eos_token_ids],
        "adapters": [*info.adapters],
    }
    return ModelInfo(**values)


def status_as_dict(status: pb.GetStatusResponse) -> dict[str, Any]:
    """As `/status` gives it. Protobuf's own JSON form would turn 64-bit counts into strings."""
    return _fields(status) | {"workers": [_fields(worker) for worker in status.workers]}


def _add_logprob(entries: Any, entry: TokenLogprob) -> None:
    added = entries.add(
        token_id=entry.token_id, piece=entry.piece, logprob=entry.logprob, text_offset=entry.text_offset
    )
    if entry.rank:
        added.rank = entry.rank
    for other in entry.top:
        _add_logprob(added.top, other)


def _unpack_logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    logprob = entry.logprob if entry.HasField("logprob") else None
    top = tuple(map(_unpack_logprob, entry.top))
    return TokenLogprob(entry.token_id, entry.piece, logprob, top, entry.text_offset, entry.rank)


def _fields(message: Message) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
