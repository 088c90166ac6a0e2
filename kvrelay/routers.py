"""A client's connections to its routers, and which to try next."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from kvrelay import errors
from kvrelay.files import read_pem
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1_000)]
# Only with another router to turn to is a frozen one worth finding, since proxies may object to pings.
_IMPATIENT = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # In truth, the time to connect.
]
_PAUSE_SECONDS = 0.25
_ERRORS = {
    kind.grpc_code: kind
    for kind in (
        errors.AbortedError,
        errors.AuthenticationError,
        errors.DeadlineExceededError,
        errors.ForbiddenError,
        errors.InvalidRequestError,
        errors.OverloadedError,
        errors.UnavailableError,
        errors.UnknownModelError,
    )
}


class Routers:
    def __init__(self, api: Any, addresses: str | Sequence[str], tls: bool | str | Path) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        addresses = addresses.split(",") if isinstance(addresses, str) else addresses
        if not addresses:
            raise errors.InvalidRequestError("address: at least one is needed")
        options = _OPTIONS + _IMPATIENT * (len(addresses) > 1)
        trust = tls and grpc.ssl_channel_credentials(None if tls is True else read_pem(Path(tls)))
        self.channels = [
            api.secure_channel(address, trust, options) if trust else api.insecure_channel(address, options)
            for address in map(str.strip, addresses)
        ]
        self._stubs: list[Any] = [InferenceServiceStub(channel) for channel in self.channels]
        self.is_closed = False
        self._turns = itertools.count(random.randrange(len(addresses)))

    def in_turn(self) -> list[Any]:
        first = next(self._turns) % len(self._stubs)
        return self._stubs[first:] + self._stubs[:first]


class Attempts:
    """One call's tries: each router once, and then round again until `retry_seconds` have passed."""

    def __init__(self, routers: Routers, retry_seconds: float, timeout: float | None) -> None:
        self._routers, self._stubs, self._retry_seconds = routers, routers.in_turn(), retry_seconds
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures, self._failing_since = 0, 0.0

    def __iter__(self) -> Iterator[tuple[Any, float | None]]:
        """A stub, and the time that is left."""
        for stub in itertools.cycle(self._stubs):
            yield stub, None if self._deadline is None else self._deadline - time.monotonic()

    def progressed(self) -> None:
        self._failures = 0

    def pause_after(self, error: grpc.RpcError) -> float:
        """Raises, unless another try may help."""
        code, now = error.code(), time.monotonic()
        self._failing_since = self._failing_since if self._failures else now
        self._failures += 1
        if self._routers.is_closed:
            raise errors.KvrelayError("the client was closed") from error
        # A router that stops at once cancels its calls.
        is_gone = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        if (is_gone or code == grpc.StatusCode.RESOURCE_EXHAUSTED) and self._failures < len(self._stubs):
            return 0
        if is_gone and now - self._failing_since < self._retry_seconds:
            return 0 if self._failures % len(self._stubs) else _PAUSE_SECONDS
        kind = errors.UnavailableError if is_gone else _ERRORS.get(code, errors.KvrelayError)
        raise kind(error.details()) from error
