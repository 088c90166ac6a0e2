"""A response, whole and streamed, and this API's errors."""

import time
import uuid
from itertools import count

import orjson
from pydantic_core import to_json

from kvrelay.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.types import Completion, ToolCall
from router.frontend.blocks import BlockShaper, is_whole
from router.frontend.openai import replies as openai
from router.frontend.openai.shapes import Json
from router.frontend.responses.requests import ResponsesRequest
from router.frontend.responses.tools import Tool, by_flat_name, custom_input
from router.frontend.translation import reworded
from router.limits.admission import Ticket
from router.limits.refusals import ContextOverflowError
from router.outputs.reply import Reply

PATH = "/v1/responses"

_FIELDS = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "json_object": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# For each type of item: how its ids begin, how the events about its text begin, and that text's field.
_ITEMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
# A stream keeps all its text, and its closing events repeat that four times.
_COPIES_OF_TEXT = 5
# What a response repeats of its request is kept, and may be in three events at once.
_COPIES_OF_ECHO = 4
_BYTES_PER_ITEM = 2048


def error_json(error: KvrelayError) -> Json:
    details = openai.error_json(error)["error"]
    field = _FIELDS.get(details["param"], details["param"])
    return {"error": details | {"message": reworded(error, _FIELDS), "param": field}}


class ResponseShaper(BlockShaper):
    def __init__(self, body: ResponsesRequest, model_name: str, ticket: Ticket) -> None:
        """Its time grows with the request, so it may run on another thread."""
        super().__init__()
        self._ticket, self._is_stream, self._tools = ticket, body.stream, by_flat_name(body.tools or ())
        self._id, self._numbers = uuid.uuid4().hex, count()
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model_name, "error": None, "incomplete_details": None, "usage": None}
        echoed = {name: to_json(value, inf_nan_mode="null") for name, value in _echoed(body).items()}
        self._head |= {name: orjson.Fragment(value) for name, value in echoed.items()}
        self._echo_bytes = sum(map(len, echoed.values()))
        self._output: list[Json] = []  # The items that are done.
        self._item: Json = {}
        self._text = bytearray()  # Of the open item.

    def follow(self, reply: Reply) -> None:
        super().follow(reply)
        self._head["seed"] = reply.choices[0].prompt.sampling.seed
        self._hold(_COPIES_OF_ECHO * self._echo_bytes)

    def whole_choice(self, completion: Completion) -> bytes:
        self.event(completion)
        return orjson.dumps(self._ended(completion))

    def failure_events(self, error: KvrelayError) -> bytes:
        self._begin_once()
        failure = error_json(error)["error"] | {"code": _failure_code(error)}
        self._emit("response.failed", {"response": self._response("failed") | {"error": failure}})
        return self._take_events()

    def _begin(self) -> None:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, {"response": self._response("in_progress")})

    def _open(self, call: ToolCall | None) -> None:
        self._hold(_BYTES_PER_ITEM)
        item: Json
        if call:
            tool = self._tools.get(call.name) or Tool(None, call.name, is_custom=False)
            kind = "custom_tool_call" if tool.is_custom else "function_call"
            item = {"type": kind, "call_id": call.id, "name": tool.name, _ITEMS[kind][2]: ""}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
        elif self._kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        else:
            item = {"type": "reasoning", "summary": [], "content": [], "encrypted_content": None}
        prefix, self._event_prefix, self._field = _ITEMS[item["type"]]
        self._item = item | {"id": f"{prefix}_{self._id}_{self._index}", "status": "in_progress"}
        self._place = {"item_id": self._item["id"], "output_index": self._index}
        self._emit("response.output_item.added", {"output_index": self._index, "item": self._item})
        if not call:
            self._place["content_index"] = 0
            self._emit("response.content_part.added", self._place | {"part": self._part("")})

    def _add(self, text: str) -> None:
        self._hold(_COPIES_OF_TEXT * len(orjson.dumps(text)))
        self._text += text.encode()
        if self._item["type"] != "custom_tool_call":  # Its input is known only once its JSON is whole.
            self._emit_text("delta", "delta", text)

    def _close(self, *, is_cut: bool) -> None:
        item, text = self._item, self._text.decode()
        self._text.clear()
        if self._kind == "call":
            is_cut = not is_whole(text)
        if item["type"] == "custom_tool_call":
            self._emit_text("delta", "delta", text := custom_input(text))
        self._emit_text("done", self._field, text)
        if self._kind == "call":
            item[self._field] = text
        else:
            item["content"] = [self._part(text)]
            self._emit("response.content_part.done", self._place | {"part": self._part(text)})
        item["status"] = "incomplete" if is_cut else "completed"
        self._output.append(item)
        self._emit("response.output_item.done", {"output_index": self._index, "item": item})

    def _finish(self, last: Completion) -> None:
        response = self._ended(last)
        self._emit(f"response.{response['status']}", {"response": response})

    def _emit(self, name: str, data: Json) -> None:
        if self._is_stream:
            super()._emit(name, data | {"sequence_number": next(self._numbers)})

    def _emit_text(self, stage: str, field: str, text: str) -> None:
        more: Json = {"logprobs": []} if self._kind == "text" else {}
        self._emit(f"{self._event_prefix}.{stage}", self._place | {field: text} | more)

    def _part(self, text: str) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self._output}

    def _ended(self, last: Completion) -> Json:
        usage = self._reply.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.choices[0].reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._head["system_fingerprint"] = last.system_fingerprint
        if last.finish_reason != "length":
            return self._response("completed") | {"usage": counts}
        return self._response("incomplete") | {
            "usage": counts,
            "incomplete_details": {"reason": "max_output_tokens"},
        }

    def _hold(self, size: int) -> None:
        self._ticket.resize(self._ticket.completions, self._ticket.size + size)


def _echoed(body: ResponsesRequest) -> Json:
    given = ("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")
    return {name: getattr(body, name) for name in given} | {
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": None,
        "store": False,
        "text": {"format": {"type": "text"}, **(body.text or {})},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "truncation": "disabled",
    }


def _failure_code(error: KvrelayError) -> str:
    """Clients choose by these whether to retry."""
    if isinstance(error, ContextOverflowError):
        return error.code
    if isinstance(error, OverloadedError):
        return "rate_limit_exceeded"
    return "invalid_prompt" if isinstance(error, InvalidRequestError) else "server_error"
