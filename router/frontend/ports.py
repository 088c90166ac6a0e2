"""A router's two ports, which its API processes share if it has several."""

import socket
from typing import NamedTuple, Self

from kvrelay.rpc import join_address, listening_socket
from kvrelay.settings import Settings

# The kernel would otherwise take megabytes of a reply that nobody reads.
_MOST_UNSENT_IN_KERNEL = 128 << 10


class Ports(NamedTuple):
    """All processes accept from one HTTP socket. gRPC cannot be given a socket, so each binds the port."""

    http: socket.socket
    grpc: socket.socket  # It only keeps the port from anybody else.

    @classmethod
    def open(cls, settings: Settings) -> Self:
        http = listening_socket(settings.host, settings.port, "--port or --host")
        http.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_IN_KERNEL)
        # gRPC's own error would not say what is wrong, and it would join another router on the port.
        with listening_socket(settings.host, settings.grpc_port, "--grpc-port or --host") as free:
            address, grpc = free.getsockname(), socket.socket(free.family)
        grpc.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        grpc.bind(address)
        grpc.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        grpc.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        return cls(http, grpc)

    def urls(self, settings: Settings) -> dict[str, str]:
        secure = "s" if settings.ssl_certfile else ""
        return {
            scheme: f"{scheme}{secure}://{join_address(settings.host, own.getsockname()[1])}"
            for scheme, own in self._asdict().items()
        }
