"""The routes that change the cluster. Only admins may do that, and no body is read before that is known."""

from collections.abc import Callable
from ipaddress import ip_address
from typing import TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict

from kvrelay.errors import InvalidRequestError
from router.frontend.openai.requests import Body
from router.limits.access import Caller, Keys
from router.limits.admission import upload_deadline
from router.limits.refusals import BodyTooLargeError
from router.router import Router

_Body = TypeVar("_Body", bound=Body)
_MOST_BYTES = 64 << 10


class _UnloadAdapter(Body):
    lora_name: str


class _LoadAdapter(_UnloadAdapter):
    lora_path: str
    load_inplace: bool = False


class _UpdateWeights(Body):
    model_config = ConfigDict(protected_namespaces=())

    model_path: str
    abort_all_requests: bool = False


def add_admin_routes(
    app: FastAPI, router: Router, keys: Keys, caller_of: Callable[[Request], Caller]
) -> None:
    def require_admin(request: Request) -> None:
        is_local = request.client is not None and ip_address(request.client.host).is_loopback
        keys.require_admin(caller_of(request), is_local=is_local)

    async def read(kind: type[_Body], request: Request) -> _Body:
        require_admin(request)
        body = b""
        async with upload_deadline():
            async for chunk in request.stream():
                if len(body := body + chunk) > _MOST_BYTES:
                    raise BodyTooLargeError(f"body: larger than the limit of {_MOST_BYTES >> 10} KiB")
        return kind.parse(body)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> None:
        require_admin(request)
        router.reset_prefix_cache()

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(request: Request) -> str:
        body = await read(_LoadAdapter, request)
        await router.adapters.load(body.lora_name, body.lora_path, replaces=body.load_inplace)
        return f"Success: {body.lora_name} is loaded.\n"

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(request: Request) -> str:
        await router.adapters.unload(name := (await read(_UnloadAdapter, request)).lora_name)
        return f"Success: {name} is unloaded.\n"

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk(request: Request) -> dict[str, object]:
        body = await read(_UpdateWeights, request)
        weights_id = await router.weights.update(body.model_path, aborts=body.abort_all_requests)
        return {"success": True, "message": "the weights have been replaced", "weights_id": weights_id}

    @app.post("/sleep")
    async def sleep(request: Request, level: str = "1", mode: str = "wait") -> dict[str, str]:
        require_admin(request)
        if level not in ("1", "2"):
            raise InvalidRequestError("level: must be 1 or 2")
        if mode not in ("wait", "abort"):
            raise InvalidRequestError("mode: must be wait or abort")
        await router.weights.set_asleep(True, aborts=mode == "abort")
        return {"status": "sleeping"}

    @app.post("/wake_up")
    async def wake_up(request: Request) -> dict[str, str]:
        require_admin(request)
        await router.weights.set_asleep(False)
        return {"status": "awake"}

    @app.get("/is_sleeping")
    async def is_sleeping(request: Request) -> dict[str, bool]:
        caller_of(request)
        return {"is_sleeping": router.weights.is_sleeping}
