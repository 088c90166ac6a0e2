"""Clients for the routers' gRPC API.

with Client("127.0.0.1:50051") as client:
    for part in client.stream("The capital of France is", SamplingParams(max_tokens=8)):
        print(part.text, end="")
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar, Unpack

import grpc

from kvrelay.errors import InvalidRequestError
from kvrelay.replies import status_as_dict, unpack_completion, unpack_model_info
from kvrelay.requests import pack_params, pack_prompt, packing
from kvrelay.routers import Attempts, Routers, error_of
from kvrelay.types import MAX_REQUEST_BYTES, Completion, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"

_Request = TypeVar("_Request", pb.GenerateRequest, pb.GenerateStreamRequest)


class Options(TypedDict, total=False):
    timeout: float | None  # In seconds, for the whole call.
    model: str  # A LoRA adapter's name.
    cache_salt: str
    priority: int  # Above 0 for batch work.
    request_id: str  # For the cluster's logs and spans.


class _Base:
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


class Client(_Base):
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
        response = self._call("Generate", _request(pb.GenerateRequest, prompts, params, options), **options)
        return [*map(unpack_completion, response.completions)]

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> "Submitted":
        """Returns at once, so that one thread can keep thousands in flight. It tries only one router."""
        request, (attempts, metadata) = (
            _request(pb.GenerateRequest, [prompt], params, options),
            self._begin(options),
        )
        stub, timeout = next(iter(attempts))
        return Submitted(stub.Generate.future(request, timeout=timeout, metadata=metadata))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        return self.stream_many([prompt], params, **options)

    def stream_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Parts of all the completions, as they come. `index` says whose each is."""
        stream = _Stream(_request(pb.GenerateStreamRequest, prompts, params, options))
        attempts, metadata = self._begin(options)
        for stub, timeout in attempts:
            call = stub.GenerateStream(stream.request, timeout=timeout, metadata=metadata)
            try:
                for response in call:
                    attempts.progressed()
                    yield stream.take(response.completion)
                return
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))
            finally:
                call.cancel()

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=pack_prompt(prompt, add_special_tokens))
        return list(self._call("Tokenize", request, timeout=timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str(self._call("Detokenize", _detokenize_request(token_ids), timeout=timeout).text)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return unpack_model_info(self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout=timeout))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same as `GET /status`."""
        return status_as_dict(self._call("GetStatus", pb.GetStatusRequest(), timeout=timeout))

    def drain(self, worker_id: str, *, timeout: float | None = None) -> None:
        """Returns when the worker has left."""
        self._call("DrainWorker", pb.DrainWorkerRequest(worker_id=worker_id), timeout=timeout)

    def load_lora_adapter(
        self, name: str, path: str | Path, *, load_inplace: bool = False, timeout: float | None = None
    ) -> None:
        """Returns when every router serves it. `path` is a folder in --lora-root, or `hf://ORG/NAME`."""
        request = pb.LoadLoraAdapterRequest(lora_name=name, lora_path=str(path), load_inplace=load_inplace)
        self._call("LoadLoraAdapter", request, timeout=timeout)

    def unload_lora_adapter(self, name: str, *, timeout: float | None = None) -> None:
        self._call("UnloadLoraAdapter", pb.UnloadLoraAdapterRequest(lora_name=name), timeout=timeout)

    def update_weights_from_disk(
        self, model_path: str | Path, *, abort_all_requests: bool = False, timeout: float | None = None
    ) -> str:
        """Returns once every worker has them, with the id that replies' `system_fingerprint` begins with."""
        request = pb.UpdateWeightsFromDiskRequest(
            model_path=str(model_path), abort_all_requests=abort_all_requests
        )
        return str(self._call("UpdateWeightsFromDisk", request, timeout=timeout).weights_id)

    def sleep(self, *, abort_all_requests: bool = False, timeout: float | None = None) -> None:
        """Returns once the weights and KV have left every worker's device."""
        self._call("Sleep", pb.SleepRequest(abort_all_requests=abort_all_requests), timeout=timeout)

    def wake_up(self, *, timeout: float | None = None) -> None:
        self._call("WakeUp", pb.WakeUpRequest(), timeout=timeout)

    def close(self) -> None:
        self._routers.is_closed = True
        for channel in self._routers.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: object, **options: Unpack[Options]) -> Any:
        attempts, metadata = self._begin(options)
        for stub, timeout in attempts:
            try:
                return getattr(stub, method)(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))
        raise AssertionError("the attempts end by raising")


