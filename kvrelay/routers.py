"""A client's connections to its routers, and which to try next."""

import itertools
import os
import random
import re
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from kvrelay import errors
from kvrelay.files import read_pem
from kvrelay.hosts import host_of, names_this_machine
from kvrelay.rpc import join_address
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # One name may stand for several routers, which come and go.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Only pings find a router that has frozen or vanished under a call.
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # In truth, the time to connect.
]
_PAUSE_SECONDS = 0.25
# A new connection may reach another of a router's processes. The first may still reach the dying one.
_RECONNECT_SECONDS = 3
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


@dataclass(frozen=True)
class _Route:
    """An address that the client was given, or one of the routers that its name stands for."""

    number: int  # Of the address.
    ip: str = ""


class Routers:
    def __init__(self, api: Any, addresses: str | Sequence[str], tls: bool | str | Path) -> None:
        """`api` is `grpc` or `grpc.aio`."""
        addresses = addresses.split(",") if isinstance(addresses, str) else addresses
        if not addresses:
            raise errors.InvalidRequestError("address: at least one is needed")
        self._api, self._addresses = api, [address.strip() for address in addresses]
        self._trust = tls and grpc.ssl_channel_credentials(None if tls is True else read_pem(Path(tls)))
        self.channels: list[Any] = []
        self.is_closed = False
        self._routes = [_Route(number) for number in range(len(addresses))]
        self._stubs = {route: self._open(route) for route in self._routes}
        self._turns = itertools.count(random.randrange(len(addresses)))

    def in_turn(self) -> list[_Route]:
        first = next(self._turns) % len(self._routes)
        return self._routes[first:] + self._routes[:first]

    def stub(self, route: _Route) -> Any:
        if route not in self._stubs:
            self._stubs[route] = self._open(route)
        return self._stubs[route]

    def behind(self, route: _Route) -> list[_Route]:
        """Each router of a name that has several, since gRPC's choice may be the same again. It asks DNS."""
        host, _ = _host_and_port(self._addresses[route.number])
        if route.ip or not host or _is_proxied(host):
            return []
        try:
            ips = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
        except (OSError, UnicodeError):
            return []
        return [_Route(route.number, ip) for ip in random.sample([*ips], len(ips))] if len(ips) > 1 else []

    def _open(self, route: _Route) -> Any:
        address, options = self._addresses[route.number], [*_OPTIONS]
        host, port = _host_and_port(address)
        if route.ip or names_this_machine(host):
            options.append(("grpc.enable_http_proxy", 0))
        if route.ip:
            # The certificate is for the name. And this router may be gone for good, so stop dialling it.
            options.append(("grpc.default_authority", join_address(host, port)))
            options.append(("grpc.client_idle_timeout_ms", 60_000))
            address = join_address(route.ip, port)
        self.channels.append(
            channel := self._api.secure_channel(address, self._trust, options)
            if self._trust
            else self._api.insecure_channel(address, options)
        )
        return InferenceServiceStub(channel)


class Attempts:
    """One call's tries: each router once, and then more rounds for `retry_seconds`. Progress starts anew."""

    def __init__(self, routers: Routers, retry_seconds: float, timeout: float | None) -> None:
        self._routers, self._retry_seconds = routers, retry_seconds
        self._routes = routers.in_turn()  # The first is being tried, and those that have failed come last.
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures: list[grpc.RpcError] = []  # Of this round.
        self._give_up_at: float | None = None

    def __iter__(self) -> Iterator[tuple[Any, float | None]]:
        """A stub, and the time that is left."""
        while True:
            left = None if self._deadline is None else self._deadline - time.monotonic()
            yield self._routers.stub(self._routes[0]), left

    def progressed(self) -> None:
        self._failures.clear()
        self._give_up_at = None

    def pause_after(self, error: grpc.RpcError) -> float:
        """Raises, unless another try may help. It may wait for DNS."""
        if self._routers.is_closed:
            raise errors.KvrelayError("the client was closed") from error
        if _kind_of(error) in (errors.UnavailableError, errors.OverloadedError):
            failed, *others = self._routes
            found = [route for route in self._routers.behind(failed) if route not in others]
            self._routes = [*found, *others, failed]
            self._failures.append(error)
            if len(self._failures) < len(self._routes):
                return 0
            error, now = max(self._failures, key=_how_telling), time.monotonic()
            was_cut = any(map(_was_cut, self._failures))
            self._failures.clear()
            self._routes = [route for route in self._routes if not route.ip]
            patience = max(self._retry_seconds, _RECONNECT_SECONDS * was_cut)
            self._give_up_at = self._give_up_at or now + patience
            if _kind_of(error) is errors.UnavailableError and now < self._give_up_at:
                return _PAUSE_SECONDS
        raise error_of(error) from error


def error_of(error: grpc.RpcError) -> errors.KvrelayError:
    return _kind_of(error)(error.details())


def _host_and_port(address: str) -> tuple[str, int]:
    """The host is empty if gRPC would take the address for something else, such as a socket's path."""
    match = re.fullmatch(r"(?:dns:(?:///)?|ipv[46]:)?(\[[^]]+\]|[^:/]+)(?::(\d+))?", address)
    return (host_of(match[1]), int(match[2] or 443)) if match else ("", 0)


def _is_proxied(host: str) -> bool:
    """By the variables that gRPC reads. The proxy then chooses among a name's addresses."""
    direct = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    suffixes = tuple(direct.lower().replace(",", " ").split())
    has_proxy = any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy")))
    return has_proxy and not host.lower().endswith(suffixes)


def _kind_of(error: grpc.RpcError) -> type[errors.KvrelayError]:
    if error.code() == grpc.StatusCode.CANCELLED:  # A router that stops at once cancels its calls.
        return errors.UnavailableError
    return _ERRORS.get(error.code(), errors.KvrelayError)


def _was_cut(error: grpc.RpcError) -> bool:
    """Whether a connection broke under the call. gRPC tells that from a failure to connect only in words."""
    return (error.details() or "").startswith(("Stream removed", "Socket closed", "recvmsg"))


def _how_telling(error: grpc.RpcError) -> tuple[bool, bool]:
    """A full router says most, then any that answered: unlike a failed connection, it names the request."""
    trailers: Any = error.trailing_metadata() or ()
    return _kind_of(error) is errors.OverloadedError, any(key == "x-request-id" for key, _ in trailers)
