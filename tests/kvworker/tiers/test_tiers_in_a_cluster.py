"""Cached KV gives the same tokens from any tier or peer, and whatever goes wrong costs only a recompute."""

import asyncio
import errno
import os
import shutil
import threading

import pytest

from kvengine.cache.manager import PEER
from kvrelay.blocks import DISK, HOST
from kvworker.tiers import store
from prefill_worker import loading
from router.dispatch import reuse
from tests.support.cluster import empty_cluster, seeded, strict_cluster, undisturbed, until
from tests.support.kv import poison
from tests.support.models import DIVISIBLE, FAMILIES, TRITON, random_prompt, save_tiny_model
from tests.support.variants import long

PROMPTS = [random_prompt(150, seed) for seed in range(4)]
REQUESTS = [(prompt, seeded(8, seed)) for seed, prompt in enumerate(PROMPTS)]
SMALL = {"num_kv_blocks": 16, "max_num_seqs": 2, "max_num_batched_tokens": 32}
KINDS = [
    ("llama", {"kv_cache_dtype": "int8", "overlap": True}),
    ("qwen3.5", {}),
    ("gemma3", {}),
    long("deepseek-v3", {}),
    long("lfm2", {"overlap": True}),
    long("llama", {"tp_size": 2}),
    long("llama", {"kernels": "torch"}),
    long("llama", TRITON),
]


@pytest.fixture(autouse=True)
def always_fetch(monkeypatch):
    """A tiny model computes a prompt in less time than a message takes."""
    monkeypatch.setattr(reuse, "_FETCH_SECONDS", -60)


@pytest.fixture(scope="module")
async def expected(tiny):
    return await undisturbed(tiny, REQUESTS)


async def in_turn(client, requests=REQUESTS, **options):
    """The tokens of each, and the least that any found cached."""
    replies = [await client.generate(*request, **options) for request in requests]
    return [one.token_ids for one in replies], min(one.usage.cached_tokens for one in replies)


async def drain(node):
    node.worker.drain()
    await node.running
    await node.server.stop(None)


def on_disk(path):
    return SMALL | {"kv_disk_path": path, "kv_disk_space": 0.1, "swap_space": 0.01}


async def filled_disk(folder, path):
    async with empty_cluster(folder) as cluster:
        node = await cluster.add_worker("decode", **on_disk(path))
        await in_turn((await cluster.add_router())[0])
        await drain(node)


@pytest.mark.parametrize(("family", "settings"), KINDS, ids=str)
async def test_from_host_memory_from_disk_after_a_restart_and_from_a_peers_tiers(tmp_path, family, settings):
    folder = save_tiny_model(tmp_path / "model", **FAMILIES.get(family, DIVISIBLE))
    tokens, settings = await undisturbed(folder, REQUESTS, **SMALL | settings), on_disk(tmp_path) | settings
    async with empty_cluster(folder) as cluster:
        first = await cluster.add_worker("decode", **settings)
        client, _ = await cluster.add_router(placement="strict")
        assert await in_turn(client) == (tokens, 0)
        again, cached = await in_turn(client)
        assert (again, cached >= 112) == (tokens, True)
        assert first.reused[HOST] >= 2 * cached
        await drain(first)

        second = await cluster.add_worker("decode", **settings)
        poison(second.engine)
        await until(lambda: any(one.cached for one in cluster.routers[0]._dispatcher.workers.samples))
        assert await in_turn(client, REQUESTS[:2]) == (tokens[:2], 144)
        assert second.reused[DISK] == 2 * 144

        prefill = await cluster.add_worker("prefill", **settings)
        poison(prefill.engine)
        await until(lambda: cluster.routers[0].worker_count == 2)
        assert await in_turn(client) == (tokens, 144)
        assert prefill.reused[PEER] == 4 * 144
        await cluster.clean()


async def test_under_strict_the_next_turn_computes_none_of_the_last_reply(tiny):
    async with strict_cluster(tiny) as cluster:
        history = PROMPTS[0] + (await cluster.client.generate(PROMPTS[0], seeded(100))).token_ids
        await cluster.clean()
        reply = await cluster.client.generate(*(turn := (history + PROMPTS[1][:9], seeded(8))))
        assert (reply.usage.cached_tokens, cluster.prefill.reused[PEER]) == (240, 96)
        assert [reply.token_ids] == await undisturbed(tiny, [turn])


