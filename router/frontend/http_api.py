"""The HTTP frontend."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.errors import (
    AuthenticationError,
    ForbiddenError,
    KvrelayError,
    UnavailableError,
)
from kvrelay.replies import status_as_dict
from kvrelay.types import MAX_REQUEST_BYTES, ModelInfo
from router.frontend import agent_routes
from router.frontend.admin_routes import add_admin_routes
from router.frontend.anthropic import replies as anthropic
from router.frontend.anthropic.requests import CountTokensRequest, MessagesRequest
from router.frontend.http_errors import error_response, refusal
from router.frontend.live_page import add_live_page
from router.frontend.openai.replies import END_OF_STREAM, Shaper, as_event, error_json
from router.frontend.openai.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Generation,
    TokenizeRequest,
)
from router.frontend.platform_routes import add_platform_routes
from router.frontend.responses import replies as responses
from router.frontend.responses.requests import ResponsesRequest
from router.frontend.sending import Exchange, send_stream, send_whole
from router.frontend.translation import OMITTED_HEADER
from router.limits.access import Caller, Keys, request_id_of
from router.limits.admission import Ticket, upload_deadline
from router.limits.refusals import BodyTooLargeError, CutOffError
from router.outputs.request_log import Entry, RequestLog
from router.router import Router

_Body = TypeVar("_Body", bound=Body)
# Between calls from one address that show no valid key, since they count against no tenant.
KEYLESS_PAUSE_SECONDS = 0.005
_EXPOSED_HEADERS = ("x-request-id", "request-id", "retry-after", "x-should-retry", OMITTED_HEADER)


def http_app(router: Router, keys: Keys, allowed_origins: list[str]) -> ASGIApp:
    app = FastAPI(title="kvrelay", docs_url=None, redoc_url=None, redirect_slashes=False)
    started, bodies = int(time.time()), list[type[Body]]()

    def caller_of(request: Request) -> Caller:
        entry: Entry = request.scope["entry"]
        caller = keys.caller(request.headers, entry.request_id)
        entry.tenant = caller.tenant
        return caller

    def post(path: str, kind: type[_Body], answer: Callable[[_Body, Exchange], Awaitable[None]]) -> None:
        """Reads the body itself, so that the key, the queue and the size are checked first."""

        async def endpoint(request: Request) -> Response:
            async def respond(scope: Scope, _: Receive, send: Send) -> None:
                try:
                    async with router.admission.ticket((caller := caller_of(request)).tenant) as ticket:
                        body = await ticket.run_if_large(
                            partial(kind.parse, await _read_body(request, ticket))
                        )
                        router.check_model(body.model, caller)
                        headers, chunks = scope["reply_headers"], scope["connection"]
                        await answer(body, Exchange(caller, ticket, scope["entry"], send, headers, chunks))
                except CutOffError as error:
                    scope["entry"].outcome = error.code
                    scope["connection"].cut_off()

            return _Later(respond)

        bodies.append(kind)
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
        described = {"requestBody": {"required": True, "content": content}}
        app.add_api_route(path, endpoint, methods=["POST"], name=kind.__name__, openapi_extra=described)

    async def generate(body: Generation, exchange: Exchange) -> None:
        caller, ticket, entry, send, *_ = exchange._replace(caller=body.with_request_id(exchange.caller))
        request, name = await ticket.run_if_large(body.pack), router.check_model(body.model, caller)
        body.drop_inputs()
        async with router.serving(request, caller, ticket, entry) as reply:
            shaper = Shaper(body, reply, name)
            if body.stream:
                await send_stream(reply, shaper, _failure_events, exchange)
            else:
                await send_whole(reply, shaper, send)

    async def tokenize(body: TokenizeRequest, exchange: Exchange) -> None:
        prompt = await exchange.ticket.run_if_large(body.pack)
        body.drop_inputs()
        strs, offsets = bool(body.return_token_strs), bool(body.return_token_offsets)
        tokens = await router.describe_tokens(prompt, exchange.ticket, strs=strs, offsets=offsets)
        await exchange.answer(tokens | {"max_model_len": router.model_info().max_model_len})

    async def detokenize(body: DetokenizeRequest, exchange: Exchange) -> None:
        await exchange.answer({"prompt": await router.detokenize(body.tokens, exchange.ticket)})

    post("/v1/chat/completions", ChatRequest, generate)
    post("/v1/completions", CompletionRequest, generate)
    post(responses.PATH, ResponsesRequest, partial(agent_routes.create_response, router))
    post(anthropic.PATH, MessagesRequest, partial(agent_routes.create_message, router))
    post(f"{anthropic.PATH}/count_tokens", CountTokensRequest, partial(agent_routes.count_tokens, router))
    post("/tokenize", TokenizeRequest, tokenize)
    post("/detokenize", DetokenizeRequest, detokenize)

    def model_json(info: ModelInfo, name: str) -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": started, "owned_by": "kvrelay"}
        model |= {} if name in router.model_names else {"parent": router.model_name}
        return model | {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        names, info = [*router.model_names, *router.adapters.names(caller_of(request))], router.model_info()
        return _json({"object": "list", "data": [model_json(info, name) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        router.check_model(name, caller_of(request))
        return _json(model_json(router.model_info(), name or router.model_name))

    @app.get("/status")
    async def status(request: Request) -> Response:
        caller_of(request)
        return _json(status_as_dict(router.status()))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        return _probed(router.why_unready)

    @app.get("/ready")
    async def ready() -> Response:
        return _probed(router.why_refusing)

    @app.get("/live")
    async def live() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await router.metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    add_live_page(app)
    add_platform_routes(app, router, caller_of)
    add_admin_routes(app, router, keys, caller_of)
    for kind in (KvrelayError, HTTPException, Exception):
        app.add_exception_handler(kind, refusal)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in bodies], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return _with_entry(_screened(_with_cors(app, allowed_origins), keys), router.request_log)


class _Later(Response):
    """Lets an endpoint hold on to something until all of its response has been sent."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def _with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED_HEADERS)


