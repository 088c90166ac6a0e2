"""The HTTP front door."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.replies import status_as_dict
from kvrelay.v1 import inference_pb2 as pb
from router.access import Caller, Keys, request_id_of
from router.live_page import add_live_page
from router.openai.replies import END_OF_STREAM, Shaper, as_event, error_json
from router.openai.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Generation,
    TokenizeRequest,
)
from router.reply import shaped
from router.router import Router
from router.validation import MAX_REQUEST_BYTES

_Body = TypeVar("_Body", bound=Body)
_BODIES = (ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest)
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds tokens back.
]


def http_app(router: Router, keys: Keys) -> ASGIApp:
    app = FastAPI(title="kvrelay", docs_url=None, redoc_url=None, redirect_slashes=False)
    started = int(time.time())

    def caller_of(request: Request) -> Caller:
        return keys.caller(request.headers, request.scope["request_id"])

    def post(path: str, kind: type[_Body], answer: Callable[[_Body, Caller], Awaitable[Response]]) -> None:
        """Reads the body itself, so that the key and the size are checked first."""

        async def endpoint(request: Request) -> Response:
            caller, body = caller_of(request), kind.parse(await _read_body(request))
            router.check_model(body.model)
            return await answer(body, caller)

        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
        described = {"requestBody": {"required": True, "content": content}}
        app.add_api_route(path, endpoint, methods=["POST"], name=kind.__name__, openapi_extra=described)

    async def generate(body: Generation, caller: Caller) -> Response:
        return _Generating(router, body, body.pack(), caller)

    async def tokenize(body: TokenizeRequest, _: Caller) -> Response:
        tokens = await router.tokenize(body.pack())
        return _json(
            {"tokens": tokens, "count": len(tokens), "max_model_len": router.model_info().max_model_len}
        )

    async def detokenize(body: DetokenizeRequest, _: Caller) -> Response:
        return _json({"prompt": await router.detokenize(body.tokens)})

    post("/v1/chat/completions", ChatRequest, generate)
    post("/v1/completions", CompletionRequest, generate)
    post("/tokenize", TokenizeRequest, tokenize)
    post("/detokenize", DetokenizeRequest, detokenize)

    def model_json() -> dict[str, Any]:
        model = {"id": router.model_name, "object": "model", "created": started, "owned_by": "kvrelay"}
        return model | {"max_model_len": router.model_info().max_model_len}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        caller_of(request)
        return _json({"object": "list", "data": [model_json()]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        caller_of(request)
        router.check_model(name)
        return _json(model_json())

    @app.get("/status")
    async def status(request: Request) -> Response:
        caller_of(request)
        return _json(status_as_dict(router.status()))

    @app.get("/health")
    async def health() -> Response:
        router.model_info()  # Raises while there is no worker.
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_live_page(app)
    for kind in (KvrelayError, HTTPException, Exception):
        app.add_exception_handler(kind, _refusal)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in _BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return _with_request_id(app)


class _Generating(Response):
    """Sends nothing before the first token, so that until then a failure can set the status."""

    def __init__(self, router: Router, body: Generation, request: pb.GenerateRequest, caller: Caller) -> None:
        super().__init__()
        self._router, self._body, self._request, self._caller = router, body, request, caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # After the body, the only message is that the client or the response is gone.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        try:
            async with self._router.serving(self._request, self._caller) as reply:
                shaper = Shaper(self._body, reply, self._router.model_name)
                if not self._body.stream:
                    whole = await reply.whole()
                    content = await shaped(partial(shaper.whole, whole), whole)
                    await Response(content, media_type="application/json")(scope, receive, send)
                    return
                async for part in reply.parts():
                    event = await shaped(partial(shaper.event, part), [part])
                    if not begun:
                        begun = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                ending = shaper.last_events()
        except KvrelayError as error:
            if not begun:
                raise
            ending = as_event(error_json(error)) + END_OF_STREAM
        await send({"type": "http.response.body", "body": ending})


def _with_request_id(app: ASGIApp) -> ASGIApp:
    async def tagged(scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_id"] = request_id = request_id_of(Headers(scope=scope))

        def send_tagged(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        await app(scope, receive, send_tagged)

    return tagged


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        unknown = InvalidRequestError(f"url: {error.detail}: {request.method} {request.url.path[:200]}")
        return _json(error_json(unknown), error.status_code, error.headers)
    known = error if isinstance(error, KvrelayError) else KvrelayError("an internal error; the log has more")
    return _json(error_json(known), known.http_status, _ERROR_HEADERS.get(known.http_status))


def _json(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


async def _read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async for chunk in request.stream():
            body += chunk
            if max(declared, len(body)) > MAX_REQUEST_BYTES:
                raise InvalidRequestError(f"body: larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise InvalidRequestError("body: cut short") from None
    return bytes(body)
