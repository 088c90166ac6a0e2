"""`kvrelay serve`, for the length of a benchmark."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from kvrelay.errors import StartupError


class Served(NamedTuple):
    address: str
    pid: int

    @property
    def mib(self) -> int:
        """The resident memory of its router and workers."""
        return (
            int(sum(one.memory_info().rss for one in psutil.Process(self.pid).children(recursive=True))) >> 20
        )


@contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[Served]:
    command = [sys.executable, "-P", "-m", "kvctl", "serve", str(model), "--port", "0", "--grpc-port", "0"]
    quiet = ["--log-level", "error", "--drain-seconds", "5"]
    with subprocess.Popen([*command, *quiet, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (ready := re.search(r"grpc://(\S+)", process.stdout.readline())):
                raise StartupError("the cluster did not start")
            yield Served(ready[1], process.pid)
        finally:
            process.terminate()
