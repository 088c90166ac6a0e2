"""One Pod's life, as the kubelet leads it. Its folder gets `log`, `pid` and at last `ending.json`."""

import asyncio
import json
import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime

from tests.deploy.api import MERGE, component_of, path_of
from tests.deploy.node import network
from tests.deploy.node.container import Container
from tests.deploy.node.probes import Probe

_QUOTA_PERIOD_SECONDS = 0.1


class Pod:
    def __init__(self, api, manifest, folder, address):
        metadata = manifest["metadata"]
        self.deleted = asyncio.Event()
        self._api, self._address, self._folder = api, address, folder / metadata["name"]
        self._path = path_of("pods", metadata["namespace"], metadata["name"])
        self._grace_seconds = manifest["spec"]["terminationGracePeriodSeconds"]
        self._container = Container(api, manifest, self._folder, address)
        self._startup, self._readiness, self._liveness = (
            Probe(self._container.spec, f"{kind}Probe", address)
            for kind in ("startup", "readiness", "liveness")
        )
        self._start_time = None
        self._ending = {"component": component_of(manifest)}

    async def run(self):
        async with network.pod_network(self._address) as launcher:
            words, env = await self._container.command()
            with (self._folder / "log").open("w") as log:
                self._process = await asyncio.create_subprocess_exec(
                    *launcher, *words, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
                )
            (self._folder / "pid").write_text(str(self._process.pid))
            await self._report("Running", False)
            async with asyncio.TaskGroup() as self._tasks:
                self._helpers = [self._tasks.create_task(job) for job in (self._probe(), self._terminate())]
                self._ending["status"] = await self._process.wait()
                for helper in self._helpers:
                    helper.cancel()
        (self._folder / "ending.json").write_text(json.dumps(self._ending))
        await self._report("Failed" if self._ending["status"] else "Succeeded", False)
        await self.deleted.wait()
        await self._api.delete(self._path, params={"gracePeriodSeconds": 0})

    async def _probe(self):
        if await anext(self._startup.verdicts()):
            self._ending["failed_startup_probes"] = self._startup.failures
            self._helpers += map(self._tasks.create_task, (self._follow_readiness(), self._limit_cpu()))
            async for is_live in self._liveness.verdicts():
                if not is_live:
                    break
        self._kill("a probe")

    async def _follow_readiness(self):
        was_ready = False
        async for is_ready in self._readiness.verdicts():
            if is_ready != was_ready:
                await self._report("Running", was_ready := is_ready)

    async def _limit_cpu(self):
        """By pauses, as a cgroup would. It makes a tiny model's streams last, and spares the machine."""
        limit = self._container.spec["resources"].get("limits", {}).get("cpu", "")
        share = int(limit[:-1]) / 1000 if limit.endswith("m") else 1
        while share < 1:
            for number, part in ((signal.SIGSTOP, 1 - share), (signal.SIGCONT, share)):
                self._signal(number)
                await asyncio.sleep(part * _QUOTA_PERIOD_SECONDS)

    async def _terminate(self):
        await self.deleted.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace_seconds):
                if hook := self._container.spec.get("lifecycle", {}).get("preStop"):
                    await asyncio.sleep(hook["sleep"]["seconds"])
                self._signal(signal.SIGTERM)
                self._ending["sigterm_time"] = time.time()
                while answer := await self._readiness.passes():  # noqa: ASYNC110 (it can only be asked)
                    await asyncio.sleep(0.05)
                self._ending["said_unready"] = answer is False
                await self._process.wait()
                return
        self._kill("the grace period")

    def _kill(self, reason):
        self._ending["killed_by"] = reason
        self._signal(signal.SIGKILL)

    def _signal(self, number):
        # Not send_signal, which polls, and can take the exit status from under asyncio.
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    async def _report(self, phase, is_ready):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": self._address, "conditions": [ready]}
        status["startTime"] = self._start_time = self._start_time or now  # An autoscaler wants it.
        response = await self._api.patch(f"{self._path}/status", json={"status": status}, headers=MERGE)
        assert response.is_success or response.status_code == 404, response.text
