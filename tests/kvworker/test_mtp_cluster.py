"""A checkpoint's own head drafts well on whichever worker decodes, and changes no token."""

import asyncio

import pytest
import torch

from tests.support.cluster import empty_cluster, seeded, strict_cluster, tokens_of, undisturbed, until
from tests.support.models import TRITON, random_prompt
from tests.support.mtp import DraftLog, ReferenceHead, save_model_with_head
from tests.support.variants import long

SORTS = [
    {"temperature": 0},
    {"temperature": 0.6, "top_k": 3},
    {"regex": "(ab[cd]){9}!", "ignore_eos": False},
    {"temperature": 0, "frequency_penalty": 0.3, "stop_token_ids": range(5)},
]
CROWD = [(random_prompt(3 + 13 * index), seeded(40, index, **SORTS[index % 4])) for index in range(5)]


@pytest.fixture(scope="module", params=["qwen3.5", long("deepseek-v3")])
def model(request, tmp_path_factory):
    return save_model_with_head(tmp_path_factory.mktemp("mtp"), request.param)


@pytest.fixture(scope="module")
async def alone(model):
    return await undisturbed(model, CROWD)


def assert_drafts_were_right_and_wrong(node):
    """A head that guessed would be right in one round of 261."""
    load = node.state.load()
    assert load.drafts_verified / 3 < load.guesses_accepted < load.tokens_guessed


@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(1, 1), (1, 2), long(2, 1)])
async def test_a_decode_worker_drafts_from_the_kv_that_it_was_sent(model, prefill_ranks, decode_ranks):
    prompt, reference = random_prompt(37), ReferenceHead(model)
    prefill = {"decode_speculative": "mtp", "tp_size": prefill_ranks}  # It does not draft itself.
    decode = {"speculative": "mtp", "tp_size": decode_ranks, "overlap": True, "max_num_seqs": 4}
    async with strict_cluster(model, prefill=prefill, decode=decode) as cluster:
        log = DraftLog(cluster.decode.engine)
        tokens = prompt + (await cluster.client.generate(prompt, seeded(24, temperature=0.7))).token_ids
    assert cluster.decode.scheduler.prompt_tokens_computed == 0
    assert_drafts_were_right_and_wrong(cluster.decode)
    for _, position, draft_ids, logits, _ in log.rounds():
        expected = reference.logits(tokens[: position + 1], draft_ids, start=len(prompt))
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("overlap", [False, long(True)])
async def test_it_changes_no_token_cold_or_cached(model, alone, overlap):
    async with strict_cluster(model, speculative="mtp", overlap=overlap) as cluster:
        assert await tokens_of(cluster.client, CROWD) == alone
        assert await tokens_of(cluster.client, CROWD) == alone
    assert cluster.prefill.reused.total() > 0
    assert_drafts_were_right_and_wrong(cluster.decode)


@pytest.mark.long
async def test_nor_among_tensor_parallel_ranks(model):
    expected = await undisturbed(model, CROWD[1:3], tp_size=2)
    async with strict_cluster(model, speculative="mtp", tp_size=2, max_num_seqs=8) as cluster:
        assert await tokens_of(cluster.client, CROWD[1:3]) == expected
    assert cluster.decode.state.load().guesses_accepted > 0


@pytest.mark.long
@pytest.mark.timeout(900)  # Triton's interpreter takes minutes.
async def test_nor_among_ranks_that_overlap_their_steps_in_16_bits(tmp_path):
    model = save_model_with_head(tmp_path, "qwen3.5")
    settings = TRITON | {"tp_size": 2, "dtype": "float16", "deterministic": True, "max_num_batched_tokens": 4}
    requests = [(random_prompt(3), seeded(10, temperature=0))]
    async with empty_cluster(model) as cluster:
        node = await cluster.add_worker("decode", speculative="mtp", **settings)
        client, _ = await cluster.add_router()
        tokens = await tokens_of(client, requests)
    assert tokens == await undisturbed(model, requests, **settings)
    assert node.state.load().guesses_accepted > 0


@pytest.mark.parametrize(("family", "swap_space"), [long("qwen3.5", 0), ("deepseek-v3", 0.01)])
async def test_nor_through_preemption(tmp_path, family, swap_space):
    model = save_model_with_head(tmp_path, family)
    requests = [(random_prompt(50, seed), seeded(100, temperature=0)) for seed in range(3)]
    expected = await undisturbed(model, requests)
    async with strict_cluster(model, speculative="mtp", num_kv_blocks=18, swap_space=swap_space) as cluster:
        cluster.decode.steps.hold()
        replies = asyncio.ensure_future(tokens_of(cluster.client, requests))
        await until(lambda: cluster.decode.scheduler.active == 3)
        cluster.decode.steps.release()
        assert await replies == expected
    assert cluster.decode.scheduler.preemptions > 0
    assert bool(cluster.decode.state.tiers.blocks_in) == bool(swap_space)
    assert_drafts_were_right_and_wrong(cluster.decode)


@pytest.mark.parametrize(("ending", "there"), [long("drain", "mtp"), ("crash", "none")])
async def test_nor_when_quantised_streams_move_to_a_worker_with_or_without_it(model, ending, there):
    settings = {"quantization": "int8", "kv_cache_dtype": "int8"}
    expected = await undisturbed(model, CROWD, **settings)
    async with strict_cluster(model, speculative="mtp", **settings) as cluster:
        cluster.decode.steps.hold(lambda plan: any(chunk.num_drafts for chunk in plan))
        replies = asyncio.ensure_future(tokens_of(cluster.client, CROWD))
        await until(lambda: cluster.decode.steps.holding)
        destination = await cluster.add_worker("decode", speculative=there, **settings)
        await until(lambda: len(cluster.routers[0].status().workers) == 3)
        if ending == "crash":
            await cluster.prefill.crash()
            await cluster.decode.crash()
        else:
            cluster.decode.worker.drain()
            cluster.decode.steps.pause = 0.05
            cluster.decode.steps.release()
        assert await replies == expected
    if there == "mtp":
        assert destination.state.receiver.bytes_received > 0
        assert_drafts_were_right_and_wrong(destination)
    else:
        assert destination.scheduler.tokens_generated > 0
