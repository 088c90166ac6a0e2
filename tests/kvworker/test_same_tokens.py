"""Output depends on the prompt, the parameters and the seed, and on nothing else."""

import pytest

from tests.support.cluster import seeded, strict_cluster, tokens_of, two_workers, undisturbed
from tests.support.models import (
    ARCHITECTURES,
    load_reference,
    random_prompt,
    reference_greedy,
    save_tiny_model,
)
from tests.support.variants import crossed, long

SAMPLERS = [{}, {"temperature": 0}, {"top_k": 7}, {"top_p": 0.8, "temperature": 1.4}, {"min_p": 0.05}]
CROWD = [
    (random_prompt(40)[: 40 * (index % 2)] + random_prompt(length), seeded(40, index, **SAMPLERS[index % 5]))
    for index, length in enumerate([1, 2, 15, 16, 17, 31, 32, 33, 50, 64, 70, 5])
] + [(random_prompt(9), seeded(40, seed, stop_token_ids=range(20))) for seed in range(4)]


@pytest.fixture(scope="module")
async def alone(tiny):
    return await undisturbed(tiny, CROWD)


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_greedy_tokens_through_the_split_are_those_of_transformers(tmp_path, architecture, kernels):
    folder = save_tiny_model(tmp_path, **ARCHITECTURES[architecture])
    reference, prompts = load_reference(folder), [random_prompt(length) for length in (1, 17, 90)]
    async with strict_cluster(
        folder, kernels=kernels, kv_cache_dtype="float32", max_num_batched_tokens=32
    ) as cluster:
        got = await tokens_of(cluster.client, [(prompt, seeded(30, temperature=0)) for prompt in prompts])
        assert got == [reference_greedy(reference, prompt, 30) for prompt in prompts]
        assert cluster.decode.scheduler.prompt_tokens_computed == 0
        assert cluster.decode.scheduler.tokens_generated == 3 * 29


@pytest.mark.parametrize(
    ("chunk", "placement", "overlap"),
    crossed(
        (1, 7, 512),
        ("strict", "colocated", "adaptive"),
        (False, True),
        quick=[
            (1, "strict", True),
            (7, "strict", False),
            (7, "colocated", True),
            (7, "adaptive", False),
            (512, "strict", True),
            (512, "colocated", False),
            (512, "adaptive", True),
        ],
    ),
)
async def test_in_a_crowd_with_any_chunk_size_and_a_cold_or_warm_cache(
    tiny, alone, placement, chunk, overlap
):
    settings = {"max_num_batched_tokens": chunk, "overlap": overlap, "num_kv_blocks": 256}
    async with two_workers(tiny, placement=placement, **settings) as cluster:
        assert await tokens_of(cluster.client, CROWD) == alone
        assert await tokens_of(cluster.client, CROWD) == alone
        if placement != "adaptive":  # Whose choices follow this machine's speed.
            assert (await cluster.client.generate(*CROWD[9])).usage.cached_tokens > 0
            assert all(node.scheduler.tokens_generated for node in cluster.nodes)
            assert (cluster.decode.state.receiver.bytes_received > 0) == (placement == "strict")


@pytest.mark.parametrize(
    ("placement", "overlap"),
    [("strict", True), ("colocated", False), long("strict", False), long("colocated", True)],
)
async def test_through_preemption(tiny, placement, overlap):
    requests = [(random_prompt(20, seed), seeded(150, seed)) for seed in range(10)]
    expected = await undisturbed(tiny, requests)
    async with two_workers(tiny, placement=placement, num_kv_blocks=14, overlap=overlap) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert cluster.decode.scheduler.preemptions > 0
        assert (cluster.decode.scheduler.prompt_tokens_computed == 0) == (placement == "strict")


@pytest.mark.parametrize(("placement", "overlap"), [("strict", False), ("colocated", True)])
async def test_through_swapping(tiny, placement, overlap):
    requests = [(random_prompt(20, seed), seeded(150, seed)) for seed in range(6)]
    expected = await undisturbed(tiny, requests)
    settings = {"num_kv_blocks": 14, "overlap": overlap, "swap_space": 0.01}
    async with two_workers(tiny, placement=placement, **settings) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert sum(worker.kv_blocks_swapped_in for worker in cluster.routers[0].status().workers) > 0


@pytest.mark.parametrize("transport", ["ipc", "gloo"])
async def test_on_the_other_transports(tiny, alone, transport):
    async with strict_cluster(tiny, transport=transport, max_num_batched_tokens=24) as cluster:
        assert await tokens_of(cluster.client, CROWD) == alone
        assert cluster.decode.transport.in_use == transport


async def test_seeds_differ_and_a_drawn_seed_repeats_its_reply(tiny):
    async with strict_cluster(tiny) as cluster:
        first, second = [await cluster.client.generate("Hi", seeded(30, None)) for _ in range(2)]
        assert first.token_ids != second.token_ids
        assert await cluster.client.generate("Hi", seeded(30, first.seed)) == first
