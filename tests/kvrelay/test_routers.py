"""How the client reaches its routers: by one name for several, and past a proxy."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay import AsyncClient
from tests.support.cluster import empty_cluster
from tests.support.processes import in_namespaces, program


@pytest.mark.long
def test_one_name_for_several_routers(tmp_path):
    """In namespaces that have only loopback, and a hosts file of their own."""
    (hosts := tmp_path / "hosts").write_text("".join(f"127.0.0.{n} routers.test\n" for n in (2, 3, 4)))
    (conf := tmp_path / "host.conf").write_text("multi on\n")
    setup = f"mount --bind {hosts} /etc/hosts && {program('ip')} link set lo up"
    tests = ["pytest", "--noconftest", Path(__file__).with_name("behind_one_name.py")]
    script = f'{setup} && RESOLV_HOST_CONF={conf} exec "$@"'
    command = [*in_namespaces("net", "mount"), "sh", "-c", script, "sh", sys.executable, "-m", *tests]
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
async def test_loopback_goes_past_a_proxy(tiny, monkeypatch, variable):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "no_grpc_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        proxy.setblocking(False)
        async with empty_cluster(tiny) as cluster:
            await cluster.add_router()
            port = cluster.address.rpartition(":")[2]
            for host in ("127.0.0.1", "localhost", "dns:///127.0.0.1", "ipv4:127.0.0.1"):
                async with AsyncClient(f"{host}:{port}") as client:
                    assert (await client.status(timeout=5))["workers"] == []
        with pytest.raises(BlockingIOError):
            proxy.accept()
