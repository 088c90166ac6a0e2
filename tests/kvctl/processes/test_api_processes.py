"""A router of several API processes, as `kvrelay serve` runs it."""

import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay import Client
from tests.support.cluster import seeded
from tests.support.processes import PACED, is_gone, run, serving, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux spreads connections")

FLAGS = ("--api-server-count", 2, "--prefill-workers", 0, "--load-format", "dummy", "--kernels", "torch")
KEYS = ("--api-key", "a alice", "--api-key", "b bob", "--tenant-limit", "bob concurrent=1")
LONG = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with serving(tiny, *FLAGS, *KEYS, env=os.environ | PACED) as served:
        yield served


def api_processes(cluster):
    [router] = [
        one for one in psutil.Process(cluster.process.pid).children() if one.cmdline()[-1] == "router"
    ]
    return [one for one in router.children() if not is_gone(one) and one.cmdline()[-1:] == ["router"]]


def has_client(process, port, peer_port=None):
    return any(
        one.laddr.port == port and one.raddr and peer_port in (None, one.raddr.port)
        for one in process.net_connections()
    )


def is_non_blocking(process, port):
    listener = next(one for one in process.net_connections() if one.laddr.port == port and not one.raddr)
    flags = Path(f"/proc/{process.pid}/fdinfo/{listener.fd}").read_text().split("flags:")[1].split()[0]
    return int(flags, 8) & os.O_NONBLOCK


def client_of(process, cluster, stack, key="a"):
    """Its one connection is to that process."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        http = httpx.Client(base_url=cluster.url, headers={"x-api-key": key}, timeout=60, trust_env=False)
        _, own_port = http.get("/live").extensions["network_stream"].get_extra_info("client_addr")
        if has_client(process, urlsplit(cluster.url).port, own_port):
            return stack.enter_context(closing(http))
        http.close()
    pytest.fail("that process took no connection")


def total(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def test_limits_status_and_metrics_are_those_of_one_router(cluster):
    with ExitStack() as stack:
        first, second = (client_of(one, cluster, stack, "b") for one in api_processes(cluster))
        before = total(first, "vllm:generation_tokens_total")
        for http in (first, second):
            assert http.post("/v1/completions", json=LONG | {"max_tokens": 3}).status_code == 200
            wait_until(lambda: not first.get("/load").json()["server_load"])
        assert [total(http, "vllm:generation_tokens_total") - before for http in (first, second)] == [6, 6]
        with first.stream("POST", "/v1/completions", json=LONG):
            assert "1 concurrent" in second.post("/v1/completions", json=LONG).text
            wait_until(lambda: second.get("/status").json()["requests"] == 1)
            wait_until(lambda: total(second, "vllm:num_requests_running") == 1)
        wait_until(lambda: second.post("/v1/completions", json=LONG | {"max_tokens": 1}).status_code == 200)


def test_no_other_router_can_share_its_grpc_port(cluster, tiny):
    result = run("serve", tiny, *FLAGS, "--port", 0, "--grpc-port", cluster.address.rpartition(":")[2])
    assert "change --grpc-port" in result.stderr


def test_a_killed_process_ends_only_its_own_http_streams_and_is_replaced(cluster):
    port = int(cluster.address.rpartition(":")[2])
    with ExitStack() as stack, Client(cluster.address, api_key="a") as client:
        resuming = client.stream("Hi", seeded(120))
        tokens = next(resuming).token_ids
        victim, survivor = sorted(api_processes(cluster), key=lambda one: not has_client(one, port))
        lost, kept = client_of(victim, cluster, stack, "b"), client_of(survivor, cluster, stack)
        lost, kept = (
            stack.enter_context(http.stream("POST", "/v1/completions", json=LONG)) for http in (lost, kept)
        )
        watcher = client_of(survivor, cluster, stack, "b")
        counted = total(watcher, "vllm:generation_tokens_total")
        victim.kill()
        with pytest.raises(httpx.TransportError):
            lost.read()
        assert total(watcher, "vllm:generation_tokens_total") >= counted
        tokens += [token for part in resuming for token in part.token_ids]
        assert tokens == client.generate("Hi", seeded(120)).token_ids
        assert b'"finish_reason":"length"' in kept.read()
        wait_until(lambda: len(api_processes(cluster)) == 2)
        [new] = set(api_processes(cluster)) - {survivor}
        # Its start must never leave the survivor waiting in `accept`.
        while not any(one.laddr.port == port and one.status == "LISTEN" for one in new.net_connections()):
            assert is_non_blocking(survivor, urlsplit(cluster.url).port)
        assert is_non_blocking(survivor, urlsplit(cluster.url).port)
        # The lost stream no longer counts against its tenant.
        assert (
            client_of(new, cluster, stack, "b")
            .post("/v1/completions", json=LONG | {"max_tokens": 1})
            .is_success
        )


@pytest.mark.long
def test_a_stuck_process_is_replaced(cluster):
    stuck, _ = api_processes(cluster)
    stuck.suspend()
    wait_until(lambda: is_gone(stuck) and len(api_processes(cluster)) == 2, 90)


def test_sigterm_drains_them_all_and_leaves_none(cluster):
    with ExitStack() as stack:
        processes = api_processes(cluster)
        busy, idle = (client_of(one, cluster, stack) for one in processes)
        # A request that is never finished keeps the router up until it has been looked at.
        holder = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port)))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: a\r\nContent-Length: 9\r\n\r\n"
        wait_until(lambda: not idle.get("/load").json()["server_load"])
        holder.sendall(head.encode())
        wait_until(lambda: idle.get("/load").json()["server_load"])
        with busy.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 20}) as stream:
            cluster.process.send_signal(signal.SIGTERM)
            wait_until(lambda: idle.get("/health").status_code == 503)
            assert b'"finish_reason":"length"' in stream.read()
    assert cluster.process.wait(30) == 0
    assert all(map(is_gone, processes))
