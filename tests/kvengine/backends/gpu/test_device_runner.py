"""Buckets, padding, static buffers and overlap: with CUDA graphs on a GPU, and direct calls without."""

from collections import deque

import numpy as np
import pytest
import torch

from kvengine.backends.gpu import attention_trials, autotune
from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.tuning_cache import TuningCache
from kvengine.cache.limits import Limits
from kvengine.plan import GREEDY, Chunk, Draw
from kvengine.platform.device import CPU
from kvengine.runners.buckets import batch_sizes, eager_sizes
from kvengine.sampling.logits_processor import LogitsProcessor
from kvengine.sampling.params import Sampling
from kvengine.sequence import Sequence
from kvengine.speculative.proposers import DraftModelProposer, NgramProposer
from kvengine.speculative.speculator import Speculator
from kvrelay.errors import StartupError
from kvrelay.step_time import StepCost, StepTimes
from kvworker.roles import scheduler_for
from tests.support.cluster import empty_cluster, seeded, strict_cluster, tokens_of, undisturbed
from tests.support.gpu import long_if_interpreted, needs_fp8
from tests.support.kv import poison, read_kv, run_in_chunks
from tests.support.models import (
    ARCHITECTURES,
    FAMILIES,
    HAS_GPU,
    TRITON,
    byte_ids,
    engine_for,
    random_prompt,
    save_tiny_model,
)

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}


def test_buckets_reach_the_limit_and_pad_little():
    assert batch_sizes(1) == [1]
    assert batch_sizes(200) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 200]
    eager = [eager_sizes(Limits(16, 1, 1, most)) for most in (1024, 1025, 5000, 8192)]
    assert eager == [[], [1025], [2048, 4096, 5000], [2048, 4096, 8192]]


@pytest.mark.usefixtures("poisoned_outputs")
@pytest.mark.parametrize(
    "architecture", ["biased-llama", "qwen2", "qwen3-moe", *map(long_if_interpreted, FAMILIES)]
)
def test_logits_match_the_oracle(tmp_path, architecture):
    folder, prompts = (
        save_tiny_model(tmp_path, **(ARCHITECTURES | FAMILIES)[architecture]),
        [random_prompt(30), random_prompt(9)],
    )
    got, expected = (
        run_in_chunks(engine_for(folder, **EXACT, **kind), prompts, 20)[0]
        for kind in (TRITON, {"kernels": "torch"})
    )
    np.testing.assert_allclose(got, expected, atol=5e-4, equal_nan=False)


@needs_fp8
@pytest.mark.usefixtures("poisoned_outputs")
@pytest.mark.long
def test_fp8_activations_give_the_oracles_logits(tmp_path):
    folder = save_tiny_model(
        tmp_path,
        **ARCHITECTURES["qwen3-moe"] | {"num_experts": 4, "num_hidden_layers": 3, "mlp_only_layers": [0, 1]},
    )
    settings, prompts = EXACT | {"quantization": "fp8", "activation_quantization": "fp8"}, [random_prompt(9)]
    got, expected = (
        run_in_chunks(engine_for(folder, **settings | kind), prompts, 20)[0]
        for kind in (TRITON, {"kernels": "torch"})
    )
    # A value near the middle of two codes may take either.
    assert np.median(np.abs(got - expected)) < (0.02 if HAS_GPU else 1e-3) * expected.std()


@pytest.mark.long
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_worker_tunes_its_kernels_once_and_only_as_it_starts(tmp_path, monkeypatch, caplog, deterministic):
    path = tmp_path / "times.json"
    monkeypatch.setattr(TuningCache, "of", lambda *_, **__: TuningCache(path))
    monkeypatch.setattr(TritonBackend, "rates", lambda _: None)
    monkeypatch.setattr(autotune, "_COMPARED_VALUES", 1)
    monkeypatch.setattr(attention_trials, "STREAMS", [(140, 2), (9, 1)])
    monkeypatch.setattr(attention_trials, "PROMPT", [(60, 20)])
    shape = ARCHITECTURES["qwen3-moe"] | {"num_experts": 4, "dtype": torch.float16}
    folder, prompts = save_tiny_model(tmp_path / "model", **shape), [random_prompt(19)]
    settings = TRITON | {"max_num_batched_tokens": 16, "deterministic": deterministic}
    first, times = engine_for(folder, **settings), path.read_bytes()
    second = engine_for(folder, **settings)
    got, expected = (
        run_in_chunks(one, prompts, 7)[0] for one in (second, engine_for(folder, kernels="torch"))
    )
    assert np.median(np.abs(got - expected)) < 0.01 * expected.std()
    assert (path.read_bytes(), second.numerics_id) == (times, first.numerics_id)
    assert not caplog.messages


