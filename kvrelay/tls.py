"""A certificate and its key, for gRPC and for HTTP. New connections get the files' latest version."""

import ssl
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from kvrelay.errors import explained
from kvrelay.files import Reloading, read_pem


class _Version(NamedTuple):
    context: ssl.SSLContext
    key: bytes
    chain: bytes
    authority: bytes | None


class Identity:
    """With an `authority`, both ends of a gRPC connection must show a certificate that it signed."""

    def __init__(self, certfile: Path, keyfile: Path, authority: Path | None = None) -> None:
        self._mutual = authority is not None

        def load() -> _Version:
            pems = read_pem(keyfile), read_pem(certfile), read_pem(authority) if authority else None
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            with explained(f"{certfile} and {keyfile} are not a certificate and its unencrypted key"):
                context.load_cert_chain(certfile, keyfile, password="")
            if authority:
                with explained(f"{authority} holds no certificate"):
                    context.load_verify_locations(authority)
            return _Version(context, *pems)

        self._files = Reloading(load, *filter(None, (certfile, keyfile, authority)))

    def http_context(self) -> ssl.SSLContext:
        def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._files.current().context

        context = self._files.current().context
        context.sni_callback = use_latest  # It runs at each handshake, even with no server name.
        return context

    def server_credentials(self) -> grpc.ServerCredentials:
        in_use: _Version | None = None

        def if_changed() -> Any:
            # Given a configuration, gRPC frees the last one, even while another handshake reads it.
            nonlocal in_use
            if (latest := self._files.current()) is in_use:
                return None
            in_use = latest
            return grpc.ssl_server_certificate_configuration([(latest.key, latest.chain)], latest.authority)

        return grpc.dynamic_ssl_server_credentials(if_changed(), if_changed, self._mutual)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        _, key, chain, authority = self._files.current()
        return grpc.ssl_channel_credentials(authority, key, chain)
