"""The commands as a newcomer types them, on a machine where no Ray runs."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import psutil

from kvbench.live.adapters import write_adapters
from tests.kvctl.ray.load import TINY
from tests.support.processes import is_gone, run, wait_until


def add_outside_address():
    """Ray prefers such an address to loopback. This one leads nowhere."""
    for command in (
        "link add outside type veth peer name nowhere",
        "address add 192.0.2.1/24 dev outside",
        "link set outside up",
        "link set nowhere up",
        "route add default dev outside",
    ):
        subprocess.run(["ip", *command.split()], check=True)


def test_up_starts_a_ray_that_outlives_it_and_down_stops_all(tmp_path):
    add_outside_address()
    (temporary := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(temporary), "RAY_TMPDIR": "/tmp"}  # Ray's sockets need a short path.
    config = f"model: {TINY}\ndecode-workers: 0\nthroughput-workers: 1\nnum-kv-blocks: 100\n"
    adapter = write_adapters(Path(TINY), tmp_path, 1, 4)["adapter-0"]
    config += f"enable-lora: true\nlora-modules: {{tuned: {os.path.relpath(adapter)}}}\n"
    config += "ray:\n  throughput:\n    settings: {num-kv-blocks: 200}\n"
    assert "no Ray cluster answers here" in run("ray", "status", env=env).stderr

    assert "cannot serve" in run("ray", "up", f"{TINY}/misspelt", env=env).stderr
    up = run("ray", "up", "--config", "/dev/stdin", stdin=config, env=env)
    assert up.returncode == 0, up.stderr
    assert "http://127.0.0.1:8000" in up.stdout
    with httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False) as http:
        assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3}).is_success
        tuned = http.post("/v1/completions", json={"model": "tuned", "prompt": "Hi", "max_tokens": 3})
        assert tuned.json()["model"] == "tuned"
        blocks = {one["role"]: one["kv_blocks_total"] for one in http.get("/status").json()["workers"]}
        assert blocks == {"prefill": 100, "throughput": 200}
    listeners = {(one.laddr.ip, one.pid) for one in psutil.net_connections() if one.status == "LISTEN"}
    assert [
        psutil.Process(pid).cmdline() for ip, pid in listeners if not ip.endswith(("127.0.0.1", "::1"))
    ] == []
    assert json.loads(run("ray", "status", "--json", env=env).stdout)["settled"]
    assert "no room for decode" in run("ray", "scale", "--decode", 999, env=env).stderr

    assert run("ray", "down", env=env).returncode == 0
    wait_until(lambda: all(is_gone(one) for one in psutil.process_iter() if one.pid not in (1, os.getpid())))
    assert not list(temporary.glob("kvrelay*"))