def prefilled(folder, count, **settings):
    engine = engine_for(folder, **TRITON | settings)
    poison(engine)
    plan = [Chunk(str(i), 0, random_prompt(3 + i), [i + 1], (GREEDY,)) for i in range(count)]
    return engine.runner, engine.runner.launch(plan)


def decode_plan(count, step=0):
    return [Chunk(str(i), 3 + i + step, None, [i + 1], (Draw(1, 0, 1, 0, 0.3),)) for i in range(count)]


def test_a_padded_replay_equals_an_eager_step_and_writes_nothing_else(tiny):
    # Deterministic, since otherwise padding may change how sums are split.
    (replayed, _), (eager, _) = (prefilled(tiny, 3, deterministic=True) for _ in range(2))
    eager._graphs.clear()
    for plan in (decode_plan(3), [*decode_plan(2), Chunk("new", 0, random_prompt(9), [4], (GREEDY,))]):
        assert torch.equal(replayed.forward(plan), eager.forward(plan))
    first_blocks = replayed.cache.geometry.whole(range(5 * 16))
    assert read_kv(replayed.cache, range(5), first_blocks) == read_kv(eager.cache, range(5), first_blocks)


@pytest.mark.long
def test_a_full_replay_equals_an_eager_step(tiny):
    (replayed, _), (eager, _) = (prefilled(tiny, 4) for _ in range(2))
    eager._graphs.clear()
    assert torch.equal(replayed.forward(decode_plan(4)), eager.forward(decode_plan(4)))


def test_steps_launched_before_any_token_is_read_give_the_oracles_tokens(tiny):
    results = []
    for settings in (EXACT, EXACT | {"kernels": "torch", "device": "cpu"}):
        runner, first = prefilled(tiny, 4, **settings)
        # The batch shrinks through the buckets, and its order changes.
        later = [runner.launch(decode_plan(4 - step, step)[:: (-1) ** step]) for step in range(4)]
        results.append([pending() for pending in (first, *later)])
    assert results[0] == results[1]


@pytest.mark.long
def test_a_quantised_step_checks_a_draft_models_drafts_as_the_oracle_does(tiny):
    settings, results = {"speculative": str(tiny), "quantization": "int4", "dtype": "float32"}, []
    prompt, draws = random_prompt(4), tuple(Draw(1, 0, 1, 0, uniform) for uniform in (0.3, 0.6, 0.1))
    for kernels in (TRITON, {"kernels": "torch"}):
        engine = engine_for(tiny, **settings | kernels, kv_cache_dtype="int8")
        engine.runner.launch([Chunk(key, 0, prompt[:3], [block], ()) for block, key in enumerate("ab")])
        drafted = Chunk(
            "a",
            3,
            [prompt[3], 0, 0],
            [0],
            draws,
            num_drafts=2,
            draft_chunk=Chunk("a", 0, prompt, [0], draws[:1]),
        )
        plan = [
            *engine.drafter.fill([drafted], engine.runner)[0],
            Chunk("b", 3, [prompt[3], 0], [1], draws[:2], num_drafts=1),
        ]
        results.append(engine.runner.launch(plan)().tokens)
    assert results[0] == results[1]
    assert [len(tokens) for tokens in results[0]] == [3, 1]


def overlapped(engine, proposer):
    """Two replies, one of them processed, and each step's chunks, with the tokens that they gave."""
    times, speculator = StepTimes(), proposer and Speculator(proposer, 64)
    if speculator:
        times.cost, speculator.draft_times.cost = StepCost(1, 1e-3), StepCost(1e-3, 1e-3)
        speculator.start_from(times)
    scheduler = scheduler_for("decode", engine.limits, speculator)
    processed = Sampling(max_tokens=14, seed=1, grammar="start: /(ab[cd])+/", frequency_penalty=0.2)
    sequences = [
        Sequence("plain", random_prompt(9), 9, Sampling(max_tokens=14, seed=2, temperature=0.3)),
        Sequence("processed", byte_ids("abcabdabc"), 9, processed),
    ]
    sequences[1].processor = LogitsProcessor(
        processed, [], engine.vocab_size, engine.vocabulary.matcher(processed.grammar)
    )
    for one in sequences:
        scheduler.add(one)
    in_flight, steps = deque(), []
    while (plan := scheduler.schedule().plan) or in_flight:
        if plan:
            filled = engine.drafter.fill(plan, engine.runner)[0] if engine.drafter else plan
            in_flight.append((plan, engine.runner.launch(filled)))
        if not plan or len(in_flight) == 2:
            oldest, pending = in_flight.popleft()
            scheduler.apply(sampled := pending())
            steps += [
                (one.key, one.num_drafts, len(one.spare_draws), own)
                for one, own in zip(oldest, sampled.tokens, strict=True)
            ]
    return [one.token_ids for one in sequences], steps


