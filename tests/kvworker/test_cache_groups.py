"""Models with windows, latents or recurrent state, through a real cluster."""

import asyncio

import pytest

from tests.support.cluster import (
    empty_cluster,
    seeded,
    strict_cluster,
    tokens_of,
    two_workers,
    undisturbed,
    until,
)
from tests.support.kv import poison
from tests.support.models import (
    FAMILIES,
    TRITON,
    load_reference,
    random_prompt,
    reference_greedy,
    save_tiny_model,
)
from tests.support.variants import crossed, long

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
KINDS = ("qwen3.5", "lfm2", "gemma3", "deepseek-v3")
CROWD = [
    (random_prompt(70)[: 70 * (index % 2)] + random_prompt(length), seeded(40, index, top_p=0.9))
    for index, length in enumerate([1, 2, 15, 16, 17, 33, 64, 70])
]
# With so few tokens to choose from, many drafts are right and many are wrong.
REPETITIVE = [(random_prompt(30, seed), seeded(300, seed, allowed_token_ids=[3, 4])) for seed in range(3)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_tiny_model(tmp_path_factory.mktemp(name), **FAMILIES[name]) for name in KINDS}


@pytest.fixture(scope="module")
async def alone(folders):
    return {name: await undisturbed(folder, CROWD, **EXACT) for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("family", "kernels"),
    crossed(FAMILIES, ("cpu", "torch"), quick=[(one, "cpu") for one in FAMILIES]),
)
async def test_greedy_tokens_through_the_split_are_those_of_transformers(tmp_path, family, kernels):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    reference, prompts = load_reference(folder), [random_prompt(length) for length in (1, 17, 90)]
    expected = [reference_greedy(reference, prompt, 20) for prompt in prompts]
    async with strict_cluster(folder, kernels=kernels, max_num_batched_tokens=32, **EXACT) as cluster:
        for node in cluster.nodes:
            poison(node.engine)
        for is_cached in (False, True):
            replies = await asyncio.gather(
                *(cluster.client.generate(one, seeded(20, temperature=0)) for one in prompts)
            )
            assert [reply.token_ids for reply in replies] == expected
            assert (replies[2].usage.cached_tokens >= 48) == is_cached
        assert cluster.decode.scheduler.prompt_tokens_computed == 0
        assert cluster.decode.scheduler.tokens_generated == 2 * 3 * 19


@pytest.mark.parametrize(
    ("kind", "chunk", "placement"),
    crossed(
        KINDS,
        (1, 7, 512),
        ("strict", "colocated"),
        quick=[(kind, 7, "strict") for kind in KINDS],
    ),
)
async def test_in_a_crowd_with_any_chunk_size_and_a_cold_or_warm_cache(
    folders, alone, kind, chunk, placement
):
    settings = {"max_num_batched_tokens": chunk, "overlap": chunk < 512, "num_kv_blocks": 256}
    async with two_workers(folders[kind], placement=placement, **settings, **EXACT) as cluster:
        for _ in range(3):  # The second finds where prompts part, and the third goes on from there.
            assert await tokens_of(cluster.client, CROWD) == alone[kind]
        assert sum(node.reused.total() for node in cluster.nodes)


@pytest.mark.parametrize(
    ("kind", "swap_space"), crossed(KINDS, (0, 0.01), quick=[(kind, 0.01) for kind in KINDS[::2]])
)
async def test_through_preemption(folders, kind, swap_space):
    requests = [(random_prompt(50, seed), seeded(120, seed)) for seed in range(6)]
    expected = await undisturbed(folders[kind], requests, **EXACT)
    settings = {"num_kv_blocks": 18, "overlap": True, "swap_space": swap_space}
    async with two_workers(folders[kind], placement="colocated", **settings, **EXACT) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert sum(node.scheduler.preemptions for node in cluster.nodes)
        assert any(node.state.tiers.blocks_in for node in cluster.nodes) == bool(swap_space)


