"""How the supervisor restarts workers."""

import asyncio
import json
import os
import shutil
import signal
import sys

import pytest

from kvctl.child import Launch
from kvctl.processes.supervisor import _Cluster
from kvrelay.settings import Settings
from tests.support.cluster import seeded, until
from tests.support.models import save_tiny_model
from tests.support.processes import serving, wait_until

READY = """echo '{"address": "a", "weights_id": "w", "http": "h", "grpc": "g"}'"""


def test_a_restart_that_cannot_spawn_is_retried_and_any_other_error_stops_it(tmp_path, monkeypatch, caplog):
    program = tmp_path / "child"
    monkeypatch.setattr(sys, "executable", str(program))

    def install(first_line):
        program.write_text(f"#!/bin/sh\n{first_line}\nexec cat > /dev/null\n")
        program.chmod(0o700)

    async def run():
        install(READY)
        cluster = _Cluster(Launch(settings=Settings(model="tiny"), folder=tmp_path), ["decode"])
        running = asyncio.create_task(cluster.run())
        await until(lambda: cluster._router)
        program.unlink()
        [worker] = cluster._children - {cluster._router}
        worker.process.kill()
        await until(lambda: "a decode process could not be started" in caplog.text)
        install("echo nonsense")
        with pytest.raises(ExceptionGroup) as raised:
            await running
        assert raised.group_contains(json.JSONDecodeError)
        assert all(child.process.returncode is not None for child in cluster._children)

    asyncio.run(run())


@pytest.mark.long
def test_a_restarted_worker_is_refused_while_the_folder_holds_other_weights(tiny, tmp_path):
    folder, log = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "log"
    flags = "--prefill-workers", 0, "--num-kv-blocks", 16
    with log.open("w") as errors, serving(folder, *flags, stderr=errors) as server:
        expected = server.client.generate("Hi", seeded(12)).token_ids
        save_tiny_model(folder, seed=1)
        os.kill(server.client.status()["workers"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: f"the model in {folder} has changed" in log.read_text(), 120)
        assert server.client.status()["workers"] == []
        shutil.copytree(tiny, folder, dirs_exist_ok=True)
        wait_until(lambda: server.client.status()["workers"], 120)
        assert server.client.generate("Hi", seeded(12)).token_ids == expected
