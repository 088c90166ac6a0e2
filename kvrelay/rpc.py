"""gRPC options and ports, as every process of a cluster uses them."""

import socket

import grpc

from kvrelay.errors import StartupError

# gRPC answers pings in its own threads, so a busy peer stays alive and a frozen one does not.
_PING_PERIOD_MS = 2_000
_PING_TIMEOUT_MS = 6_000

_Options = list[tuple[str, int]]

# Without this, a second server could take half of the first one's connections.
EXCLUSIVE_PORT: _Options = [("grpc.so_reuseport", 0)]

_CLUSTER_OPTIONS: _Options = [
    ("grpc.max_receive_message_length", -1),
    # A piece of KV should cross in one frame, and not wait for the window to open.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.experimental.tcp_min_read_chunk_size", 256 << 10),
    ("grpc.keepalive_time_ms", _PING_PERIOD_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


def cluster_channel(address: str) -> grpc.aio.Channel:
    """A channel to a worker."""
    options: _Options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1_000)]
    return grpc.aio.insecure_channel(address, [*_CLUSTER_OPTIONS, *options])


def cluster_server() -> grpc.aio.Server:
    """A worker's server."""
    return grpc.aio.server(options=[*_CLUSTER_OPTIONS, *EXCLUSIVE_PORT, ("grpc.http2.max_ping_strikes", 0)])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listening_socket(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; change {flag} or --host"
        ) from None


def bind(server: grpc.aio.Server, host: str, port: int, flag: str) -> str:
    """Returns the address bound."""
    listening_socket(host, port, flag).close()  # gRPC's own error does not say what is wrong.
    return join_address(host, server.add_insecure_port(join_address(host, port)))
