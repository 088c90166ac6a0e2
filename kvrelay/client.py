"""The client for the routers' gRPC API.

with Client("127.0.0.1:50051") as client:
    for part in client.stream("The capital of France is", SamplingParams(max_tokens=8)):
        print(part.text, end="")
"""

import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from kvrelay.calls import Caller, Options, ResumableStream, detokenize_request, for_one, generate_request
from kvrelay.replies import status_as_dict, unpack_completion, unpack_model_info
from kvrelay.requests import pack_prompt
from kvrelay.routers import error_of
from kvrelay.types import Completion, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2 as pb


class Client(Caller):
    """Safe to share between threads. Closing a stream cancels its request."""

    _grpc = grpc

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Completion:
        return self.generate_many([prompt], for_one(params), **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """`params.n` completions for each prompt, in order."""
        response = self._call(
            "Generate", generate_request(pb.GenerateRequest, prompts, params, options), **options
        )
        return [*map(unpack_completion, response.completions)]

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> "Submitted":
        """Returns at once, so that one thread can keep thousands in flight. It tries only one router."""
        request, (attempts, metadata) = (
            generate_request(pb.GenerateRequest, [prompt], params, options),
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
        stream = ResumableStream(generate_request(pb.GenerateStreamRequest, prompts, params, options))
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
        return str(self._call("Detokenize", detokenize_request(token_ids), timeout=timeout).text)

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

    def reset_prefix_cache(self, *, timeout: float | None = None) -> None:
        self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), timeout=timeout)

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
