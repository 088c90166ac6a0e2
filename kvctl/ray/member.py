"""The actor that runs one router or worker.

That runs as a child, since Ray's own process owns the signals and the main thread. It exits when
its pipe to the actor closes, so a killed actor leaves nothing on the GPU.
"""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil
import ray

from kvctl.processes.children import Backoff, Child
from kvctl.processes.launch import Launch
from kvctl.ray import store
from kvctl.ray.deployment import Resources, Template
from kvctl.ray.rollout import State
from kvctl.ray.router_load import LoadMeter
from kvrelay.errors import StartupError
from kvrelay.resources import free_memory_bytes, usable_cores

log = logging.getLogger(__name__)

_LOAD_SECONDS = 2
_NEW_WEIGHTS = "run `kvrelay ray up` with a change that replaces every worker, such as another folder"


@dataclass
class Report:
    state: State = "pending"
    problem: str = ""
    node: str = ""
    host: str = ""
    pid: int = 0
    resources: Resources = field(default_factory=dict)
    load: float | None = None  # A router's, of which 1 is all that it can bear.
    # What the child has said: a worker's `address`; a router's `http`, `grpc`, `linked` and `demand`.
    said: dict[str, Any] = field(default_factory=dict)


class Member:
    def __init__(self, deployment: str, template: Template) -> None:
        """It serves from here, so that a restart needs no call."""
        os.environ.update(template.env)
        node, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        self._deployment, self._template = deployment, template
        self._child: Child | None = None
        self._report = Report("starting", node=node, host=host, resources=template.resources)
        self._keeper = asyncio.create_task(self._keep())

    async def report(self, workers: list[str] | None = None, others: dict[str, str] | None = None) -> Report:
        """A router is told its own workers, and the role of each that is left to other routers."""
        if workers is not None and self._child and self._template.kind == "router" and self._report.said:
            self._child.tell_workers(workers, others)
        return self._report

    async def drain(self) -> None:
        """Returns when the child has gone."""
        if self._report.state == "ready" and self._child:
            self._report.state = "draining"
            self._child.signal(signal.SIGTERM)
        if self._report.state == "draining":
            await asyncio.wait([self._keeper])
        await self.stop()

    async def stop(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._report.state = "drained"

    async def _keep(self) -> None:
        backoff = Backoff()
        while True:
            try:
                if await self._run_child(backoff) == 0 or self._report.state == "draining":
                    self._report.state = "drained"
                    return
                self._report = replace(self._report, state="starting", said={})
            except Exception as error:
                log.error("%s", error, exc_info=not isinstance(error, StartupError))
                self._report = replace(self._report, state="failed", problem=str(error), said={})
            await asyncio.sleep(backoff.next_pause())

    async def _run_child(self, backoff: Backoff) -> int:
        launch = await asyncio.to_thread(self._launch)
        child = self._child = await Child.spawn(self._template.kind, launch)
        measuring = None
        try:
            self._report.pid = child.process.pid
            if self._template.kind == "router":
                child.tell_workers([])
                said = await child.ready()
                measuring = asyncio.create_task(self._measure_load(launch.settings.api_server_count or 1))
            else:
                pin = partial(store.pin_weights, self._deployment, self._template)
                said = await child.ready_with_weights(pin, launch.folder, _NEW_WEIGHTS)
            self._report = replace(self._report, said=said, state="ready", problem="", load=None)
            backoff.serving()
            async for message in child.messages():
                self._report.said |= message
            log.warning("%s", await child.ended())
            return await child.process.wait()
        finally:
            if measuring:
                measuring.cancel()
            child.signal(signal.SIGKILL)
            await child.process.wait()

    async def _measure_load(self, api_server_count: int) -> None:
        with suppress(psutil.NoSuchProcess):
            meter = LoadMeter(self._report.pid, api_server_count)
            while True:
                await asyncio.sleep(_LOAD_SECONDS)
                self._report.load = meter.read()

    def _launch(self) -> Launch:
        from kvctl.processes.model_files import (
            locate_model,  # The hub's library reads the environment on import.
        )

        own = {
            "worker_host": self._report.host,
            "worker_port": 0,
            "health_port": None,
            "advertise_host": None,
            "redis_url": None,
        }
        settings = self._template.settings.model_copy(update=own)
        if self._template.kind == "router":
            fitted = min(self._template.api_server_count, usable_cores())
            settings.api_server_count = settings.api_server_count or fitted
            return Launch(settings=settings, folder=locate_model(settings, weights=False), answers=True)
        cpus = self._template.resources["CPU"]
        node = next(node for node in ray.nodes() if node["NodeID"] == self._report.node)
        folder = locate_model(settings)
        memory_bytes = int(free_memory_bytes() * cpus / node["Resources"]["CPU"])
        return Launch.alone(self._template.kind, settings, folder, memory_bytes, int(cpus))
