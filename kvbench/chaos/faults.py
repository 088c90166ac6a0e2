"""Applies faults to a cluster, one at a time. Only restarts overlap later faults."""

import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from kvbench.chaos.cluster import Cluster, holds_within
from kvbench.chaos.part import Part
from kvbench.chaos.schedule import Fault
from kvrelay.errors import KvrelayError

_RECOVERY_SECONDS = 120
_DRAIN_SECONDS = 25  # Less than --drain-seconds, after which even a stuck drain exits 0.
_BUSY_SECONDS = 0.5
_RANK_LOSS_SECONDS = 8


class Saboteur:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._parts = cluster, {part.name: part for part in cluster.parts}

    def wait_until_bearable(self, fault: Fault) -> None:
        """The victim must be up, and must leave a router that has a worker."""
        cluster, victim = self._cluster, self._parts[fault.victim]

        def is_bearable() -> bool:
            if gone := [part for part in cluster.parts if not part.is_running]:
                raise KvrelayError(f"{gone[0].name} exited by itself, with {gone[0].process.returncode}")
            links = [(r, w) for r in cluster.routers for w in cluster.workers if cluster.view(r, w)]
            is_up = victim is cluster.redis or any(victim in link for link in links)
            return is_up and any(victim not in link for link in links)

        if not holds_within(_RECOVERY_SECONDS, is_bearable):
            raise KvrelayError(f"the cluster did not recover within {_RECOVERY_SECONDS} s")

    def wait_until_busy(self, fault: Fault) -> bool:
        """Routers choose who works, so the victim may get nothing."""
        cluster, victim = self._cluster, self._parts[fault.victim]

        def is_busy() -> bool:
            if fault.target == "worker":
                return any((cluster.view(r, victim) or {}).get("kv_blocks_used") for r in cluster.routers)
            routers = [victim] if fault.target == "router" else cluster.routers
            rows = [status for router in routers if (status := cluster.status(router))]
            return any(row["requests"] > row["queued"] for row in rows)

        return holds_within(_BUSY_SECONDS, is_busy, period=0.005)

    def apply(self, fault: Fault) -> None:
        victim = self._parts[fault.victim]
        match fault.kind:
            case "kill":
                victim.kill()
                victim.start()
            case "freeze":
                victim.process.send_signal(signal.SIGSTOP)
                time.sleep(fault.seconds)
                victim.process.send_signal(signal.SIGCONT)
            case "kill a rank" | "freeze a rank":
                self._lose_rank(victim, signal.SIGKILL if fault.kind == "kill a rank" else signal.SIGSTOP)
            case "cut":
                victim.site.link.cut(reset=fault.resets)
                time.sleep(fault.seconds)
                victim.site.link.restore()
            case "SIGTERM":
                self._drain(victim, victim.process.terminate)
            case "drain call":
                self._drain(victim, lambda: self._call_drain(victim))

    def _lose_rank(self, worker: Part, how: signal.Signals) -> None:
        others = psutil.Process(worker.process.pid).children()
        others[-1].send_signal(how)

        def is_gone() -> bool:
            with suppress(psutil.NoSuchProcess):
                while others and others[-1].status() == psutil.STATUS_ZOMBIE:
                    others.pop()
            others[:] = [one for one in others if one.is_running()]
            return not (worker.is_running or others)

        if not holds_within(_RANK_LOSS_SECONDS, is_gone):
            raise KvrelayError(f"part of {worker.name} lives on, {_RANK_LOSS_SECONDS} s after it lost a rank")
        worker.start()

    def _call_drain(self, worker: Part) -> None:
        for router, client in self._cluster.clients.items():
            if view := self._cluster.view(router, worker):
                client.drain(view["id"], timeout=_DRAIN_SECONDS)
                return
        raise KvrelayError(f"no router has {worker.name}")

    def _drain(self, victim: Part, begin: Callable[[], None]) -> None:
        begin()
        try:
            status = victim.process.wait(_DRAIN_SECONDS)
        except subprocess.TimeoutExpired:
            raise KvrelayError(f"{victim.name} did not drain within {_DRAIN_SECONDS} s") from None
        if status:
            raise KvrelayError(f"{victim.name} exited with status {status} from a drain")
        victim.start()