@pytest.mark.parametrize("proposer", [NgramProposer, long_if_interpreted(DraftModelProposer)])
def test_drafts_are_settled_on_the_device_as_on_the_host(tmp_path, proposer):
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    folder, draft = (save_tiny_model(tmp_path / str(one), spread=one, **shape) for one in (0.2, 0.18))
    settings = EXACT | TRITON | {"block_size": 4, "max_num_seqs": 6, "max_num_batched_tokens": 18}
    oracle = settings | {"kernels": "torch", "device": "cpu"}
    drafting = {"speculative": str(draft)} if proposer is DraftModelProposer else {}
    replies, steps = overlapped(engine_for(folder, **settings, **drafting), proposer())
    assert replies == overlapped(engine_for(folder, **oracle), None)[0]
    assert steps == overlapped(engine_for(folder, **oracle, **drafting), proposer())[1]
    behind_drafts = [(drafts, len(tokens) - 1) for _, drafts, spare, tokens in steps if drafts and spare]
    assert any(right for _, right in behind_drafts)
    assert any(right < drafts for drafts, right in behind_drafts)


def test_a_step_uploads_as_much_at_any_context(tiny, monkeypatch):
    runner, uploaded = engine_for(tiny, **TRITON, block_size=2, deterministic=True).runner, []
    runner._graphs = dict.fromkeys(runner._graphs, lambda: None)
    upload, stage = runner._device.upload, runner._inputs.upload
    monkeypatch.setattr(runner._device, "upload", lambda one: uploaded.append(one.numel()) or upload(one))
    monkeypatch.setattr(
        runner._inputs, "upload", lambda own, *more: uploaded.extend(map(np.size, own)) or stage(own, *more)
    )

    def values_sent(context):
        tables = [[row] * (context // 2) for row in range(4)]
        for position in (context - 1, context):
            uploaded.clear()
            runner.forward([Chunk("", position, [0], blocks, (GREEDY,)) for blocks in tables])
            for blocks in tables:
                blocks.append(9)
        return sum(uploaded)

    assert values_sent(8) == values_sent(500) > 0


async def test_a_disaggregated_cluster_gives_the_oracles_tokens(tiny):
    samplers = [{"temperature": 0}, {}, {"top_k": 5, "stop_token_ids": range(60)}]
    samplers += [{"regex": "[a-f]{3}!", "presence_penalty": 2}, {"repetition_penalty": 9, "temperature": 0}]
    requests = [
        (random_prompt(length), seeded(6, **more))
        for length, more in zip((1, 17, 40, 3, 9), samplers, strict=True)
    ]
    expected = await undisturbed(tiny, requests, kernels="torch", **EXACT)
    async with strict_cluster(tiny, **TRITON | EXACT | {"max_num_batched_tokens": 24}) as cluster:
        assert await tokens_of(cluster.client, requests) == expected
        assert cluster.decode.scheduler.prompt_tokens_computed == 0


async def test_scores_are_the_oracles(tiny):
    prompt, params, scores = random_prompt(7), seeded(3, logprobs=2, echo=True, frequency_penalty=1), []
    for settings in (TRITON, {"kernels": "torch"}):
        async with empty_cluster(tiny) as cluster:
            await cluster.add_worker("prefill", **settings | EXACT)
            reply = await (await cluster.add_router())[0].generate(prompt, params)
        entries = reply.prompt_logprobs[1:] + reply.logprobs
        scores.append([(one.token_id, one.logprob) for entry in entries for one in (entry, *entry.top)])
    assert len(scores[0]) == 27
    np.testing.assert_allclose(*scores, atol=1e-3)


@pytest.mark.skipif(HAS_GPU, reason="it pretends to have one")
def test_a_gpu_pool_gets_what_the_measured_peak_leaves(tiny, monkeypatch):
    def peak_bytes(work):
        work()
        return 400 << 20

    monkeypatch.setattr(CPU, "has_own_memory", True)
    monkeypatch.setattr(CPU, "free_and_total_bytes", lambda: (0, 4000 << 20))
    monkeypatch.setattr(CPU, "peak_bytes", peak_bytes)
    settings = TRITON | {"num_kv_blocks": None, "max_num_batched_tokens": 9, "max_num_seqs": 2}
    engine = engine_for(tiny, **settings, gpu_memory_utilization=0.5)
    assert engine.limits.num_blocks == ((2000 - 1536 - 400) << 20) // (16 * 192)
    with pytest.raises(
        StartupError, match=r"GPU memory \(4,000 MiB x 0.4 .* 1,600 MiB; .*raise --gpu-memory-util"
    ):
        engine_for(tiny, **settings, gpu_memory_utilization=0.4)
