"""Clients for a router's gRPC API.

with Client("127.0.0.1:50051") as client:
    for part in client.stream("The capital of France is", SamplingParams(max_tokens=8)):
        print(part.text, end="")
"""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import grpc

from kvrelay import errors, wire
from kvrelay.types import Completion, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_Request = TypeVar("_Request", pb.GenerateRequest, pb.GenerateStreamRequest)
_OPTIONS = [("grpc.max_receive_message_length", -1)]
_ERRORS = {
    kind.grpc_code: kind
    for kind in (
        errors.InvalidRequestError,
        errors.UnknownModelError,
        errors.OverloadedError,
        errors.UnavailableError,
        errors.DeadlineExceededError,
    )
}


class Client:
    """Safe to share between threads. A `timeout` is in seconds and covers the whole call."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Completion:
        request = _request(pb.GenerateRequest, prompt, params, cache_salt)
        with _own_errors():
            return wire.unpack_completion(self._stub.Generate(request, timeout=timeout).completion)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Generator[Completion, None, None]:
        """Yields the reply in parts. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(
            _request(pb.GenerateStreamRequest, prompt, params, cache_salt), timeout=timeout
        )
        try:
            with _own_errors():
                for response in call:
                    yield wire.unpack_completion(response.completion)
        finally:
            call.cancel()

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _own_errors():
            return _model_info(self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same as `GET /status`."""
        with _own_errors():
            return wire.status_as_dict(self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Completion:
        request = _request(pb.GenerateRequest, prompt, params, cache_salt)
        with _own_errors():
            return wire.unpack_completion((await self._stub.Generate(request, timeout=timeout)).completion)

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> AsyncGenerator[Completion, None]:
        """Yields the reply in parts. Closing the generator, or cancelling its task, cancels the request."""
        call = self._stub.GenerateStream(
            _request(pb.GenerateStreamRequest, prompt, params, cache_salt), timeout=timeout
        )
        try:
            with _own_errors():
                async for response in call:
                    yield wire.unpack_completion(response.completion)
        finally:
            call.cancel()

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with _own_errors():
            return _model_info(await self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        with _own_errors():
            return wire.status_as_dict(await self._stub.GetStatus(pb.GetStatusRequest(), timeout=timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _request(
    kind: type[_Request], prompt: Prompt, params: SamplingParams | None, cache_salt: str
) -> _Request:
    if not isinstance(params, SamplingParams | None):
        raise errors.InvalidRequestError("params: must be a SamplingParams")
    with wire.packing("prompt"):
        request = kind(prompt=wire.pack_prompt(prompt), sampling=wire.pack_params(params or SamplingParams()))
    with wire.packing("cache_salt"):
        request.cache_salt = cache_salt
    return request


def _model_info(info: pb.GetModelInfoResponse) -> ModelInfo:
    return ModelInfo(
        info.name, info.max_model_len, info.vocab_size, list(info.eos_token_ids), info.has_chat_template
    )


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _ERRORS.get(error.code(), errors.KvrelayError)(error.details()) from error
