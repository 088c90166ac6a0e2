"""Workers of several processes, as `kvrelay serve` starts them."""

import os
import signal

import psutil
import pytest

from tests.support.cluster import seeded
from tests.support.models import ARCHITECTURES, DIVISIBLE, save_tiny_model
from tests.support.processes import PACED, is_gone, serving, wait_until


@pytest.mark.long
def test_a_killed_or_frozen_rank_takes_its_worker_out_and_loses_no_request(tmp_path):
    config = ARCHITECTURES["mixtral"] | DIVISIBLE | {"max_position_embeddings": 4096}
    flags = ["--tensor-parallel-size", 2, "--num-kv-blocks", 256, "--threads-per-worker", 1]
    with serving(
        save_tiny_model(tmp_path, **config), "--placement", "strict", *flags, env=os.environ | PACED
    ) as server:
        client, params = server.client, seeded(60)
        assert len(server.children) == 5
        expected = client.generate("Hi", params).token_ids

        def rows():
            return {row["role"]: row for row in client.status()["workers"]}

        for failovers, fault in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
            first = psutil.Process(rows()["decode"]["pid"])
            [second], got = first.children(), []
            for part in client.stream("Hi", params):
                if len(got) < 5 <= len(got) + len(part.token_ids):
                    second.send_signal(fault)
                got += part.token_ids
            assert (got, client.status()["failovers"]) == (expected, failovers)
            wait_until(lambda pair=(first, second): all(map(is_gone, pair)), 2)
            wait_until(lambda: not any(row["kv_blocks_used"] for row in rows().values()), 2)
            if fault == signal.SIGKILL:
                wait_until(lambda: len(rows()) == 2, 120)
        left = psutil.Process(server.process.pid).children(recursive=True)
        psutil.Process(rows()["prefill"]["pid"]).children()[0].suspend()
        server.process.kill()
    wait_until(lambda: all(map(is_gone, left)), 60)
