"""What routers ask of a worker outside their links. These calls are rare, and may take long."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvrelay.errors import StartupError
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvworker.lora.loader import AdapterLoader
from kvworker.weights.updater import Updater

_LONGEST_REFUSAL = 800  # Characters. It travels in a header.


class AdminService(stubs.AdminServiceServicer):
    def __init__(self, info: pb.WorkerInfo, adapters: AdapterLoader | None, updater: Updater) -> None:
        self._info, self._adapters, self._updater = info, adapters, updater

    async def CheckAdapter(self, request: pb.CheckAdapterRequest, context: Any) -> pb.CheckAdapterResponse:
        async with _refusing(context):
            if not self._adapters:
                raise StartupError(f"{self._info.id} was started without --enable-lora")
            return pb.CheckAdapterResponse(adapter=await self._adapters.check(request))

    async def StageWeights(self, request: pb.StageWeightsRequest, context: Any) -> pb.StageWeightsResponse:
        async with _refusing(context):
            # Shielded, or a rank might still be reading when the next call comes.
            checkpoint = await asyncio.shield(self._updater.stage(request.path, request.root))
            return pb.StageWeightsResponse(checkpoint=checkpoint, info=self._info)

    async def Settle(self, request: pb.SettleRequest, context: Any) -> pb.SettleResponse:
        await self._updater.settled(request.facts)
        return pb.SettleResponse(info=self._info, fault=self._updater.fault)


@asynccontextmanager
async def _refusing(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except StartupError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_LONGEST_REFUSAL])
