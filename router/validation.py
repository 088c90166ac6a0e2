"""Every check on a request. What passes here cannot harm a worker."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.errors import InvalidRequestError
from kvrelay.types import ModelInfo, SamplingParams

MAX_REQUEST_BYTES = 16 << 20
# Far above this, float32 can no longer rank the tokens.
MAX_TEMPERATURE = 100
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_SALT_CHARACTERS = 256


def check_params(params: SamplingParams, cache_salt: str, model: ModelInfo) -> None:
    def require(field: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InvalidRequestError(f"{field}: must be {rule}, not {getattr(params, field)}")

    require("max_tokens", params.max_tokens is None or params.max_tokens >= 1, "at least 1")
    require("temperature", 0 <= params.temperature <= MAX_TEMPERATURE, f"from 0 to {MAX_TEMPERATURE}")
    require("top_k", -1 <= params.top_k < 2**31, "from 1 to 2^31 - 1, or 0 or -1 for no limit")
    require("top_p", 0 < params.top_p <= 1, "above 0 and at most 1")
    require("min_p", 0 <= params.min_p <= 1, "from 0 to 1")
    require("seed", params.seed is None or -(2**63) <= params.seed < 2**63, "a signed 64-bit integer")
    stops = params.stop_strings
    if len(stops) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise InvalidRequestError(
            f"stop: at most {MAX_STOP_STRINGS} strings, of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    if len(params.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise InvalidRequestError(f"stop_token_ids: at most {MAX_STOP_TOKEN_IDS}")
    _check_token_ids("stop_token_ids", params.stop_token_ids, model)
    if len(cache_salt) > MAX_SALT_CHARACTERS:
        raise InvalidRequestError(f"cache_salt: at most {MAX_SALT_CHARACTERS} characters")


def check_prompt(prompt: Sequence[int], params: SamplingParams, model: ModelInfo) -> None:
    limit = model.max_model_len
    if not prompt:
        raise InvalidRequestError("prompt: must not be empty")
    if len(prompt) >= limit:
        raise InvalidRequestError(
            f"prompt: {len(prompt)} tokens leave no room for a reply within the limit of {limit}"
        )
    if params.max_tokens and len(prompt) + params.max_tokens > limit:
        raise InvalidRequestError(
            f"max_tokens: {params.max_tokens} and the prompt's {len(prompt)} tokens pass the limit of {limit}"
        )
    _check_token_ids("prompt", prompt, model)


def with_defaults(params: SamplingParams, prompt_tokens: int, model: ModelInfo) -> SamplingParams:
    """Settles all that the client left open, so that every worker does the same."""
    return replace(
        params,
        max_tokens=params.max_tokens or model.max_model_len - prompt_tokens,
        # 53 bits survive any JSON reader.
        seed=secrets.randbits(53) if params.seed is None else params.seed,
        stop_token_ids=(*params.stop_token_ids, *(() if params.ignore_eos else model.eos_token_ids)),
    )


def _check_token_ids(field: str, token_ids: Sequence[int], model: ModelInfo) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < model.vocab_size:
            raise InvalidRequestError(f"{field}: token id {token_id} is outside 0 to {model.vocab_size - 1}")
