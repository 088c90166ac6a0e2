"""`kvrelay serve` and the client commands, as real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from kvrelay import AbortedError, UnavailableError
from kvrelay.rpc import listening_socket
from tests.support.cluster import seeded
from tests.support.models import save_tiny_model
from tests.support.processes import (
    FREE_PORTS,
    KVRELAY,
    PACED,
    in_namespaces,
    is_gone,
    program,
    run,
    serving,
    started,
    wait_until,
)
from tests.support.variants import long


@pytest.fixture(scope="module")
def server(tiny):
    command = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *KVRELAY]
    with serving(tiny, "--served-model-name", "tiny", command=command) as server:
        yield server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model whose replies can outlast any test."""
    return save_tiny_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=1_000_000)


def test_router_and_workers_are_separate_processes_and_the_router_has_no_torch(server):
    workers = {worker["pid"] for worker in server.client.status()["workers"]}
    [router] = [child for child in server.children if child.pid not in workers]
    assert len(workers) == 2
    if hasattr(router, "memory_maps"):
        assert not any("libtorch" in mapping.path for mapping in router.memory_maps())


def test_generate_prints_the_reply(server):
    expected = server.client.generate("Hi", seeded(12, 5, top_k=20)).text
    flags = ["--max-tokens", 12, "--seed", 5, "--top-k", 20, "--ignore-eos", "--address", server.address]
    for result in (run("generate", "Hi", *flags), run("generate", "-", *flags, stdin="Hi")):
        assert (result.returncode, result.stdout) == (0, f"{expected}\n")


def test_chat_keeps_the_conversation_past_a_refused_message(server):
    history, params = [], seeded(6, 5, ignore_eos=False)
    for question in ("one", "two"):
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": server.client.generate(history, params).text})
    env = {"KVRELAY_ADDRESS": server.address}
    result = run(
        "chat", "--max-tokens", 6, "--seed", 5, stdin=f"one\n{'x' * 600}\ntwo\n/clear\none\n", env=env
    )
    assert result.stdout == f"{history[1]['content']}\n{history[3]['content']}\n{history[1]['content']}\n"
    assert "maximum context length is 512" in result.stderr


def test_status_lists_the_workers(server):
    workers = json.loads(run("status", "--json", "--address", server.address).stdout)["workers"]
    table = run("status", "--address", server.address).stdout
    assert [worker["id"] for worker in workers] == [line.split()[0] for line in table.splitlines()[2:]]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 0), long(signal.SIGKILL, -9)])
def test_stopping_the_parent_leaves_no_orphan_and_no_hanging_client(endless, stop, status):
    with serving(endless, "--decode-workers", 0) as server:
        stream = server.client.stream("Hi", seeded(None))
        next(stream)
        server.process.send_signal(stop)
        assert server.process.wait() == status
        wait_until(lambda: all(map(is_gone, server.children)))
        with pytest.raises(UnavailableError):
            list(stream)


def test_a_parent_killed_during_start_up_leaves_no_orphan(tiny):
    with psutil.Popen([*KVRELAY, "serve", str(tiny), *FREE_PORTS]) as parent:
        wait_until(lambda: len(parent.children()) == 3)
        children = parent.children()
        parent.kill()
    wait_until(lambda: all(map(is_gone, children)))


def test_streams_outlive_a_kill_a_drain_and_sigterm(endless):
    with serving(endless, "--placement", "strict", env=os.environ | PACED) as server:
        client, params = server.client, seeded(150)
        prefill, decode = client.status()["workers"]
        expected = client.generate("Hi", params).token_ids

        def stream_through(event):
            stream = client.stream("Hi", params)
            parts = [next(stream), next(stream)]
            event()
            assert [token for part in (*parts, *stream) for token in part.token_ids] == expected

        def kill_both():
            for worker in (prefill, decode):
                os.kill(worker["pid"], signal.SIGKILL)

        stream_through(kill_both)
        wait_until(lambda: len(client.status()["workers"]) == 2, 120)
        _, successor = client.status()["workers"]
        assert (successor["role"], successor["id"] != decode["id"]) == ("decode", True)
        stream_through(lambda: client.drain(successor["id"]))
        assert "there is no" in run("drain", successor["id"], "--address", server.address).stderr

        children = psutil.Process(server.process.pid).children()
        stream_through(server.process.terminate)
        assert (server.process.wait(), len(children)) == (0, 2)
        assert all(map(is_gone, children))


