"""The gRPC front door, with standard health checks and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.errors import KvrelayError
from kvrelay.replies import pack_completion
from kvrelay.rpc import EXCLUSIVE_PORT
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc as stubs
from router.access import Caller, Keys, request_id_of
from router.reply import shaped
from router.router import Router
from router.validation import MAX_REQUEST_BYTES

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


class GrpcApi(stubs.InferenceServiceServicer):
    """gRPC cancels a handler when its client cancels, disconnects or passes its deadline."""

    def __init__(self, router: Router, keys: Keys) -> None:
        self.server = grpc.aio.server(
            options=[*EXCLUSIVE_PORT, ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        )
        self._router, self._keys, self._health = router, keys, health.aio.HealthServicer()
        stubs.add_InferenceServiceServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )

    async def update_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, _SERVICE_NAME):
            await self._health.set(
                name, statuses.SERVING if self._router.worker_count else statuses.NOT_SERVING
            )

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._answering(context) as caller, self._router.serving(request, caller) as reply:
            whole = await reply.whole()
            return await shaped(lambda: pb.GenerateResponse(completions=map(pack_completion, whole)), whole)

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: Any) -> None:  # type: ignore[override]
        async with self._answering(context) as caller, self._router.serving(request, caller) as reply:
            async for part in reply.parts():
                completion = await shaped(partial(pack_completion, part), [part])
                await context.write(pb.GenerateStreamResponse(completion=completion))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._answering(context):
            return pb.TokenizeResponse(token_ids=await self._router.tokenize(request.prompt))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        async with self._answering(context):
            return pb.DetokenizeResponse(text=await self._router.detokenize(list(request.token_ids)))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Any) -> pb.GetModelInfoResponse:
        async with self._answering(context):
            return pb.GetModelInfoResponse(**asdict(self._router.model_info()))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        async with self._answering(context):
            return self._router.status()

    @asynccontextmanager
    async def _answering(self, context: Any) -> AsyncIterator[Caller]:
        headers = dict(context.invocation_metadata())
        request_id = request_id_of(headers)
        context.set_trailing_metadata(trailers := (("x-request-id", request_id),))
        try:
            yield self._keys.caller(headers, request_id)
        except KvrelayError as error:
            await context.abort(error.grpc_code, str(error), trailers)
