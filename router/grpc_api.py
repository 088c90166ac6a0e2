"""The gRPC front door, with standard health checks and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay import wire
from kvrelay.errors import KvrelayError
from kvrelay.rpc import EXCLUSIVE_PORT
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc as stubs
from router.reply import Reply
from router.router import Router
from router.validation import MAX_REQUEST_BYTES

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


@asynccontextmanager
async def _as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except KvrelayError as error:
        await context.abort(error.grpc_code, str(error))


class GrpcApi(stubs.InferenceServiceServicer):
    def __init__(self, router: Router) -> None:
        self.server = grpc.aio.server(
            options=[*EXCLUSIVE_PORT, ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        )
        self._router, self._health = router, health.aio.HealthServicer()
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
        async with self._reply_to(request, context) as reply:
            return pb.GenerateResponse(completion=wire.pack_completion(await reply.whole()))

    async def GenerateStream(self, request: pb.GenerateStreamRequest, context: Any) -> None:  # type: ignore[override]
        async with self._reply_to(request, context) as reply:
            async for part in reply.parts():
                await context.write(pb.GenerateStreamResponse(completion=wire.pack_completion(part)))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Any) -> pb.GetModelInfoResponse:
        async with _as_status(context):
            return pb.GetModelInfoResponse(**asdict(self._router.model_info()))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        return self._router.status()

    @asynccontextmanager
    async def _reply_to(
        self, request: pb.GenerateRequest | pb.GenerateStreamRequest, context: Any
    ) -> AsyncIterator[Reply]:
        """gRPC cancels the handler when the client cancels, disconnects or passes its deadline."""
        async with _as_status(context):
            prompt, params = wire.unpack_prompt(request.prompt), wire.unpack_params(request.sampling)
            reply = await self._router.submit(
                prompt, params, model=request.model, cache_salt=request.cache_salt
            )
            try:
                yield reply
            finally:
                self._router.close(reply)