class AsyncClient(_Base):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Completion:
        return (await self.generate_many([prompt], _for_one(params), **options))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        request = _request(pb.GenerateRequest, prompts, params, options)
        return [*map(unpack_completion, (await self._call("Generate", request, **options)).completions)]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        return self.stream_many([prompt], params, **options)

    async def stream_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        stream = _Stream(_request(pb.GenerateStreamRequest, prompts, params, options))
        attempts, metadata = self._begin(options)
        for stub, timeout in attempts:
            call = stub.GenerateStream(stream.request, timeout=timeout, metadata=metadata)
            try:
                async for response in call:
                    attempts.progressed()
                    yield stream.take(response.completion)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(await asyncio.to_thread(attempts.pause_after, error))
            finally:
                call.cancel()

    async def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=pack_prompt(prompt, add_special_tokens))
        return list((await self._call("Tokenize", request, timeout=timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str((await self._call("Detokenize", _detokenize_request(token_ids), timeout=timeout)).text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return unpack_model_info(await self._call("GetModelInfo", pb.GetModelInfoRequest(), timeout=timeout))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        return status_as_dict(await self._call("GetStatus", pb.GetStatusRequest(), timeout=timeout))

    async def drain(self, worker_id: str, *, timeout: float | None = None) -> None:
        await self._call("DrainWorker", pb.DrainWorkerRequest(worker_id=worker_id), timeout=timeout)

    async def load_lora_adapter(
        self, name: str, path: str | Path, *, load_inplace: bool = False, timeout: float | None = None
    ) -> None:
        request = pb.LoadLoraAdapterRequest(lora_name=name, lora_path=str(path), load_inplace=load_inplace)
        await self._call("LoadLoraAdapter", request, timeout=timeout)

    async def unload_lora_adapter(self, name: str, *, timeout: float | None = None) -> None:
        await self._call("UnloadLoraAdapter", pb.UnloadLoraAdapterRequest(lora_name=name), timeout=timeout)

    async def update_weights_from_disk(
        self, model_path: str | Path, *, abort_all_requests: bool = False, timeout: float | None = None
    ) -> str:
        request = pb.UpdateWeightsFromDiskRequest(
            model_path=str(model_path), abort_all_requests=abort_all_requests
        )
        return str((await self._call("UpdateWeightsFromDisk", request, timeout=timeout)).weights_id)

    async def sleep(self, *, abort_all_requests: bool = False, timeout: float | None = None) -> None:
        await self._call("Sleep", pb.SleepRequest(abort_all_requests=abort_all_requests), timeout=timeout)

    async def wake_up(self, *, timeout: float | None = None) -> None:
        await self._call("WakeUp", pb.WakeUpRequest(), timeout=timeout)

    async def close(self) -> None:
        self._routers.is_closed = True
        for channel in self._routers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, **options: Unpack[Options]) -> Any:
        attempts, metadata = self._begin(options)
        for stub, timeout in attempts:
            try:
                return await getattr(stub, method)(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(await asyncio.to_thread(attempts.pause_after, error))
        raise AssertionError("the attempts end by raising")


class Submitted:
    def __init__(self, call: Any) -> None:
        self._call = call

    def when_done(self, callback: Callable[[], object]) -> None:
        """It runs on a thread of gRPC's."""
        self._call.add_done_callback(lambda _: callback())

    def result(self) -> list[Completion]:
        try:
            return [*map(unpack_completion, self._call.result().completions)]
        except grpc.RpcError as error:
            raise error_of(error) from error

    def cancel(self) -> None:
        self._call.cancel()


class _Stream:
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


def _request(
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


def _for_one(params: SamplingParams | None) -> SamplingParams | None:
    if getattr(params, "n", 1) != 1:
        raise InvalidRequestError("n: generate gives one completion; use generate_many")
    return params


def _detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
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