async def test_kv_from_other_kernels_serves_no_later_prompt(tiny, expected):
    async with strict_cluster(tiny, prefill={"kernels": "torch"}) as cluster:
        await in_turn(cluster.client)
        assert cluster.decode.state.receiver.tokens_received
        await drain(cluster.prefill)
        before = cluster.decode.scheduler.prompt_tokens_computed
        assert await in_turn(cluster.client) == (expected, 0)
        assert cluster.decode.scheduler.prompt_tokens_computed - before == 4 * 150


async def test_a_draining_worker_hands_its_prefixes_on(tiny, expected):
    async with empty_cluster(tiny) as cluster:
        first = await cluster.add_worker("decode", num_kv_blocks=128)
        client, _ = await cluster.add_router()
        await in_turn(client)
        second = await cluster.add_worker("decode")
        await cluster.frontend[0].wait_for_workers(2)
        await drain(first)
        assert await in_turn(client) == (expected, 144)
        assert second.scheduler.prompt_tokens_computed == 4 * 6


@pytest.mark.parametrize("mishap", ["dies", "hangs", "evicts", "cancel"])
async def test_a_peer_that_fails_in_mid_fetch_costs_a_recompute(tiny, expected, mishap, monkeypatch):
    monkeypatch.setattr(loading, "_PATIENCE_SECONDS", 0.5 if mishap == "hangs" else 60)
    async with empty_cluster(tiny) as cluster:
        peer, is_held, go_on = await cluster.add_worker("decode"), asyncio.Event(), asyncio.Event()
        client, _ = await cluster.add_router(placement="strict")
        await in_turn(client)

        async def held(loads):
            async for load in loads:
                is_held.set()
                await go_on.wait()
                yield load

        peer.transport.outgoing, prefill = held, await cluster.add_worker("prefill")
        await cluster.frontend[0].wait_for_workers(2)
        reply = asyncio.create_task(in_turn(client, REQUESTS[:1]))
        await is_held.wait()
        if mishap == "cancel":
            reply.cancel()
        elif mishap == "hangs":
            assert await reply == (expected[:1], 0)
        else:
            await peer.crash() if mishap == "dies" else peer.state.tiers.forget_cache()
            go_on.set()
            assert await reply == (expected[:1], 0)
        await cluster.clean()
        assert not prefill.reused[PEER]


async def test_no_tenant_finds_anothers_blocks_on_the_disk(tiny, tmp_path, expected):
    await filled_disk(tiny, tmp_path)
    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", **on_disk(tmp_path))
        client, http = await cluster.add_router()
        assert await in_turn(client, cache_salt="another") == (expected, 0)
        assert node.reused.total() == node.state.tiers.blocks_in == 0
        assert (await in_turn(client))[1] == 144
        (await http.post("/reset_prefix_cache")).raise_for_status()
        await until(lambda: not any(one.stat().st_size for one in tmp_path.glob("*/0/*")))


def damage(path, patch):
    [blocks] = path.glob("*/0/*.blocks")
    blocks.write_bytes(bytes(byte ^ (index % 999 == 0) for index, byte in enumerate(blocks.read_bytes())))


def halve(path, patch):
    [blocks] = path.glob("*/0/*.blocks")
    os.truncate(blocks, blocks.stat().st_size // 2)


def refuse(call, number):
    def raising(*_, **__):
        raise OSError(number, os.strerror(number))

    return lambda path, patch: patch.setattr(os, call, raising)


def hang(path, patch):
    patch.setattr(store, "_LEAST_READ_SECONDS", 0.05)
    patch.setattr(os, "preadv", lambda *_: threading.Event().wait(1))


def replace_by_a_file(path, patch):
    shutil.rmtree(path)
    path.touch()


@pytest.mark.parametrize(
    ("spoil", "logged"),
    [
        (damage, "is damaged"),
        (halve, "is damaged"),
        (refuse("preadv", errno.EIO), "cannot read KV under --kv-disk-path"),
        (refuse("pwritev", errno.ENOSPC), "No space left"),
        (refuse("chmod", errno.EROFS), "going on without --kv-disk-path"),
        (hang, "too slow"),
        (replace_by_a_file, "is not a folder"),
    ],
)
async def test_a_bad_disk_costs_a_recompute_and_a_log_line(tiny, tmp_path, expected, caplog, spoil, logged):
    await filled_disk(tiny, path := tmp_path / "disk")
    with pytest.MonkeyPatch.context() as patch:
        spoil(path, patch)
        async with empty_cluster(tiny) as cluster:
            node = await cluster.add_worker("decode", **on_disk(path))
            client, _ = await cluster.add_router()
            for salt in ("", "new"):
                assert (await in_turn(client, cache_salt=salt))[0] == expected
            await drain(node)
    assert logged in caplog.text
