"""The gRPC frontend, with standard health checks and reflection.

Every method is served as if both sides streamed, which is the same on the wire. gRPC would otherwise
read a request before its key is checked, and hold a reply after its request had stopped counting.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.replies import pack_completion
from kvrelay.types import MAX_REQUEST_BYTES, Completion
from kvrelay.v1 import inference_pb2 as pb
from router.frontend.grpc_keyless import KeylessServices
from router.frontend.http_connection import HEAD_SECONDS, IDLE_SECONDS
from router.limits.access import Caller, Keys, request_id_of
from router.limits.admission import SMALL_BYTES, Ticket
from router.outputs.request_log import Entry
from router.router import Router

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # gRPC would otherwise take in megabytes of each message before it is asked for.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", SMALL_BYTES),
    ("grpc.server_handshake_timeout_ms", HEAD_SECONDS * 1000),
    ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
    # Clients ping to find a frozen router, and the router to find a vanished client.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
    # In a burst, gRPC itself would cancel calls past the first thousand, before the router could answer.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
]
_LOCAL_PEERS = ("ipv4:127.", "ipv6:%5B::1%5D")


@dataclass(slots=True)
class _Call:
    context: Any
    caller: Caller
    entry: Entry
    unsent: int = 0  # The size of a message that the client has not made room for yet.
    _has_begun: bool = False

    async def write(self, message: bytes) -> None:
        try:
            if not self._has_begun:  # If it went with a message that is never read, no status could follow.
                self._has_begun = True
                await self.context.send_initial_metadata(())
            self.unsent = len(message)
            await self.context.write(message)
            self.unsent = 0
        except grpc.aio.InternalError:  # The client has left, and gRPC is about to cancel the handler.
            raise asyncio.CancelledError from None


class GrpcApi:
    """gRPC cancels a handler when its client cancels, disconnects or passes its deadline."""

    def __init__(
        self, router: Router, keys: Keys, max_connections: int, max_connection_seconds: float | None
    ) -> None:
        options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", max_connections)]
        options.append(("grpc.so_reuseport", int(router.numbers.processes > 1)))
        if max_connection_seconds:  # By default, calls in flight get all the time that they need.
            options.append(("grpc.max_connection_age_ms", int(max_connection_seconds * 1e3)))
        self._router, self._keys, self._keyless = router, keys, KeylessServices(_SERVICE_NAME)
        methods: dict[str, Callable[[Any, _Call], Awaitable[None]]] = {
            "Generate": self._generate,
            "GenerateStream": self._generate_stream,
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
            "GetModelInfo": self._get_model_info,
            "GetStatus": self._get_status,
            "DrainWorker": self._drain_worker,
            "LoadLoraAdapter": self._load_lora_adapter,
            "UnloadLoraAdapter": self._unload_lora_adapter,
            "UpdateWeightsFromDisk": self._update_weights,
            "Sleep": self._sleep,
            "WakeUp": self._wake_up,
            "ResetPrefixCache": self._reset_prefix_cache,
        }
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(
                partial(self._handle, getattr(pb, f"{name}Request"), method)
            )
            for name, method in methods.items()
        }
        service = grpc.method_handlers_generic_handler(_SERVICE_NAME, handlers)
        self.server = grpc.aio.server(handlers=[service, *self._keyless.handlers()], options=options)

    def update_health(self) -> None:
        self._keyless.set_health(is_serving=not self._router.why_unready)

    async def _handle(
        self, kind: Any, method: Callable[[Any, _Call], Awaitable[None]], _: object, context: Any
    ) -> None:
        headers, admission, call = dict(context.invocation_metadata()), self._router.admission, None
        request_id = request_id_of(headers)
        context.set_trailing_metadata(trailers := (("x-request-id", request_id),))
        try:
            with self._router.request_log.entry(request_id) as entry:
                call = _Call(context, self._keys.caller(headers, request_id), entry)
                entry.tenant = call.caller.tenant
                await method(await self._read(kind, call), call)
            return
        except KvrelayError as error:
            code, message = error.grpc_code, str(error)
        # The status waits behind a message that is not read, and gRPC has no way to drop that.
        unsent = max(call.unsent, SMALL_BYTES) if call and call.unsent else 0
        with admission.holding(entry.tenant, unsent), suppress(grpc.aio.InternalError):
            del entry, call  # They hold the reply.
            await context.abort(code, message, trailers)

    async def _read(self, kind: Any, call: _Call) -> Any:
        async with self._router.admission.unseen_upload(call.caller.tenant):
            message = await call.context.read()
        if message is grpc.aio.EOF:
            raise InvalidRequestError("request: no message came")
        try:
            return kind.FromString(message)
        except DecodeError:
            raise InvalidRequestError(f"request: not a valid {kind.__name__}") from None

    async def _generate(self, request: pb.GenerateRequest, call: _Call) -> None:
        def pack(part: Completion) -> bytes:
            return pb.GenerateResponse(completions=[pack_completion(part)]).SerializeToString()

        async with (
            self._router.admission.ticket(call.caller.tenant) as ticket,
            self._router.serving(request, call.caller, ticket, call.entry) as reply,
        ):
            await reply.wait_for_end()
            # Messages that are joined read as one, with all their completions.
            await call.write(b"".join([message async for message in reply.parts(pack)]))

    async def _generate_stream(self, request: pb.GenerateStreamRequest, call: _Call) -> None:
        def pack(part: Completion) -> bytes:
            return pb.GenerateStreamResponse(completion=pack_completion(part)).SerializeToString()

        async with (
            self._router.admission.ticket(call.caller.tenant, resumes=bool(request.resume)) as ticket,
            self._router.serving(request, call.caller, ticket, call.entry) as reply,
        ):
            async for message in reply.parts(pack):
                await call.write(message)

    async def _tokenize(self, request: pb.TokenizeRequest, call: _Call) -> None:
        async with self._admitting(request, call) as ticket:
            token_ids = await self._router.tokenize(request.prompt, ticket)
            await _answer(pb.TokenizeResponse(token_ids=token_ids), call, ticket)

    async def _detokenize(self, request: pb.DetokenizeRequest, call: _Call) -> None:
        async with self._admitting(request, call) as ticket:
            text = await self._router.detokenize(request.token_ids, ticket)
            await _answer(pb.DetokenizeResponse(text=text), call, ticket)

    async def _get_model_info(self, _: pb.GetModelInfoRequest, call: _Call) -> None:
        info = replace(self._router.model_info(), adapters=self._router.adapters.names(call.caller))
        await call.write(pb.GetModelInfoResponse(**asdict(info)).SerializeToString())

    async def _get_status(self, _: pb.GetStatusRequest, call: _Call) -> None:
        await call.write(self._router.status().SerializeToString())

    async def _drain_worker(self, request: pb.DrainWorkerRequest, call: _Call) -> None:
        self._require_admin(call)
        await self._router.drain_worker(request.worker_id)
        await call.write(pb.DrainWorkerResponse().SerializeToString())

    async def _load_lora_adapter(self, request: pb.LoadLoraAdapterRequest, call: _Call) -> None:
        self._require_admin(call)
        await self._router.adapters.load(request.lora_name, request.lora_path, replaces=request.load_inplace)
        await call.write(pb.LoadLoraAdapterResponse().SerializeToString())

    async def _unload_lora_adapter(self, request: pb.UnloadLoraAdapterRequest, call: _Call) -> None:
        self._require_admin(call)
        await self._router.adapters.unload(request.lora_name)
        await call.write(pb.UnloadLoraAdapterResponse().SerializeToString())

    async def _update_weights(self, request: pb.UpdateWeightsFromDiskRequest, call: _Call) -> None:
        self._require_admin(call)
        weights_id = await self._router.weights.update(request.model_path, aborts=request.abort_all_requests)
        await call.write(pb.UpdateWeightsFromDiskResponse(weights_id=weights_id).SerializeToString())

    async def _sleep(self, request: pb.SleepRequest, call: _Call) -> None:
        self._require_admin(call)
        await self._router.weights.set_asleep(True, aborts=request.abort_all_requests)
        await call.write(pb.SleepResponse().SerializeToString())

    async def _wake_up(self, _: pb.WakeUpRequest, call: _Call) -> None:
        self._require_admin(call)
        await self._router.weights.set_asleep(False)
        await call.write(pb.WakeUpResponse().SerializeToString())

    async def _reset_prefix_cache(self, _: pb.ResetPrefixCacheRequest, call: _Call) -> None:
        self._require_admin(call)
        self._router.reset_prefix_cache()
        await call.write(pb.ResetPrefixCacheResponse().SerializeToString())

    def _require_admin(self, call: _Call) -> None:
        self._keys.require_admin(call.caller, is_local=call.context.peer().startswith(_LOCAL_PEERS))

    @asynccontextmanager
    async def _admitting(self, request: Any, call: _Call) -> AsyncIterator[Ticket]:
        async with self._router.admission.ticket(call.caller.tenant) as ticket:
            ticket.resize(1, request.ByteSize())
            yield ticket


async def _answer(response: Any, call: _Call, ticket: Ticket) -> None:
    ticket.hold_unsent(len(message := response.SerializeToString()))
    ticket.start_read_clock()
    await call.write(message)
