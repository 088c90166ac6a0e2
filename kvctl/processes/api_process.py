"""A process that serves clients: all of a router, or one of its several."""

import gc
import resource
import socket
import sys
from contextlib import suppress
from typing import Any

from kvctl.processes.launch import Launch
from router.frontend.ports import Ports
from router.frontend.server import Frontend
from router.router import Router
from router.shared_numbers import SharedNumbers
from router.text.model_text import ModelText

# While a thread runs Python, the event loop waits this long after every system call. The default is 5 ms.
_SWITCH_SECONDS = 0.00005


class ApiProcess:
    def __init__(self, launch: Launch) -> None:
        settings = launch.settings
        # Each HTTP request holds a socket, and shells often allow fewer than the queue can hold.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, 65536 + settings.max_queued_requests)
        with suppress(ValueError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        text = ModelText(launch.folder, settings)
        # A full collection over all that has been imported would pause every stream.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        if shared := launch.shared:
            self.numbers = SharedNumbers(shared.numbers, settings.api_server_count or 1, launch.index)
            ports = Ports(socket.socket(fileno=shared.http), socket.socket(fileno=shared.grpc))
        else:
            self.numbers, ports = SharedNumbers(), Ports.open(settings)
        self.urls = ports.urls(settings)
        self._router = Router(settings, text, self.numbers)
        frontend = Frontend(self._router, settings, ports)
        self.serve, self.wait_for_workers = frontend.serve, frontend.wait_for_workers

    def connect(self, addresses: list[str], others: dict[str, str]) -> None:
        self._router.connections.connect(addresses, others)

    def facts(self) -> dict[str, Any]:
        return {"linked": self._router.connections.addresses, "demand": self._router.totals.demand()}
