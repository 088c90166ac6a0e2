"""A message, whole and streamed, and this API's errors."""

import uuid

import orjson

from kvrelay.errors import KvrelayError
from kvrelay.types import Completion, ToolCall
from router.frontend.anthropic.requests import MessagesRequest
from router.frontend.blocks import BlockShaper, is_whole
from router.frontend.openai.shapes import Json
from router.frontend.translation import reworded
from router.outputs.reply import Reply

PATH = "/v1/messages"

_FIELDS = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# The type of a block's deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_json(error: KvrelayError) -> Json:
    kind = _ERROR_TYPES.get(error.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": reworded(error, _FIELDS)}}


class MessageShaper(BlockShaper):
    def __init__(self, body: MessagesRequest, model_name: str) -> None:
        super().__init__()
        self._max_tokens = body.max_tokens
        self._is_eager = any(tool.get("eager_input_streaming") for tool in body.tools or ())
        # Not the request's id, which a client may repeat: Claude Code merges messages with equal ids.
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def follow(self, reply: Reply) -> None:
        super().follow(reply)
        # This API cannot mark a call as broken, and its SDKs would hand the readable part to the tool.
        if not self._is_eager:
            reply.choices[0].hold_calls()

    def whole_choice(self, completion: Completion) -> bytes:
        content = [_thinking(completion.reasoning)] if completion.reasoning else []
        content += [_text(completion.text)] if completion.text else []
        calls = (call for call in completion.tool_calls if is_whole(call.arguments))
        content += (_tool_use(call, orjson.Fragment(call.arguments)) for call in calls)
        return orjson.dumps(self._message(content) | self._ending(completion))

    def failure_events(self, error: KvrelayError) -> bytes:
        self._emit("error", error_json(error))
        return self._take_events()

    def _begin(self) -> None:
        self._emit(
            "message_start", {"message": self._message([]) | {"stop_reason": None, "stop_sequence": None}}
        )

    def _open(self, call: ToolCall | None) -> None:
        block = _tool_use(call, {}) if call else _text("") if self._kind == "text" else _thinking("")
        self._emit("content_block_start", {"index": self._index, "content_block": block})

    def _add(self, text: str) -> None:
        kind, field = _DELTAS[self._kind or "text"]
        self._emit("content_block_delta", {"index": self._index, "delta": {"type": kind, field: text}})

    def _close(self, *, is_cut: bool) -> None:
        self._emit("content_block_stop", {"index": self._index})

    def _finish(self, last: Completion) -> None:
        self._emit("message_delta", {"delta": self._ending(last), "usage": self._usage()})
        self._emit("message_stop", {})

    def _message(self, content: list[Json]) -> Json:
        return self._head | {
            "content": content,
            "usage": self._usage(),
            "seed": self._reply.choices[0].prompt.sampling.seed,
            "system_fingerprint": self._reply.fingerprint,
        }

    def _usage(self) -> Json:
        """Here the three input counts add up to the prompt."""
        usage = self._reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _ending(self, last: Completion) -> Json:
        if last.finish_reason == "length":
            is_at_cap = self._reply.usage.completion_tokens >= self._max_tokens
            reason = "max_tokens" if is_at_cap else "model_context_window_exceeded"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(last.stop_reason, str) else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": last.stop_reason if reason == "stop_sequence" else None,
        }


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
