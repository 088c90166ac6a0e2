"""Reply bodies, whole and streamed."""

import time
from dataclasses import asdict
from typing import Any

import orjson

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.types import Completion, ToolCall
from router.frontend.openai import logprobs
from router.frontend.openai.requests import ChatRequest, Generation
from router.outputs.reply import Reply

_Json = dict[str, Any]

END_OF_STREAM = b"data: [DONE]\n\n"


class Shaper:
    def __init__(self, body: Generation, reply: Reply, model_name: str) -> None:
        self._body, self._reply, self._is_chat = body, reply, isinstance(body, ChatRequest)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{body.id_prefix}-{reply.caller.request_id}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        options = body.stream_options or {}
        self._ends_with_usage = options.get("include_usage")
        self._always_usage = self._ends_with_usage and options.get("continuous_usage_stats")
        self._has_logprobs, self._begun = body.top_count() is not None, set[int]()
        self._naming = logprobs.by_id if body.return_tokens_as_token_ids else logprobs.by_text
        self._tells_of_prompt = (
            body.return_token_ids or body.return_prompt_text or body.prompt_logprobs is not None
        )
        # A chat has one prompt, so what is told of it stands once, beside the choices.
        self._told, self._chat_prompt = set[int](), b""

    def whole_start(self) -> bytes:
        """Then come the choices, with commas between them, and `whole_end`."""
        return orjson.dumps(self._head).removesuffix(b"}") + b',"choices":['

    def whole_choice(self, completion: Completion) -> bytes:
        choice = self._choice(completion)
        if self._tells_of_prompt and (facts := self._of_prompt(completion)):
            if self._is_chat:  # Written out here, since `whole_end` runs on the event loop.
                self._chat_prompt = orjson.dumps(facts)[1:-1] + b","
            else:
                choice |= facts
        return orjson.dumps(choice)

    def whole_end(self) -> bytes:
        rest = {"usage": _usage(self._reply), "seed": self._reply.choices[0].prompt.sampling.seed}
        return (
            b"],"
            + self._chat_prompt
            + orjson.dumps(rest | {"system_fingerprint": self._reply.fingerprint}).removeprefix(b"{")
        )

    def event(self, part: Completion) -> bytes:
        chunk = self._head | {"choices": [choice := self._choice(part)]}
        if self._tells_of_prompt:
            (chunk if self._is_chat else choice).update(self._of_prompt(part))
        if part.finish_reason:
            chunk |= {"seed": part.seed, "system_fingerprint": part.system_fingerprint}
        if self._always_usage:
            chunk["usage"] = _usage(self._reply)
        return as_event(chunk)

    def last_events(self) -> bytes:
        if not self._ends_with_usage:
            return END_OF_STREAM
        return as_event(self._head | {"choices": [], "usage": _usage(self._reply)}) + END_OF_STREAM

    def _of_prompt(self, part: Completion) -> _Json:
        """Empty if an earlier part has told it."""
        if (teller := 0 if self._is_chat else part.index) in self._told:
            return {}
        self._told.add(teller)
        body, facts = self._body, dict[str, Any]()
        if body.return_token_ids:
            facts["prompt_token_ids"] = self._reply.choices[part.index].prompt.token_ids
        if body.return_prompt_text:
            facts["prompt_text"] = part.prompt_text
        if body.prompt_logprobs is not None:
            facts["prompt_logprobs"] = logprobs.prompt_logprobs(part.prompt_logprobs)
        return facts

    def _choice(self, part: Completion) -> _Json:
        choice: _Json = {"index": part.index, "logprobs": None, "finish_reason": part.finish_reason}
        if self._is_chat:
            choice["delta" if self._body.stream else "message"] = self._message(part)
        else:
            choice["text"] = part.text
        if self._has_logprobs:
            entries = [*part.prompt_logprobs, *part.logprobs] if self._body.echo else part.logprobs
            shape = logprobs.chat_logprobs if self._is_chat else logprobs.text_logprobs
            choice["logprobs"] = shape(entries, self._naming)
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
            if self._reply.choices[part.index].prompt.seeds.differ:
                choice["seed"] = part.seed
        if part.numerics_changed:
            choice["numerics_changed"] = True
        if part.timings and self._body.include_timings:
            choice["timings"] = asdict(part.timings)
        return choice

    def _message(self, part: Completion) -> _Json:
        message: _Json = {"content": part.text or (None if part.tool_calls or part.reasoning else "")}
        if part.index not in self._begun:
            self._begun.add(part.index)
            message["role"] = "assistant"
        if part.reasoning:  # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        if part.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in part.tool_calls]
        return message

    def _tool_call(self, call: ToolCall) -> _Json:
        place = {"index": call.index} if self._body.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}


def as_event(data: _Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def error_json(error: KvrelayError) -> _Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    field = error.field if isinstance(error, InvalidRequestError) else None
    return {"error": {"message": str(error), "type": kind, "param": field, "code": error.code}}


def _usage(reply: Reply) -> _Json:
    usage, thought = reply.usage, reply.reasoning_tokens
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | ({"completion_tokens_details": {"reasoning_tokens": thought}} if thought else {})
