"""Where each process listens, and the link to it that can be cut."""

import ctypes
import os
import random
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kvbench.chaos.relay import LOOPBACK, Relay
from kvrelay.errors import StartupError

# Below the ports that the kernel hands out, so that none is taken while its process restarts.
_PORTS = range(10_000, 30_000)
_SUBNET = "10.213.0"
_CLONE_NEWNET = 0x40000000


class Link(Protocol):
    def cut(self, *, reset: bool) -> None: ...

    def restore(self) -> None: ...


@dataclass(frozen=True)
class Site:
    host: str
    port: int
    public_port: int  # Reaches `port` through the link.
    link: Link
    launcher: tuple[str, ...] = ()  # Runs a command there.


NewSite = Callable[[], Site]


def unused_ports() -> Iterator[int]:
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError):
            socket.create_server((LOOPBACK, port)).close()
            yield port


@contextmanager
def behind_relays() -> Iterator[NewSite]:
    """A cut stops only the connections that others make to the site."""
    ports = unused_ports()
    with ExitStack() as stack:

        def new_site() -> Site:
            port, public_port = next(ports), next(ports)
            stack.callback((relay := Relay(public_port, port)).close)
            return Site(LOOPBACK, port, public_port, relay)

        yield new_site


@contextmanager
def in_namespaces() -> Iterator[NewSite]:
    """This thread, and those that it starts, join the bridge's namespace. Enter it before using gRPC."""
    if os.geteuid():
        raise StartupError("--namespaces needs root")
    os.environ["no_grpc_proxy"] = f"{_SUBNET}.0/24"  # noqa: SIM112
    numbers = iter(range(2, 255))
    with ExitStack() as stack:
        hub = stack.enter_context(_namespace())
        hub.ip("link add name hub type bridge", f"address add {_SUBNET}.1/24 dev hub", "link set dev hub up")
        stack.enter_context(hub.entered())

        def new_site() -> Site:
            own, number = stack.enter_context(_namespace()), next(numbers)
            host, cable = f"{_SUBNET}.{number}", _Cable(hub, f"cable{number}")
            hub.ip(f"link add name {cable.name} master hub type veth peer name eth0 netns {own.holder}")
            own.ip(f"address add {host}/24 dev eth0", "link set dev eth0 up")
            cable.restore()
            return Site(host, _PORTS.start, _PORTS.start, cable, own.launcher)

        yield new_site


@dataclass(frozen=True)
class _Namespace:
    holder: int  # The process that keeps it in being.

    @property
    def launcher(self) -> tuple[str, ...]:
        return "nsenter", f"--net=/proc/{self.holder}/ns/net"

    def ip(self, *commands: str) -> None:
        for command in commands:
            done = subprocess.run([*self.launcher, "ip", *command.split()], capture_output=True, text=True)
            if done.returncode:
                raise StartupError(f"ip {command}: {done.stderr.strip()}")

    @contextmanager
    def entered(self) -> Iterator[None]:
        with (
            Path("/proc/thread-self/ns/net").open("rb") as home,
            Path(f"/proc/{self.holder}/ns/net").open("rb") as here,
        ):
            _join(here.fileno())
            try:
                yield
            finally:
                _join(home.fileno())


@dataclass(frozen=True)
class _Cable:
    hub: _Namespace
    name: str

    def cut(self, *, reset: bool) -> None:
        """A cable can only go silent."""
        self.hub.ip(f"link set dev {self.name} down")

    def restore(self) -> None:
        self.hub.ip(f"link set dev {self.name} up")


@contextmanager
def _namespace() -> Iterator[_Namespace]:
    """It has no name, so it ends with its processes. The holder ends when this process does."""
    command, pipe = ["unshare", "--net", "sh", "-c", "echo made; exec cat"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as holder:
        assert holder.stdout
        if not holder.stdout.readline():  # Until then, the holder is in the host's namespace.
            raise StartupError("--namespaces: this system does not let root make a network namespace")
        namespace = _Namespace(holder.pid)
        namespace.ip("link set dev lo up")
        yield namespace


def _join(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise StartupError(f"cannot join a network namespace: {os.strerror(ctypes.get_errno())}")