@pytest.mark.parametrize("kind", [*KINDS[::2], *map(long, KINDS[1::2])])
async def test_through_speculation_a_drain_and_a_kill(folders, kind):
    expected = await undisturbed(folders[kind], REPETITIVE, **EXACT)
    settings = {"speculative": "ngram", "overlap": True, "num_kv_blocks": 256} | EXACT
    async with empty_cluster(folders[kind]) as cluster:
        await cluster.add_worker("prefill", **settings)
        first = await cluster.add_worker("decode", **settings)
        client, _ = await cluster.add_router(placement="strict")
        first.steps.hold(lambda plan: first.scheduler.tokens_generated > 60 and not first.scheduler.held)
        replies = asyncio.create_task(tokens_of(client, REPETITIVE))
        await until(lambda: first.steps.holding)
        second = await cluster.add_worker("decode", **settings)
        await cluster.frontend[0].wait_for_workers(3)
        second.steps.hold(lambda plan: second.scheduler.tokens_generated > 80)
        first.worker.drain()
        await until(lambda: len(second.scheduler.held) == len(first.scheduler.running))
        first.steps.pause = 0.02  # So that it cannot finish them before their KV has moved.
        first.steps.release()
        await until(lambda: second.steps.holding)
        assert second.scheduler.prompt_tokens_computed == 0
        speculator = second.scheduler.speculator
        assert 0 < speculator.accepted < speculator.num_drafts
        await second.crash()
        assert await replies == expected
        await cluster.clean()


@pytest.mark.parametrize(
    ("family", "sizes"),
    crossed(
        FAMILIES,
        ((2, 1), (1, 2)),
        quick=[("qwen3-next", (2, 1)), ("gpt-oss", (1, 2)), ("deepseek-v3", (2, 1))],
    ),
)
async def test_between_unequal_tensor_parallel_sizes(tmp_path, family, sizes):
    folder, prompt = save_tiny_model(tmp_path, **FAMILIES[family]), random_prompt(50)
    prefill, decode = ({"tp_size": size} for size in sizes)
    async with strict_cluster(
        folder, prefill=prefill, decode=decode, speculative="ngram", **EXACT
    ) as cluster:
        [got] = await tokens_of(cluster.client, [(prompt, seeded(30, temperature=0))])
        assert got == reference_greedy(load_reference(folder), prompt, 30)
        assert cluster.decode.scheduler.prompt_tokens_computed == 0


@pytest.mark.parametrize("kind", [long(kind) for kind in KINDS])
async def test_the_triton_back_end_drafts_and_hands_off(folders, kind):
    requests = [(random_prompt(50), seeded(24, 0, allowed_token_ids=[3, 4])), (random_prompt(3), seeded(8))]
    expected = await undisturbed(folders[kind], requests, kernels="torch", **EXACT)
    async with strict_cluster(folders[kind], speculative="ngram", **TRITON, **EXACT) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert (
            await cluster.client.generate(requests[0][0], seeded(1, 0, allowed_token_ids=[3, 4]))
        ).token_ids == expected[0][:1]
        speculator = cluster.decode.scheduler.speculator
        assert 0 < speculator.accepted < speculator.num_drafts


@pytest.mark.parametrize("drops_thinking", [False, True])
@pytest.mark.parametrize("kind", ["qwen3.5", "gemma3"])
async def test_a_next_turn_recomputes_little_of_what_it_shares(tmp_path, kind, drops_thinking):
    folder = save_tiny_model(tmp_path, **FAMILIES[kind], max_position_embeddings=4096)
    async with empty_cluster(folder) as cluster:
        await cluster.add_worker("decode", num_kv_blocks=512, **EXACT)
        client, _ = await cluster.add_router()
        history, opening, shared = random_prompt(700), random_prompt(8), 0
        for turn in range(3):
            reply = await client.generate(history + opening, seeded(430 + turn))
            assert shared - reply.usage.cached_tokens <= 256
            kept = reply.token_ids[-50:] if drops_thinking else opening + reply.token_ids
            shared = len(history) + len(kept) * (not drops_thinking)
            history += kept + random_prompt(40 + turn)


@pytest.mark.parametrize("kind", ["qwen3.5", "gemma3"])
async def test_after_a_hand_off_the_next_turn_goes_where_its_state_or_window_is(tmp_path, kind):
    folder = save_tiny_model(tmp_path, **FAMILIES[kind], max_position_embeddings=4096)
    async with empty_cluster(folder) as cluster:
        for role in ("prefill", "decode"):
            await cluster.add_worker(role, num_kv_blocks=512, **EXACT)
        strict, _ = await cluster.add_router(placement="strict")
        adaptive, _ = await cluster.add_router()
        history = random_prompt(1100)
        reply = await strict.generate(history + random_prompt(8), seeded(40))
        await cluster.clean()
        reply = await adaptive.generate(history + reply.token_ids[-20:] + random_prompt(40), seeded(2))
        assert len(history) - reply.usage.cached_tokens <= 48
        assert all(one.bounded_blocks_total for one in cluster.routers[1].status().workers)
