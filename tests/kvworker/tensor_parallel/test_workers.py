"""Pools of different TP sizes. The models have two KV heads, so at TP size 4 each has a copy."""

import asyncio
import threading

import pytest

from kvtransfer.transfer import TransferError
from tests.support.cluster import seeded, strict_cluster, tokens_of, undisturbed, until
from tests.support.models import (
    ARCHITECTURES,
    DIVISIBLE,
    load_reference,
    random_prompt,
    reference_greedy,
    save_tiny_model,
)
from tests.support.variants import crossed

PROMPTS = [random_prompt(length) for length in (1, 17, 70)]
GREEDY = [(prompt, seeded(12, temperature=0)) for prompt in PROMPTS]
SAMPLED = [
    (prompt, seeded(12, seed, repetition_penalty=1.3, logprobs=2)) for seed, prompt in enumerate(PROMPTS)
]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("dense"), **DIVISIBLE)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("sparse"), **ARCHITECTURES["qwen3-moe"] | DIVISIBLE)


def pools(folder, prefill, decode, **settings):
    return strict_cluster(folder, prefill={"tp_size": prefill}, decode={"tp_size": decode}, **settings)


PAIRS = [(1, 2, "grpc"), (2, 1, "ipc"), (2, 4, "gloo"), (4, 2, "nixl"), (1, 2, "nixl")]


@pytest.mark.parametrize(
    ("pair", "kind"),
    crossed(
        PAIRS,
        ("dense", "sparse"),
        quick=list(zip(PAIRS[:4], ("sparse", "dense", "dense", "sparse"), strict=True)),
    ),
    ids=str,
)
async def test_any_pair_gives_the_tokens_of_transformers_and_a_crowd_changes_none(request, pair, kind):
    folder, (prefill, decode, transport) = request.getfixturevalue(kind), pair
    settings = {"kv_cache_dtype": "float32", "max_num_batched_tokens": 24, "transport": transport}
    async with pools(folder, prefill, decode, **settings) as cluster:
        got, reference = await tokens_of(cluster.client, GREEDY), load_reference(folder)
        assert got == [reference_greedy(reference, prompt, 12) for prompt in PROMPTS]
        each_head = sum(map(len, PROMPTS)) * 2 * 2 * 8 * 4
        assert cluster.decode.state.receiver.bytes_received == each_head * max(2, decode)
        await until(lambda: cluster.prefill.state.kv_bytes_sent == each_head * max(2, decode))

        async def reply(prompt, params, salt):
            result = await cluster.client.generate(prompt, params, cache_salt=salt)
            return result.token_ids, result.logprobs

        alone = [await reply(*one, "alone") for one in SAMPLED]
        assert await asyncio.gather(*(reply(*one, "crowd") for one in SAMPLED)) == alone
        assert cluster.decode.scheduler.prompt_tokens_computed == 0
        assert [row.tensor_parallel_size for row in cluster.routers[0].status().workers] == [prefill, decode]


@pytest.mark.long
async def test_swapping_and_overlap_keep_the_ranks_alike(dense):
    requests = [(random_prompt(20, seed), seeded(90, seed)) for seed in range(4)]
    expected = await undisturbed(dense, requests, tp_size=2)
    async with pools(dense, 2, 2, num_kv_blocks=14, overlap=True, swap_space=0.01) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert cluster.decode.state.tiers.blocks_in > 0


async def test_a_transfer_that_fails_on_a_later_rank_alone_is_not_trusted(dense):
    [expected] = await undisturbed(dense, SAMPLED[2:], tp_size=2)

    async def broken(pieces):
        async for _ in pieces:
            raise TransferError("planted")
        yield

    async with pools(dense, 2, 2) as cluster:
        cluster.decode.follower_transports[0].incoming = broken
        assert await tokens_of(cluster.client, SAMPLED[2:]) == [expected]
        assert cluster.decode.state.load().prompt_tokens_received == 0


async def test_a_later_rank_writes_nothing_once_its_transfer_is_cancelled(dense):
    late, other = (random_prompt(100), seeded(9)), (random_prompt(100, 1), seeded(12))
    [expected] = await undisturbed(dense, [other], tp_size=2)
    is_held, may_go = threading.Event(), threading.Event()

    async def held_past_its_cancellation(pieces):
        async for piece in pieces:
            if not is_held.is_set():
                is_held.set()
                with pytest.raises(asyncio.CancelledError):
                    await asyncio.Event().wait()
                await until(may_go.is_set)
                is_held.clear()
            yield piece

    async with pools(dense, 2, 2, num_kv_blocks=9) as cluster:
        transport = cluster.decode.follower_transports[0]
        transport.incoming = held_past_its_cancellation
        doomed = asyncio.create_task(cluster.client.generate(*late))
        await until(is_held.is_set)
        doomed.cancel()
        await cluster.clean()
        cluster.decode.steps.hold()
        reply = asyncio.create_task(cluster.client.generate(*other))
        await until(lambda: cluster.decode.steps.holding)
        transport.incoming = lambda pieces: pieces
        may_go.set()
        await until(lambda: not is_held.is_set())
        cluster.decode.steps.release()
        assert (await reply).token_ids == expected
