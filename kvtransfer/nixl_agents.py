"""NIXL's agents, over UCX.

NIXL can neither cancel a write nor close one connection: both last as long as their agent. So an agent
that has a write in doubt, or mostly unused connections, is retired, and a new one takes its place.
"""

import asyncio
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from kvengine.platform.device import Device
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.transfer import TransferError

Place = pb.LinkRequest.Place

WRITE_SECONDS = 8
# The event loop sleeps for a millisecond or more, which is longer than a write by RDMA.
_SPIN_SECONDS, _POLL_SECONDS = 0.001, 0.001
_PROBE_BYTES = 64 << 10
_RDMA_DEVICES = Path("/sys/class/infiniband")

# Through shared memory or CUDA IPC, a peer could still write after the agent has gone.
_REQUIRED = {"UCX_TLS": "^sm,cuda_ipc"}
_DEFAULTS = {
    "UCX_TCP_CONN_NB": "y",  # Or connecting would hold up the event loop.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # Errors come back as exceptions. By default, some would also go to stdout.
    "NIXL_LOG_LEVEL": "FATAL",
    "UCX_LOG_LEVEL": "fatal",
    "UCX_LOG_FILE": "stderr",
    # UCX would take over SIGHUP, and faulthandler's signals.
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
}


def net_devices(host: str) -> str:
    """Those on which UCX may listen. By itself, it would take all."""
    addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, 0)}
    if all(ipaddress.ip_address(address).is_loopback for address in addresses):
        return "lo"
    if chosen := os.environ.get("UCX_NET_DEVICES"):
        return chosen
    interfaces = psutil.net_if_addrs().items()
    own = [name for name, entries in interfaces if addresses & {entry.address for entry in entries}]
    if not own:
        raise TransferError(f"no network interface has the address {host}; name one in UCX_NET_DEVICES")
    rdma = [f"{port.parts[-3]}:{port.name}" for port in sorted(_RDMA_DEVICES.glob("*/ports/*"))]
    return ",".join(own + rdma)


@cache
def import_nixl(host: str) -> Any:
    if not find_spec("nixl"):
        raise TransferError(f"NIXL is not installed on {host}; run pip install '.[nixl]' in kvrelay's folder")
    # UCX reads some of these as it is loaded.
    os.environ.update({name: value for name, value in _DEFAULTS.items() if name not in os.environ})
    os.environ.update(_REQUIRED, UCX_NET_DEVICES=net_devices(host))
    try:
        import nixl
    except ImportError as error:
        raise TransferError(f"NIXL cannot be loaded on {host} ({error}); reinstall it") from None
    return nixl


class Agent:
    """Peers can write to its `memory`, and it can write from there. Making one takes up to a second."""

    def __init__(self, device: Device, host: str, memory: Tensor) -> None:
        nixl = self._nixl = import_nixl(host)
        self._device, self._memory, self._name = device, memory, secrets.token_hex(16)
        self.users, self.peers, self.gone = 0, set[str](), asyncio.Event()
        # Not `nixl_agent`, whose progress thread never sleeps.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = True, 100_000, False
        with device.current():
            self.probe = memory.new_empty(_PROBE_BYTES)
            device.mark().synchronize()  # UCX needs this thread to have the GPU's context.
            try:
                self._agent = nixl.nixlAgent(self._name, config)
                self._agent.createBackend("UCX", {})
                regions = [(one.data_ptr(), len(one), self._index, "") for one in (memory, self.probe)]
                self._agent.registerMem(nixl.nixlRegDList(self._kind(device.is_gpu), regions), [])
                self._metadata = self._agent.getLocalMD()
            except Exception as error:  # NIXL's have no common base.
                raise TransferError(
                    f"NIXL cannot start on {os.environ['UCX_NET_DEVICES']} ({error}); "
                    "check UCX_NET_DEVICES, and set NIXL_LOG_LEVEL=WARN for the cause"
                ) from None

    def place(self, data: Tensor) -> Place:
        """What a peer needs to write there."""
        return Place(
            agent=self._name,
            agent_metadata=self._metadata,
            address=data.data_ptr(),
            on_gpu=self._device.is_gpu,
            gpu_index=self._index,
        )

    async def write(self, data: Tensor, place: Place) -> None:
        """Returns once the bytes are in the peer's memory."""
        nixl, began = self._nixl, time.monotonic()
        source = nixl.nixlXferDList(
            self._kind(self._device.is_gpu), [(data.data_ptr(), len(data), self._index)]
        )
        target = nixl.nixlXferDList(self._kind(place.on_gpu), [(place.address, len(data), place.gpu_index)])
        with self._device.current():
            if place.agent not in self.peers:
                self._agent.loadRemoteMD(place.agent_metadata)
                self.peers.add(place.agent)
            request = self._agent.createXferReq(nixl.NIXL_WRITE, source, target, place.agent, "", [])
        try:
            with self._device.current():
                status = self._agent.postXferReq(request, "")
            while status != nixl.NIXL_SUCCESS:
                if (waited := time.monotonic() - began) > WRITE_SECONDS:
                    raise TransferError(f"no answer in {WRITE_SECONDS} s")
                await asyncio.sleep(_POLL_SECONDS if waited > _SPIN_SECONDS else 0)
                with self._device.current():
                    status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)

    def destroy(self) -> None:
        """Closes its ports and connections, and withdraws its memory from the network."""
        del self._agent
        self.gone.set()

    @property
    def _index(self) -> int:
        return self._device.torch.index or 0

    def _kind(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG


class Agents:
    """A rank's agent for one direction, and those before it that are still in use."""

    def __init__(self, device: Device, host: str, memory: Tensor) -> None:
        self._arguments, self._starting = (device, host, memory), asyncio.Lock()
        self._current: Agent | None = None
        self._links = 0

    def add_link(self) -> None:
        self._links += 1

    def remove_link(self) -> None:
        self._links -= 1
        if self._current and not self._links:
            self._retire(self._current)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Agent]:
        """For one write. If that does not end well, the agent is retired."""
        async with self._starting:
            if self._current and len(self._current.peers) > 2 * self._links:
                self._retire(self._current)
            agent = self._current = self._current or await asyncio.to_thread(Agent, *self._arguments)
        agent.users, is_in_doubt = agent.users + 1, True
        try:
            yield agent
            is_in_doubt = False
        finally:
            agent.users -= 1
            if is_in_doubt or agent is not self._current:
                self._retire(agent)

    def _retire(self, agent: Agent) -> None:
        if agent is self._current:
            self._current = None
        if not agent.users:
            agent.destroy()
