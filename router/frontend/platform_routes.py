"""vLLM's routes for platforms and evaluation harnesses."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request

from kvrelay.errors import UnavailableError
from router.limits.access import Caller
from router.router import Router


def add_platform_routes(app: FastAPI, router: Router, caller_of: Callable[[Request], Caller]) -> None:
    own_version = {"version": version("kvrelay")}

    @app.get("/version")
    async def show_version() -> dict[str, str]:
        return own_version

    @app.get("/ping")
    @app.post("/ping")
    async def ping() -> None:
        """SageMaker's name for /health."""
        if fault := router.why_unready:
            raise UnavailableError(fault)

    @app.get("/load")
    async def load(request: Request) -> dict[str, int]:
        caller_of(request)
        return {"server_load": router.admission.completions}

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> dict[str, Any]:
        caller_of(request)
        return router.text.tokenizer_info
