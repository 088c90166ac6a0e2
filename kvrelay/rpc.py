"""Ports, as every process opens them."""

import socket

import grpc

from kvrelay.errors import StartupError
from kvrelay.tls import Identity

# Without this, a second server could take half of the first one's connections.
EXCLUSIVE_PORT = [("grpc.so_reuseport", 0)]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listening_socket(host: str, port: int, flags: str) -> socket.socket:
    """`flags` names the settings to change if it fails."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # So that :: means every address of both families, as it does to gRPC.
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}; change {flags}") from None


def bind(server: grpc.aio.Server, host: str, port: int, flags: str, identity: Identity | None) -> str:
    """Returns the address bound."""
    listening_socket(host, port, flags).close()  # gRPC's own error does not say what is wrong.
    return add_port(server, host, port, identity)


def add_port(server: grpc.aio.Server, host: str, port: int, identity: Identity | None) -> str:
    wanted = join_address(host, port)
    if identity:
        return join_address(host, server.add_secure_port(wanted, identity.server_credentials()))
    return join_address(host, server.add_insecure_port(wanted))