@pytest.mark.long
def test_a_ready_worker_that_dies_while_another_loads_ends_the_start(tiny):
    def kinds_of(children):
        with suppress(psutil.NoSuchProcess):  # The check of the model's files comes and goes.
            return [child.cmdline()[-1:] for child in children]

    with started(*KVRELAY, "serve", tiny, *FREE_PORTS, stderr=subprocess.PIPE) as parent:
        children = psutil.Process(parent.pid).children
        wait_until(lambda: kinds_of(children()) == [["router"], ["prefill"], ["decode"]], 60)
        _, prefill, decode = children()
        decode.suspend()
        wait_until(lambda: any(c.status == psutil.CONN_LISTEN for c in prefill.net_connections()), 120)
        prefill.kill()
        assert parent.wait(20) == 1
        assert f"error: the prefill process {prefill.pid} was killed by signal 9" in parent.stderr.read()
        assert is_gone(decode)


def test_the_router_may_hold_more_connections_than_the_shell_allowed(server):
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
        assert server.http.get("/health").status_code == 200


@pytest.mark.long
def test_draining_the_last_worker_under_a_stream_says_so_and_stops_without_a_second_wait(endless):
    with serving(endless, "--decode-workers", 0, "--drain-seconds", 1) as server:
        stream = server.client.stream("Hi", seeded(None))
        next(stream)
        [worker] = server.client.status()["workers"]
        with pytest.raises(AbortedError, match="no other worker can run"):
            server.client.drain(worker["id"])
        with pytest.raises(UnavailableError, match="was ready within 0 s"):
            list(stream)
        assert server.process.wait() == 0


def test_a_router_beyond_loopback_says_where_its_key_is_and_needs_it(tiny, tmp_path):
    """In a namespace whose only address is loopback's. All its processes end with the script."""
    script = f"""
        {program("ip")} link set lo up
        "$@" router {tiny} --host 0.0.0.0 --redis-url redis://127.0.0.1:1 > {tmp_path}/out &
        read -r banner < {tmp_path}/out
        ! "$@" status && "$@" status --api-key "$(cat {tmp_path}/kvrelay/api-key)"
    """
    os.mkfifo(tmp_path / "out")
    command = [*in_namespaces("net", "pid"), "--kill-child", "sh", "-c", script, "sh", *KVRELAY]
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
    assert result.returncode == 0, result.stderr
    assert f"clients need the API key in {tmp_path}/kvrelay/api-key" in result.stderr
    assert "error: an API key is needed" in result.stderr


def test_a_misspelt_tenant_stops_the_start_before_the_model_is_looked_for():
    for command in ("serve", "router"):
        result = run(command, "/no/model", "--api-key", "k alice", "--tenant-limit", "alcie concurrent=1")
        assert result.returncode == 1
        assert result.stderr.startswith("error: --tenant-limit names 'alcie'")


def test_ctrl_c_ends_a_router_with_a_status_that_is_not_a_drains(tiny):
    with listening_socket("127.0.0.1", 0, "") as closed:
        redis_url = f"redis://127.0.0.1:{closed.getsockname()[1]}"
    command = [*KVRELAY, "router", str(tiny), *FREE_PORTS, "--redis-url", redis_url]
    with started(*command, "--cluster-token", "token") as router:
        assert router.stdout.readline().startswith("Routing")
        router.send_signal(signal.SIGINT)
        assert router.wait(20) == 130


def test_the_tests_processes_hear_ctrl_c_even_if_the_tests_were_started_in_the_background():
    child = "import signal; assert signal.getsignal(signal.SIGINT) != signal.SIG_IGN"
    parent = "import subprocess, sys, tests.support.processes; subprocess.run(sys.argv[1:], check=True)"
    command = [sys.executable, "-c", parent, sys.executable, "-c", child]
    subprocess.run(["sh", "-c", '"$@" & wait $!', "sh", *command], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, long(signal.SIGTERM)])
def test_stopping_saves_a_cache_that_never_filled(tiny, tmp_path, stop):
    with serving(tiny, "--prefill-workers", 0, "--kv-disk-path", tmp_path, "--swap-space", 0.01) as server:
        server.client.generate([5] * 100, seeded(1))
        server.process.send_signal(stop)
        assert server.process.wait(20) == 0
    assert [one.stat().st_size for one in tmp_path.glob("*/0/*.index")] == [6 * 40]
