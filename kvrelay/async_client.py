"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from kvrelay.calls import Caller, Options, ResumableStream, detokenize_request, for_one, generate_request
from kvrelay.replies import status_as_dict, unpack_completion, unpack_model_info
from kvrelay.requests import pack_prompt
from kvrelay.types import Completion, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb


class AsyncClient(Caller):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Completion:
        return (await self.generate_many([prompt], for_one(params), **options))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        request = generate_request(pb.GenerateRequest, prompts, params, options)
        return [*map(unpack_completion, (await self._call("Generate", request, **options)).completions)]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        return self.stream_many([prompt], params, **options)

    async def stream_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        stream = ResumableStream(generate_request(pb.GenerateStreamRequest, prompts, params, options))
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
        return str((await self._call("Detokenize", detokenize_request(token_ids), timeout=timeout)).text)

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

    async def reset_prefix_cache(self, *, timeout: float | None = None) -> None:
        await self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), timeout=timeout)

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
