"""KV over a gRPC stream, on the worker's own port."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import grpc

from kvrelay.blocks import KvRegion
from kvrelay.rpc import cluster_channel
from kvrelay.v1 import transfer_pb2 as pb
from kvrelay.v1 import transfer_pb2_grpc as stubs
from kvtransfer.move import MoveError, Piece, Want, WithdrawnError
from kvtransfer.transport import Pieces


def _span(values: range) -> pb.Span:
    return pb.Span(start=values.start, end=values.stop)


def _range(span: pb.Span) -> range:
    return range(span.start, span.end)


class _Service(stubs.TransferServiceServicer):
    def __init__(self, source: Callable[[Want], Pieces]) -> None:
        self._source = source

    async def Pull(self, request: pb.PullRequest, context: Any) -> None:  # type: ignore[override]
        try:
            async with aclosing(
                self._source(Want(request.key, request.kv_id, _range(request.tokens)))
            ) as pieces:
                async for piece in pieces:
                    region = piece.region
                    spans = _span(region.layers), _span(region.heads), _span(region.tokens)
                    await context.write(
                        pb.PullResponse(
                            layers=spans[0],
                            kv_heads=spans[1],
                            tokens=spans[2],
                            data=piece.data,
                            checksum=piece.checksum,
                        )
                    )
        except MoveError as error:
            code = grpc.StatusCode.NOT_FOUND if isinstance(error, WithdrawnError) else grpc.StatusCode.ABORTED
            await context.abort(code, str(error))


class GrpcTransport:
    def __init__(self, server: grpc.aio.Server) -> None:
        self._server = server
        self._channels: dict[str, grpc.aio.Channel] = {}

    def offer(self, source: Callable[[Want], Pieces]) -> None:
        stubs.add_TransferServiceServicer_to_server(_Service(source), self._server)

    async def pull(self, address: str, want: Want) -> Pieces:
        if address not in self._channels:
            self._channels[address] = cluster_channel(address)
        request = pb.PullRequest(key=want.key, kv_id=want.kv_id, tokens=_span(want.tokens))
        call = stubs.TransferServiceStub(self._channels[address]).Pull(request)
        try:
            async for message in call:
                region = KvRegion(_range(message.layers), _range(message.kv_heads), _range(message.tokens))
                yield Piece(region, message.data, message.checksum)
        except grpc.aio.AioRpcError as error:
            kind = WithdrawnError if error.code() == grpc.StatusCode.NOT_FOUND else MoveError
            raise kind(f"{address}: {error.details()}") from error
        finally:
            call.cancel()

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()