def _screened(app: ASGIApp, keys: Keys) -> ASGIApp:
    """Also for the routes that need no key, such as /metrics."""
    turns = WeakValueDictionary[str, asyncio.Lock]()

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        try:
            keys.caller(Headers(scope=scope), "")
        except ForbiddenError as error:
            answer = await refusal(Request(scope), error)
        except AuthenticationError:
            async with turns.setdefault((scope["client"] or [""])[0], asyncio.Lock()):
                await asyncio.sleep(KEYLESS_PAUSE_SECONDS)
        await answer(scope, receive, send)

    return checked


def _with_entry(app: ASGIApp, request_log: RequestLog) -> ASGIApp:
    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        names = [b"x-request-id"]
        if scope["path"].startswith(anthropic.PATH):  # Where Anthropic's clients look for it.
            names.append(b"request-id")
        scope["reply_headers"] = []

        def send_tagged(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                ids = [(name, scope["entry"].request_id.encode()) for name in names]  # A body may give it.
                message["headers"] = [*message["headers"], *ids, *scope["reply_headers"]]
            return send(message)

        with request_log.entry(request_id_of(Headers(scope=scope))) as scope["entry"]:
            await app(scope, receive, send_tagged)

    return logged


def _failure_events(error: KvrelayError) -> bytes:
    return as_event(error_json(error)) + END_OF_STREAM


def _probed(fault: str | None) -> Response:
    """A probe that fails is no refusal, so it is not logged."""
    return error_response(UnavailableError(fault), "/health") if fault else _json({"status": "ok"})


def _json(content: object) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


async def _read_body(request: Request, ticket: Ticket) -> bytes:
    def check(size: int) -> None:
        if size > MAX_REQUEST_BYTES:
            raise BodyTooLargeError(f"body: larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB")

    body = bytearray()
    check(int(request.headers.get("content-length", 0)))
    async with upload_deadline():
        async for chunk in request.stream():
            body += chunk
            check(len(body))
            ticket.resize(1, len(body))
    return bytes(body)
