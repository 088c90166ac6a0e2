"""Redis, routers and workers as processes, started the way a user starts them."""

import secrets
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvbench.chaos.part import Part
from kvbench.chaos.sites import NewSite, Site
from kvrelay import Client
from kvrelay.errors import KvrelayError, StartupError

KVRELAY = (sys.executable, "-m", "kvctl")
_START_SECONDS = 180

Status = dict[str, Any]


class Cluster(ExitStack):
    """Leaving it kills every process."""

    def __init__(self, model: Path, logs: Path, new_site: NewSite, redis_pem: Path | None = None) -> None:
        """With `redis_pem`, which holds a key, its certificate and their authority, Redis speaks only TLS."""
        super().__init__()
        if not (redis_server := shutil.which("redis-server")):
            raise StartupError("redis-server is not on PATH")
        self.routers: list[Part] = []
        self.workers: list[Part] = []
        self.clients: dict[Part, Client] = {}  # To each router, past its relay.
        self.model, self._logs, self._new_site = model, logs, new_site
        self.api_key, password, site = secrets.token_hex(), secrets.token_hex(), new_site()
        place = f":{password}@{site.host}:{site.public_port}/0"
        self.redis_url = f"rediss://{place}?ssl_ca_certs={redis_pem}" if redis_pem else f"redis://{place}"
        self._environment = {
            "KVRELAY_REDIS_URL": self.redis_url,
            "KVRELAY_CLUSTER_TOKEN": secrets.token_hex(),
        }
        self._totals: dict[tuple[Part, int], Status] = {}
        self._rows: dict[str, Status] = {}
        flags = ["--bind", site.host, "--requirepass", password, "--save", "", "--dir", logs]
        if redis_pem:
            flags += ["--port", 0, "--tls-port", site.port, "--tls-auth-clients", "no"]
            flags += ["--tls-cert-file", redis_pem, "--tls-key-file", redis_pem]
        else:
            flags += ["--port", site.port]
        self.redis = self._add("redis", site, [redis_server, *flags])

    @property
    def parts(self) -> list[Part]:
        return [self.redis, *self.routers, *self.workers]

    def add_router(self, name: str, *more: object) -> Part:
        site, key = self._new_site(), f"{self.api_key} admin"  # Only that tenant may drain.
        flags = ["--host", site.host, "--port", 0, "--grpc-port", site.port, "--api-key", key]
        flags += ["--load-format", "dummy", *more]
        self.routers.append(router := self._add(name, site, [*KVRELAY, "router", self.model, *flags]))
        self.clients[router] = self.enter_context(Client(f"{site.host}:{site.port}", api_key=self.api_key))
        return router

    def add_worker(self, name: str, role: str, *flags: object, program: Sequence[str] = KVRELAY) -> Part:
        site = self._new_site()
        place = ["--worker-host", site.host, "--worker-port", site.port, "--advertise-port", site.public_port]
        engine = ["--load-format", "dummy", "--device", "cpu", "--threads-per-worker", 1]
        command = [*program, "worker", self.model, "--role", role, *place, *engine, *flags]
        self.workers.append(worker := self._add(name, site, command))
        return worker

    def status(self, router: Part) -> Status | None:
        """None if it does not answer."""
        pid = router.process.pid
        try:
            status = self._totals[router, pid] = self.clients[router].status(timeout=2)
        except KvrelayError:
            return None
        self._rows |= {row["id"]: row for row in status["workers"]}
        return status

    def view(self, router: Part, worker: Part) -> Status | None:
        """What the router says of the worker's present process, if that is ready."""
        rows = (self.status(router) or {}).get("workers", ())
        return next((r for r in rows if (r["pid"], r["state"]) == (worker.process.pid, "ready")), None)

    def total(self, counter: str) -> int:
        """Over every router there has been, as each last reported it."""
        return sum(status[counter] for status in self._totals.values())

    def workers_total(self, counter: str) -> int:
        return sum(row.get(counter, 0) for row in self._rows.values())

    def wait_until_whole(self) -> None:
        def is_whole() -> bool:
            for part in self.parts:
                if not part.is_running:
                    raise KvrelayError(f"{part.name} exited with status {part.process.returncode}")
            return all(self.view(router, worker) for router in self.routers for worker in self.workers)

        if not holds_within(_START_SECONDS, is_whole):
            raise KvrelayError(f"not every router has every worker after {_START_SECONDS} s")

    def leftovers(self) -> list[str]:
        """What is still held. An idle cluster has none."""
        found = []
        for router in self.routers:
            if not (status := self.status(router)):
                found.append(f"{router.name} does not answer")
                continue
            found += [f"{router.name} counts {status['requests']} request(s)"] * bool(status["requests"])
            for row in status["workers"]:
                if any(held := [row["kv_blocks_used"], row["running"] + row["waiting"]]):
                    found.append(f"{row['id']} holds {held[0]} block(s) and {held[1]} sequence(s)")
        return found

    def _add(self, name: str, site: Site, command: Sequence[object]) -> Part:
        self.callback((part := Part(name, site, command, self._environment, self._logs)).kill)
        return part


def holds_within(seconds: float, condition: Callable[[], object], period: float = 0.2) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(period)
    return True
