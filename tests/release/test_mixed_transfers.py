"""KV crosses between the last release and today's code, both ways, by each backend that they share."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from tests.release.test_mixed_cluster import LAST_RELEASE, ROOT
from tests.support.cluster import until
from tests.support.processes import started
from tests.support.transports import TOKENS, Peer, slots_in_use

# It prints its address and digest, and then its digest after each pull that it is told to make.
RELEASED = f"""
import asyncio, sys
from dataclasses import replace
from kvbench.transports import *

async def main(backend):
    settings = Settings(model="smollm2-135m", device="cpu")
    with model_folder(settings.model) as folder:
        pool = Pool(settings, spec_of(read_config(folder)), {TOKENS})
    pool.fill(7)
    network = Network(settings)
    server, local = network.server(), Endpoint(pool.store.device, "127.0.0.1", network)
    transport = Transport(server, local, backend)
    transport.offer(lambda want, size: pool.send(replace(want, kv_id=""), size))
    address = network.bind(server, "127.0.0.1", 0, "")
    await server.start()
    print(address, pool.digest(), flush=True)
    while source := await asyncio.to_thread(input):
        await pool.pull(transport, source)
        print(pool.digest(), flush=True)

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.long
@pytest.mark.parametrize("backend", ["grpc", "ipc", "gloo", "auto"])
async def test_kv_crosses_both_ways_and_an_old_receiver_keeps_no_slot(tmp_path, backend):
    archive = await asyncio.to_thread(subprocess.check_output, ["git", "archive", LAST_RELEASE], cwd=ROOT)
    await asyncio.to_thread(subprocess.run, ["tar", "x", "-C", tmp_path], input=archive, check=True)
    async with AsyncExitStack() as stack:
        command = sys.executable, "-c", RELEASED, backend
        old = stack.enter_context(started(*command, cwd=tmp_path, stdin=subprocess.PIPE))
        address, digest = (await asyncio.to_thread(old.stdout.readline)).split()
        new = await Peer().start(stack, backend, 1)
        # The two versions' benchmarks name a shape differently.
        new.source = lambda want, size: new.pool.send(replace(want, kv_id=""), size)
        await new.pool.pull(new.transport, address)
        assert new.pool.digest() == digest

        new.pool.fill(2)
        print(new.address, file=old.stdin, flush=True)
        assert (await asyncio.to_thread(old.stdout.readline)).strip() == new.pool.digest() != digest
        await until(lambda: not slots_in_use(new.local))
