"""The shapes of OpenAI's completions API."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.types import Completion, SamplingParams, Usage

# Features that kvrelay lacks, with the values that ask for nothing. Ignoring another value
# would give a reply that looks right and is not.
_LACKING: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (),
    "logprobs": (),
    "suffix": ("",),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
}
_EXPECTED = {
    "prompt": "must be one text or one list of token ids",
    "stop": "must be a string or a list of strings",
}


def _unwrap(prompt: object) -> object:
    """Many clients send even one prompt in a list."""
    match prompt:
        case [str() | list() as only]:
            return only
    return prompt


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(BaseModel):
    """A null counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, extra="allow")

    prompt: Annotated[str | list[int], BeforeValidator(_unwrap)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> "CompletionRequest":
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = str(first["loc"][0]) if first["loc"] else "body"
            raise InvalidRequestError(f"{field}: {_EXPECTED.get(field, first['msg'])}") from None
        for field, value in (request.model_extra or {}).items():
            if (
                field in _LACKING
                and value is not None
                and value is not False
                and value not in _LACKING[field]
            ):
                raise InvalidRequestError(f"{field}: not supported")
        return request

    def sampling_params(self) -> SamplingParams:
        values = {field.name: getattr(self, field.name) for field in fields(SamplingParams)}
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})


def choices_json(completion: Completion) -> list[dict[str, Any]]:
    return [
        {"index": 0, "text": completion.text, "logprobs": None, "finish_reason": completion.finish_reason}
    ]


def usage_json(usage: Usage | None) -> dict[str, Any] | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def error_json(error: KvrelayError) -> dict[str, Any]:
    field = error.field if isinstance(error, InvalidRequestError) else None
    kind = "invalid_request_error" if field else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": field, "code": error.grpc_code.name.lower()}
    }
