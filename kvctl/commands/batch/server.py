"""Sends rows to the router, and tells a row's own fault from a failure that may pass."""

import asyncio
import random
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx
import orjson

from kvctl.commands.batch.results import Result, result_of
from kvctl.commands.batch.rows import Request
from kvrelay.errors import AuthenticationError, KvrelayError, OverloadedError, UnavailableError
from kvrelay.http_calls import base_url, json_headers, root_cause, shown, trust_in

_Answer = TypeVar("_Answer")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0
# A reply may take any time, so it is TCP's probes that notice a host that has vanished.
_TIMEOUT = httpx.Timeout(None, connect=10)
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
]


class Server:
    def __init__(self, url: str, api_key: str | None, ca_certs: Path | None, retry_seconds: float) -> None:
        self._url = base_url(url).copy_with(scheme="https") if ca_certs else base_url(url)
        self._where, self._retry_seconds = shown(self._url), retry_seconds
        self._headers, self._trust = json_headers(api_key), trust_in(ca_certs)
        self._last_answer = time.monotonic()
        self._open_since: dict[httpx.Request, float] = {}

    def connection(self) -> httpx.AsyncClient:
        """For one request at a time: a shared pool scans all of its connections at every request."""
        transport = httpx.AsyncHTTPTransport(verify=self._trust, socket_options=_KEEPALIVE)
        return httpx.AsyncClient(
            base_url=self._url, headers=self._headers, timeout=_TIMEOUT, transport=transport
        )

    async def model(self, on_retry: Callable[[str], None]) -> str:
        def read(response: httpx.Response) -> str:
            match response.status_code, _body_of(response):
                case 200, {"data": [{"id": str(name)}, *_]}:
                    return name
            raise self._failure(response, "/v1/models")

        async with self.connection() as connection:
            request = connection.build_request("GET", "/v1/models")
            return await self._persist(connection, request, read, "/v1/models", on_retry)

    async def answer(
        self, connection: httpx.AsyncClient, row: Request, on_retry: Callable[[str], None]
    ) -> Result:
        """Raises rather than return a failure that is not the row's fault."""
        request = connection.build_request("POST", row.url, content=orjson.dumps(row.body))
        read = partial(self._result, row)
        return await self._persist(connection, request, read, f"line {row.line}", on_retry)

    async def _persist(
        self,
        connection: httpx.AsyncClient,
        request: httpx.Request,
        read: Callable[[httpx.Response], _Answer],
        subject: str,
        on_retry: Callable[[str], None],
    ) -> _Answer:
        pause, failing_since = _FIRST_PAUSE_SECONDS, None
        while True:
            asked_pause = 0.0
            try:
                response = await self._send(connection, request)
                asked_pause = _retry_after(response)
                result = read(response)
            except (OverloadedError, UnavailableError) as error:
                now = time.monotonic()
                if failing_since is None or (isinstance(error, OverloadedError) and self._is_busy_with_us()):
                    failing_since = now
                left = max(failing_since, self._last_answer) + self._retry_seconds - now
                if left <= 0 or asked_pause > self._retry_seconds:
                    raise UnavailableError(f"gave up on {subject}: {error}") from error
                on_retry(str(error))
                # The jitter keeps the refused rows from all coming back at once.
                await asyncio.sleep(asked_pause + min(left, pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._last_answer = time.monotonic()
                return result

    def _is_busy_with_us(self) -> bool:
        """A queue that is full of this batch's long requests is no reason to give up."""
        oldest = next(iter(self._open_since.values()), None)
        return oldest is not None and time.monotonic() - oldest > self._retry_seconds / 2

    async def _send(self, connection: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        self._open_since[request] = time.monotonic()
        try:
            return await connection.send(request)
        except (httpx.RequestError, ssl.SSLError) as error:
            cause = root_cause(error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise KvrelayError(
                    f"{self._where} is not trusted: {cause.verify_message}; check --ca-certs"
                ) from error
            reason = str(cause).rstrip(".") or type(error).__name__
            raise UnavailableError(f"no answer from {self._where} ({reason})") from error
        finally:
            del self._open_since[request]

    def _result(self, row: Request, response: httpx.Response) -> Result:
        status, body = response.status_code, _body_of(response)
        recorded = {"status_code": status, "request_id": response.headers.get("x-request-id"), "body": body}
        match status, body:
            case 200, {"choices": _}:
                return result_of(row, recorded)
            # A 404 is for the path or the model, and would use up every row.
            case 400 | 413, {"error": {"message": str(message), "param": field}} if field != "url":
                return result_of(row, recorded, message)
            case 500, {"error": {"message": str(message), "code": "aborted"}}:  # It may kill more workers.
                return result_of(row, recorded, message)
        raise self._failure(response, f"line {row.line}")

    def _failure(self, response: httpx.Response, subject: str) -> KvrelayError:
        status, field = response.status_code, None
        said = f"{self._where} answered {status}"
        match _body_of(response):
            case {"error": {"message": str(message), **details}}:
                said, field = f"{said} ({' '.join(message.split())})", details.get("param")
        if status == 401:
            return AuthenticationError(f"{said}; check --api-key (KVRELAY_API_KEY goes only to KVRELAY_URL)")
        if status == 429:
            return OverloadedError(said)
        if status == 408 or status >= 500:
            return UnavailableError(said)
        if field == "model":
            return KvrelayError(f"{said} to {subject}; check that row's model, and --url")
        return KvrelayError(f"{said} to {subject}; check that --url is a kvrelay router's")


def _body_of(response: httpx.Response) -> object:
    try:
        return orjson.loads(response.content)
    except orjson.JSONDecodeError:
        return None


def _retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else 0.0
