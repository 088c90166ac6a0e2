"""Clients for a router's gRPC API.

with Client("127.0.0.1:50051") as client:
    for part in client.stream("The capital of France is", SamplingParams(max_tokens=8)):
        print(part.text, end="")
"""

from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from kvrelay import errors
from kvrelay.files import read_pem
from kvrelay.replies import status_as_dict, unpack_completion, unpack_model_info
from kvrelay.requests import pack_params, pack_prompt, packing
from kvrelay.types import Completion, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = [("grpc.max_receive_message_length", -1)]
_ERRORS = {
    kind.grpc_code: kind
    for kind in (
        errors.InvalidRequestError,
        errors.AuthenticationError,
        errors.UnknownModelError,
        errors.OverloadedError,
        errors.UnavailableError,
        errors.DeadlineExceededError,
    )
}


class Options(TypedDict, total=False):
    timeout: float | None  # In seconds, for the whole call.
    cache_salt: str
    request_id: str  # For the cluster's logs and spans.


class _Connection:
    _grpc: Any

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        """`tls` is True to trust the usual authorities, or a PEM file of those to trust."""
        self._api_key = api_key
        if tls:
            trust = grpc.ssl_channel_credentials(None if tls is True else read_pem(Path(tls)))
            self._channel = self._grpc.secure_channel(address, trust, _OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, _OPTIONS)
        self._stub: Any = InferenceServiceStub(self._channel)

    def _call(self, method: str, request: object, timeout: float | None, request_id: str = "") -> Any:
        metadata = [("x-request-id", _header("request_id", request_id))] if request_id else []
        if self._api_key:
            metadata.append(("authorization", f"Bearer {_header('api_key', self._api_key)}"))
        return getattr(self._stub, method)(request, timeout=timeout, metadata=tuple(metadata))

    def _generate(
        self, method: str, prompts: Sequence[Prompt], params: SamplingParams | None, options: Options
    ) -> Any:
        if not isinstance(params, SamplingParams | None):
            raise errors.InvalidRequestError("params: must be a SamplingParams")
        if isinstance(prompts, str):
            raise errors.InvalidRequestError("prompts: must be a list")
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; is it one of SamplingParams?")
        request = getattr(pb, f"{method}Request")(
            prompts=map(pack_prompt, prompts), sampling=pack_params(params or SamplingParams())
        )
        with packing("cache_salt"):
            request.cache_salt = options.get("cache_salt", "")
        return self._call(method, request, options.get("timeout"), options.get("request_id", ""))


class Client(_Connection):
    """Safe to share between threads. Closing a stream cancels its request."""

    _grpc = grpc

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Completion:
        return self.generate_many([prompt], _for_one(params), **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """`params.n` completions for each prompt, in order."""
        with _own_errors():
            return [*map(unpack_completion, self._generate("Generate", prompts, params, options).completions)]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        return self.stream_many([prompt], params, **options)

    def stream_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Parts of all the completions, as they come. `index` says whose each is."""
        call = self._generate("GenerateStream", prompts, params, options)
        try:
            with _own_errors():
                for response in call:
                    yield unpack_completion(response.completion)
        finally:
            call.cancel()

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=pack_prompt(prompt, add_special_tokens))
        with _own_errors():
            return list(self._call("Tokenize", request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with _own_errors():
            return str(self._call("Detokenize", _detokenize_request(token_ids), timeout).text)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _own_errors():
            return unpack_model_info(self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same as `GET /status`."""
        with _own_errors():
            return status_as_dict(self._call("GetStatus", pb.GetStatusRequest(), timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Completion:
        return (await self.generate_many([prompt], _for_one(params), **options))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        with _own_errors():
            response = await self._generate("Generate", prompts, params, options)
        return [*map(unpack_completion, response.completions)]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        return self.stream_many([prompt], params, **options)

    async def stream_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        call = self._generate("GenerateStream", prompts, params, options)
        try:
            with _own_errors():
                async for response in call:
                    yield unpack_completion(response.completion)
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=pack_prompt(prompt, add_special_tokens))
        with _own_errors():
            return list((await self._call("Tokenize", request, timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        with _own_errors():
            return str((await self._call("Detokenize", _detokenize_request(token_ids), timeout)).text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _own_errors():
            return unpack_model_info(await self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        with _own_errors():
            return status_as_dict(await self._call("GetStatus", pb.GetStatusRequest(), timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _for_one(params: SamplingParams | None) -> SamplingParams | None:
    if getattr(params, "n", 1) != 1:
        raise errors.InvalidRequestError("n: generate gives one completion; use generate_many")
    return params


def _detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    with packing("tokens"):
        return pb.DetokenizeRequest(token_ids=token_ids)


def _header(field: str, value: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise errors.InvalidRequestError(f"{field}: must be printable ASCII")
    return value


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _ERRORS.get(error.code(), errors.KvrelayError)(error.details()) from error
