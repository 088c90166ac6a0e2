"""Packs requests into protobuf messages, the one form that a router reads.

The Python client and the HTTP frontend both come through here, so both accept the same shapes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay.types import Chat, Message, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb

_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_UNSPECIFIED,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
# For each type of content part, the key of its text.
_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {
    "refusal": "refusal",
    "thinking": "thinking",
}
_PARAM_DEFAULTS = {field.name: field.default for field in fields(SamplingParams)}


@contextmanager
def packing(field: str) -> Iterator[None]:
    """Names the field whose value a message cannot carry."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"{field}: {error} is missing") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{field}: {str(error)[:200]}") from None


def pack_prompt(prompt: Prompt, add_special_tokens: bool | None = None) -> pb.Prompt:
    kind: dict[str, Any]
    with packing("prompt"):
        match prompt:
            case str():
                kind = {"text": prompt}
            case Chat():
                kind = {"chat": _pack_chat(prompt)}
            case [Mapping(), *_]:
                kind = {"chat": _pack_chat(Chat(prompt))}  # type: ignore[arg-type]
            case [str() | Sequence() | Chat(), *_]:
                raise TypeError("this is a list of prompts; pass one, or call generate_many or stream_many")
            case bytes() | Mapping() | None | int() | float():
                raise TypeError("must be text, a list of token ids or a list of messages")
            case _:
                kind = {"token_ids": {"ids": prompt}}
        return pb.Prompt(**kind, add_special_tokens=add_special_tokens)


def pack_params(params: SamplingParams) -> pb.SamplingParams:
    message = pb.SamplingParams()
    for name, default in _PARAM_DEFAULTS.items():
        if (value := getattr(params, name)) is not default:
            with packing(name):
                if name in ("stop", "choice", "bad_words") and isinstance(value, str):
                    value = [value]
                elif name in ("choice", "allowed_token_ids") and not len(value):
                    raise ValueError("must not be empty")
                elif name == "json_schema":
                    value = _as_json(value)
                elif name == "repetition_detection":
                    value = dict(value)
                message.MergeFrom(pb.SamplingParams(**{name: value}))
    return message


def _pack_chat(chat: Chat) -> pb.Chat:
    with packing("messages"):
        packed = pb.Chat(
            messages=map(_pack_message, chat.messages),
            parallel_tool_calls=chat.parallel_tool_calls,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            reasoning_effort=chat.reasoning_effort or "",
        )
    with packing("tools"):
        for function in map(_function_of, chat.tools):
            packed.tools.add(
                name=function["name"],
                description=function.get("description"),
                parameters=_as_json(function.get("parameters")),
                strict=function.get("strict"),
            )
    with packing("tool_choice"):
        if not isinstance(chat.tool_choice, str):
            packed.tool_choice = pb.TOOL_CHOICE_REQUIRED
            packed.tool_name = _function_of(chat.tool_choice)["name"]
        elif chat.tool_choice in _TOOL_CHOICES:
            packed.tool_choice = _TOOL_CHOICES[chat.tool_choice]
        else:
            raise ValueError("must be 'auto', 'none', 'required' or a function")
    with packing("chat_template_kwargs"):
        packed.chat_template_kwargs = _as_json(chat.chat_template_kwargs) or ""
    return packed


def _pack_message(message: Message) -> pb.ChatMessage:
    if message.get("function_call"):
        raise ValueError("function_call is not supported; use tool_calls")
    text, thinking = _text_and_thinking(message.get("content") or "", message["role"])
    packed = pb.ChatMessage(
        role=message["role"],
        content=text,
        name=message.get("name") or "",
        tool_call_id=message.get("tool_call_id") or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or thinking,
    )
    for call in message.get("tool_calls") or ():
        function = _function_of(call)
        packed.tool_calls.add(
            id=call.get("id"), name=function["name"], arguments=_as_json(function.get("arguments"))
        )
    return packed


def _text_and_thinking(content: str | Sequence[str | Mapping[str, Any]], role: str) -> tuple[str, str]:
    """Templates show only an assistant's thinking, so that of another role counts as text."""
    if isinstance(content, str):
        return content, ""
    texts, thoughts = list[str](), list[str]()
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        elif (kind := part["type"]) in _TEXT_KEYS:
            (thoughts if (kind, role) == ("thinking", "assistant") else texts).append(part[_TEXT_KEYS[kind]])
        else:
            raise ValueError(f"content of type {kind!r} is not supported, only text")
    return "\n".join(texts), "\n".join(thoughts)


def _function_of(item: Mapping[str, Any]) -> Any:
    if (kind := item.get("type") or "function") != "function":
        raise ValueError(f"type {kind!r} is not supported, only 'function'")
    return item["function"]


def _as_json(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
