"""The HTTP front door."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from kvrelay.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.types import Completion
from kvrelay.wire import status_as_dict
from router.openai_schema import CompletionRequest, choices_json, error_json, usage_json
from router.reply import Reply
from router.router import Router
from router.validation import MAX_REQUEST_BYTES


def http_app(router: Router) -> FastAPI:
    app = FastAPI(title="kvrelay", openapi_url=None)
    started = int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    @app.exception_handler(KvrelayError)
    async def refuse(_: Request, error: KvrelayError) -> Response:
        headers = {"Retry-After": "1"} if isinstance(error, OverloadedError) else None
        return JSONResponse(error_json(error), error.http_status, headers)

    @app.get("/health")
    async def health() -> Response:
        router.model_info()  # Raises while there is no worker.
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(status_as_dict(router.status()))

    @app.get("/v1/models")
    async def models() -> Response:
        info = router.model_info()
        model = {"id": info.name, "object": "model", "created": started, "owned_by": "kvrelay"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": info.max_model_len}]})

    async def close_when_client_leaves(request: Request, reply: Reply) -> None:
        await request.receive()  # After the body, the only message: the client or the response is gone.
        router.close(reply)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = CompletionRequest.parse(await _read_body(request))
        params = body.sampling_params()
        reply = await router.submit(
            body.prompt, params, model=body.model or "", cache_salt=body.cache_salt or ""
        )
        watchers.add(watcher := asyncio.create_task(close_when_client_leaves(request, reply)))
        watcher.add_done_callback(watchers.discard)

        head = {
            "id": f"cmpl-{reply.id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": router.model_name,
        }
        if not body.stream:
            whole = await reply.whole()
            return JSONResponse(
                head | {"choices": choices_json(whole), "usage": usage_json(whole.usage), "seed": whole.seed}
            )
        parts = reply.parts()
        first = await anext(parts)  # Until now, a failure can still set the status code.
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(_events(head, first, parts, with_usage), media_type="text/event-stream")

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise InvalidRequestError(f"body: larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise InvalidRequestError("body: cut short") from None
    return bytes(body)


async def _events(
    head: dict[str, Any], part: Completion, rest: AsyncIterator[Completion], with_usage: bool
) -> AsyncIterator[str]:
    try:
        while not part.finish_reason:
            yield _event(head | {"choices": choices_json(part)})
            part = await anext(rest)
        yield _event(head | {"choices": choices_json(part), "seed": part.seed})
        if with_usage:
            yield _event(head | {"choices": [], "usage": usage_json(part.usage)})
    except KvrelayError as error:
        yield _event(error_json(error))
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
