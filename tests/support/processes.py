"""`kvrelay serve` as a user runs it."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT
from types import SimpleNamespace

import httpx
import psutil
import pytest

from kvrelay import Client

KVRELAY = [sys.executable, "-m", "kvctl"]
FREE_PORTS = ["--port", "0", "--grpc-port", "0"]
# A PYTHONPATH. It has this checkout too, in case the installed kvrelay is another one.
SWITCHED = f"{Path(__file__).with_name('switched')}{os.pathsep}{Path(__file__).parents[2]}"
PACED = {"PYTHONPATH": SWITCHED, "STEP_SECONDS": "0.025"}

# A shell has a background job ignore Ctrl-C. Our children would inherit that, but they inherit no handler.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


def in_namespaces(*kinds):
    """The start of a command line, for `unshare`'s kinds such as "net"."""
    launcher = [
        program("unshare"),
        *(f"--{kind}" for kind in kinds),
        *["--map-root-user"] * bool(os.geteuid()),
    ]
    if subprocess.run([*launcher, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this user may not make namespaces")
    return launcher


def run(*arguments, stdin="", env=None):
    command = [*KVRELAY, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | (env or {}))


@contextmanager
def started(*command, **popen):
    """It is killed at the end, so a test that fails leaves nothing and waits for nothing."""
    with subprocess.Popen(list(map(str, command)), stdout=PIPE, text=True, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


def need_nixl():
    if not find_spec("nixl"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("NIXL is not installed")


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


async def output_of(*command, **options):
    """For a program that talks to a cluster in the test's own event loop."""
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=PIPE, stderr=STDOUT, **options)
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0, output
    return output


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def serving(model, *flags, command=KVRELAY, **popen):
    arguments = [*command, "serve", model, *FREE_PORTS, "--device", "cpu", *flags]
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            url, address = re.search(r"at (\S+) and grpcs?://(\S+)", process.stdout.readline()).groups()
            children = psutil.Process(process.pid).children(recursive=True)
            with Client(address) as client, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield SimpleNamespace(
                    process=process, url=url, children=children, address=address, client=client, http=http
                )
        finally:
            process.terminate()
