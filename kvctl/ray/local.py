"""A Ray cluster on this machine alone, held by a process that outlives the command which started it."""

import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from kvctl.ray import store
from kvrelay.errors import StartupError
from kvrelay.resources import usable_cores

# Without it, Ray listens on the machine's outside address, where anyone could run code.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def find(*, may_start: bool) -> str:
    """The address of the Ray on this machine, whoever started it."""
    try:
        address = str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        if not may_start:
            raise
        address = _start()
    if address.startswith("127.0.0.1:"):  # Or Ray would dial this machine's outside address instead.
        ray_constants.ENABLE_RAY_CLUSTER = False
    return address


def _start() -> str:
    """Returns its address."""
    ensure_token_if_auth_enabled()
    home = Path.home()
    in_real_home = {
        "XDG_CACHE_HOME": home / ".cache",
        "TRITON_HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN_PATH": home / ".ray/auth_token",
    }
    env = {name: str(path) for name, path in in_real_home.items()} | dict(os.environ) | _LOOPBACK_ONLY
    # A head asks cloud metadata addresses where it runs, unless this file in its home says.
    scratch = Path(tempfile.mkdtemp(prefix="kvrelay-ray-"))
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with (scratch / "head.log").open("w") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import hold; hold()", scratch],
            env=env | {"HOME": str(scratch), "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
    assert head.stdout
    with head.stdout:
        if not (address := head.stdout.readline().strip()):
            raise StartupError(f"Ray did not start; see {scratch / 'head.log'}")
    return address


def stop_if_unused() -> None:
    """Does nothing to a cluster that kvrelay did not start."""
    if store.names() or not (pid := store.local_head()):
        return
    ray.shutdown()
    head = psutil.Process(pid)
    processes = [head, *head.children(recursive=True)]
    head.terminate()
    for left in psutil.wait_procs(processes, timeout=10)[1]:
        with suppress(psutil.NoSuchProcess):
            left.kill()


def hold() -> None:
    is_up = False
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        ray.init(address="local", num_cpus=usable_cores(), include_dashboard=False, log_to_driver=False)
        store.save_local_head(os.getpid())
        print(ray.get_runtime_context().gcs_address, file=out, flush=True)
        is_up = True
        while True:
            signal.pause()  # Ray turns SIGTERM into an exit.
    finally:
        ray.shutdown()
        if is_up:  # Or else its log is still wanted.
            shutil.rmtree(sys.argv[1], ignore_errors=True)
