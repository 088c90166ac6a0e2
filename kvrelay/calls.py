"""What both clients put in a call: its request, its metadata, and what resumes its stream."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from kvrelay.errors import InvalidRequestError
from kvrelay.replies import unpack_completion
from kvrelay.requests import pack_params, pack_prompt, packing
from kvrelay.routers import Attempts, Routers
from kvrelay.types import MAX_REQUEST_BYTES, Completion, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"

_Request = TypeVar("_Request", pb.GenerateRequest, pb.GenerateStreamRequest)


class Options(TypedDict, total=False):
    timeout: float | None  # In seconds, for the whole call.
    model: str  # A LoRA adapter's name.
    cache_salt: str
    priority: int  # Above 0 for batch work.
    request_id: str  # For the cluster's logs and spans.


class Caller:
    _grpc: Any

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        retry_seconds: float = 0,
    ) -> None:
        """Calls take several routers in turn, and a broken stream goes on at the next.

        `tls` is True to trust the usual authorities, or a PEM file of those to trust.
        `retry_seconds` is how long to keep trying once every router has failed.
        """
        self._routers, self._api_key = Routers(self._grpc, address, tls), api_key
        self._retry_seconds = retry_seconds

    def _begin(self, options: Options) -> tuple[Attempts, tuple[tuple[str, str], ...]]:
        """Returns the call's metadata too."""
        request_id = options.get("request_id")
        metadata = [("x-request-id", _header("request_id", str(request_id)))] if request_id else []
        if self._api_key:
            metadata.append(("authorization", f"Bearer {_one_key(self._api_key)}"))
        return Attempts(self._routers, self._retry_seconds, options.get("timeout")), tuple(metadata)


class ResumableStream:
    """Keeps a request up to date with what has come, so that sending it again resumes it."""

    def __init__(self, request: pb.GenerateStreamRequest) -> None:
        self.request, self._delivered = request, dict[int, pb.Delivered]()

    def take(self, part: pb.Completion) -> Completion:
        if (delivered := self._delivered.get(part.index)) is None:
            delivered = self._delivered[part.index] = self.request.resume.add(index=part.index)
            self.request.sampling.seed = part.seed
        delivered.token_ids.extend(part.token_ids)
        delivered.origin = part.origin or delivered.origin
        return unpack_completion(part)


def generate_request(
    kind: type[_Request], prompts: Sequence[Prompt], params: SamplingParams | None, options: Options
) -> _Request:
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError("params: must be a SamplingParams")
    if isinstance(prompts, str):
        raise InvalidRequestError("prompts: must be a list")
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; is it one of SamplingParams?")
    request = kind(prompts=map(pack_prompt, prompts), sampling=pack_params(params or SamplingParams()))
    with packing("model"):
        request.model = options.get("model") or ""
    with packing("cache_salt"):
        request.cache_salt = options.get("cache_salt", "")
    with packing("priority"):
        request.priority = options.get("priority", 0)
    if request.ByteSize() > MAX_REQUEST_BYTES:  # gRPC's own refusal reads as if a retry could help.
        raise InvalidRequestError(
            f"prompt: the request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB"
        )
    return request


def for_one(params: SamplingParams | None) -> SamplingParams | None:
    if getattr(params, "n", 1) != 1:
        raise InvalidRequestError("n: generate gives one completion; use generate_many")
    return params


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    with packing("tokens"):
        return pb.DetokenizeRequest(token_ids=token_ids)


def is_key_list(text: str) -> bool:
    """A server reads all its keys and their tenants from the variable in which a client finds its own.

    Only the variable is split at commas, so a key from elsewhere may have one.
    """
    is_the_variable = text.strip() == os.environ.get("KVRELAY_API_KEY", "").strip()
    return len(text.split()) > 1 or ("," in text and is_the_variable)


def _one_key(key: str) -> str:
    if is_key_list(key):
        raise InvalidRequestError(
            "api_key: this is a server's list of keys and tenants, so it was not sent; "
            "give one key alone, in place of KVRELAY_API_KEY"
        )
    return _header("api_key", key)


def _header(field: str, value: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise InvalidRequestError(f"{field}: must be printable ASCII")
    return value
