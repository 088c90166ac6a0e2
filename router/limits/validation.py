"""The limits on a request, and the checks on its numbers. What passes cannot harm a worker."""

from collections.abc import Collection, Iterator, Sized
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import InvalidRequestError
from kvrelay.types import MAX_TOP_LOGPROBS, ModelInfo
from kvrelay.v1 import inference_pb2 as pb
from router.limits.refusals import ContextOverflowError, ReplyTooLongError

# Each completion has its own copy of the prompt's tokens, grammar and echo, and its own log-probabilities.
MAX_EXPANDED_BYTES = 64 << 20
# About their size in JSON: a token's own, and each of the likeliest beside it.
BYTES_PER_SCORE, BYTES_PER_TOP_LOGPROB = 80, 32
MAX_COMPLETIONS = 2048
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_BIASED_TOKENS = 4096
MAX_ALLOWED_TOKEN_IDS = 1 << 18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS, MAX_BAD_WORD_TOKENS = 256, 32
MAX_LOGPROB_TOKEN_IDS = 128
MAX_PATTERN_TOKENS = 256
MAX_SALT_CHARACTERS = 256
MAX_GRAMMAR_CHARACTERS = 256 << 10
MAX_JSON_CHARACTERS = 1 << 20
MAX_SCHEMA_OBJECTS = 5000
MAX_NESTING = 64
_MAX_PATH_CHARACTERS = 4096

_RANGES = {
    "n": (1, 128),
    # Far above this, float32 can no longer rank the tokens.
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
    "min_tokens": (0, 2**31 - 1),
    "thinking_token_budget": (-1, 2**31 - 1),
}
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def check_ranges(params: pb.SamplingParams) -> None:
    for field, (low, high) in _RANGES.items():
        if not low <= (value := getattr(params, field)) <= high:
            raise InvalidRequestError(f"{field}: must be from {low} to {high}, not {value}")
    if params.HasField("max_tokens") and params.max_tokens < (0 if params.echo else 1):
        raise InvalidRequestError(f"max_tokens: must be at least 1, or 0 with echo, not {params.max_tokens}")


def check_params(params: pb.SamplingParams, model: ModelInfo) -> None:
    check_ranges(params)
    check_count("stop", params.stop, MAX_STOP_STRINGS, "strings")
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in params.stop):
        raise InvalidRequestError(f"stop: each must have 1 to {MAX_STOP_CHARACTERS} characters")
    check_count("stop_token_ids", params.stop_token_ids, MAX_STOP_TOKEN_IDS, "ids")
    check_token_ids("stop_token_ids", params.stop_token_ids, model)
    check_count("logit_bias", params.logit_bias, MAX_BIASED_TOKENS, "tokens")
    check_token_ids("logit_bias", params.logit_bias, model)
    if not all(-100 <= bias <= 100 for bias in params.logit_bias.values()):
        raise InvalidRequestError("logit_bias: each must be from -100 to 100")
    check_count("allowed_token_ids", params.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS, "ids")
    check_token_ids("allowed_token_ids", params.allowed_token_ids, model)
    check_count("bad_words", params.bad_words, MAX_BAD_WORDS, "words")
    if not all(0 < len(word) <= MAX_BAD_WORD_CHARACTERS for word in params.bad_words):
        raise InvalidRequestError(f"bad_words: each must have 1 to {MAX_BAD_WORD_CHARACTERS} characters")
    check_count("logprob_token_ids", params.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS, "ids")
    check_token_ids("logprob_token_ids", params.logprob_token_ids, model)
    if params.logprob_token_ids and not params.HasField("logprobs"):
        raise InvalidRequestError("logprob_token_ids: needs logprobs too")
    _check_truncation(params)
    _check_repetition_detection(params.repetition_detection)


def check_reasoning_effort(effort: str) -> None:
    if effort and effort not in REASONING_EFFORTS:
        raise InvalidRequestError(f"reasoning_effort: must be one of {', '.join(REASONING_EFFORTS)}")


def _check_truncation(params: pb.SamplingParams) -> None:
    if (
        params.HasField("truncate_prompt_tokens")
        and (count := params.truncate_prompt_tokens) < 1
        and count != -1
    ):
        raise InvalidRequestError(f"truncate_prompt_tokens: must be at least 1, or -1, not {count}")
    if params.truncation_side not in ("", "left", "right"):
        raise InvalidRequestError("truncation_side: must be 'left' or 'right'")


def _check_repetition_detection(detection: pb.RepetitionDetection) -> None:
    if not 0 <= detection.min_pattern_size <= detection.max_pattern_size <= MAX_PATTERN_TOKENS:
        raise InvalidRequestError(
            f"repetition_detection: needs 0 <= min_pattern_size <= max_pattern_size <= {MAX_PATTERN_TOKENS}"
        )
    if detection.max_pattern_size and detection.min_count < 2:
        raise InvalidRequestError("repetition_detection: min_count must be at least 2")


def check_length(prompt_tokens: int, params: pb.SamplingParams, model: ModelInfo) -> None:
    limit = model.max_model_len
    if not prompt_tokens:
        raise InvalidRequestError("prompt: must not be empty")
    if prompt_tokens >= limit:
        raise ContextOverflowError(prompt_tokens, limit)
    if prompt_tokens + params.max_tokens > limit:
        raise ReplyTooLongError(prompt_tokens, params.max_tokens, limit)
    if prompt_tokens + (least := params.min_tokens) > limit:
        raise InvalidRequestError(
            f"min_tokens: {least} and the prompt's {prompt_tokens} tokens pass the limit of {limit}"
        )
    if params.HasField("max_tokens") and params.min_tokens > params.max_tokens:
        raise InvalidRequestError(f"min_tokens: {params.min_tokens} is above max_tokens, {params.max_tokens}")


def check_resume(request: pb.GenerateStreamRequest, model: ModelInfo) -> None:
    if not request.sampling.HasField("seed"):
        raise InvalidRequestError("seed: a resumed request needs the one from its first part")
    for delivered in request.resume:
        check_count("resume", delivered.token_ids, model.max_model_len, "tokens")
        check_token_ids("resume", delivered.token_ids, model)


def check_path(field: str, path: str) -> None:
    if not path:
        raise InvalidRequestError(f"{field}: must not be empty")
    check_count(field, path, _MAX_PATH_CHARACTERS, "characters")


def check_count(field: str, items: Sized, limit: int, unit: str) -> None:
    if len(items) > limit:
        raise InvalidRequestError(f"{field}: {len(items)} {unit} pass the limit of {limit}")


def check_token_ids(field: str, token_ids: Collection[int], model: ModelInfo) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < model.vocab_size:
            raise InvalidRequestError(f"{field}: token id {token_id} is outside 0 to {model.vocab_size - 1}")


def json_object(field: str, text: str) -> dict[str, Any]:
    check_count(field, text, MAX_JSON_CHARACTERS, "characters")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        cause = f"nested beyond the limit of {MAX_NESTING}" if "recursion" in str(error) else error
        raise InvalidRequestError(f"{field}: not usable as JSON: {cause}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field}: must be a JSON object")
    if any(depth > MAX_NESTING for depth, _ in containers(value)):
        raise InvalidRequestError(f"{field}: nested beyond the limit of {MAX_NESTING}")
    return value


def containers(value: object, depth: int = 1) -> Iterator[tuple[int, object]]:
    """Each object and array in a JSON value, with its depth."""
    if isinstance(value, dict | list):
        yield depth, value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item, depth + 1)
