"""--logprobs-mode, against transformers' logits and its own processors."""

import asyncio
import random
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvrelay import SamplingParams
from tests.support.cluster import empty_cluster, seeded, tokens_of
from tests.support.models import (
    TRITON,
    load_reference,
    random_prompt,
    save_shards,
    save_tiny_model,
    take_tensors,
)

PROMPT = random_prompt(6) * 4


def settings_of(seed, count):
    rng = random.Random(seed)
    choices = {
        "temperature": [0.3, 0.7, 1.6], "top_k": [1, 5, 40], "top_p": [0.5, 0.95], "min_p": [0.02, 0.3],
        "repetition_penalty": [1.3], "presence_penalty": [0.7], "frequency_penalty": [-0.4, 0.5],
        "logit_bias": [{7: 4.0}], "allowed_token_ids": [range(3, 90)],
    }  # fmt: skip
    return seeded(
        count,
        seed,
        logprobs=3,
        **{name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5},
    )


def processed(logits, known, params):
    ids, scores = torch.tensor([known]), logits[None].clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    scores = RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(ids, scores)
    for token, count in Counter(known[len(PROMPT) :]).items():
        scores[0, token] -= params.presence_penalty + params.frequency_penalty * count
    if params.allowed_token_ids:
        scores[0, [one for one in range(len(logits)) if one not in params.allowed_token_ids]] = -torch.inf
    scores /= params.temperature or 1
    for kind, value in (
        (TopKLogitsWarper, params.top_k),
        (TopPLogitsWarper, params.top_p),
        (MinPLogitsWarper, params.min_p),
    ):
        scores = kind(value)(ids, scores) if value else scores
    return scores[0]


@pytest.mark.parametrize(
    ("mode", "settings", "seeds", "count"),
    [
        ("processed_logprobs", {}, 60, 12),
        ("processed_logprobs", {"speculative": "ngram", "overlap": True}, 30, 24),
        pytest.param(
            "processed_logprobs", TRITON | {"speculative": "ngram"}, 8, 6, marks=pytest.mark.long, id="triton"
        ),
        ("processed_logits", {"kernels": "torch"}, 10, 4),
        ("raw_logits", {}, 4, 4),
    ],
)
async def test_they_are_within_a_ten_thousandth(tiny, mode, settings, seeds, count):
    model, every = load_reference(tiny), [settings_of(seed, count) for seed in range(seeds)]
    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", dtype="float32", **settings)
        client, _ = await cluster.add_router(logprobs_mode=mode)
        replies = await asyncio.gather(*(client.generate(PROMPT, one) for one in every))
        if settings.get("overlap"):
            assert node.scheduler.speculator.accepted
        plain, _ = await cluster.add_router()
        assert await tokens_of(plain, [(PROMPT, every[0])]) == [replies[0].token_ids]
    for params, reply in zip(every, replies, strict=True):
        with torch.no_grad():
            rows = model(torch.tensor([PROMPT + reply.token_ids])).logits[0, len(PROMPT) - 1 :]
        for place, entry in enumerate(reply.logprobs):
            row = (
                rows[place]
                if mode == "raw_logits"
                else processed(rows[place], PROMPT + reply.token_ids[:place], params)
            )
            row = row.log_softmax(0) if mode.endswith("logprobs") else row
            assert len(entry.top) == min(3, row.isfinite().sum())
            for one in (entry, *entry.top):
                assert one.logprob == pytest.approx(float(row[one.token_id]), abs=1e-4)


async def test_a_token_that_cannot_be_drawn_is_a_number_in_json_and_prompts_stay_raw(tiny):
    async with empty_cluster(tiny) as cluster:
        await cluster.add_worker("decode")
        body = {
            "prompt": PROMPT,
            "max_tokens": 1,
            "temperature": 0.5,
            "allowed_token_ids": [5],
            "logprobs": 1,
            "logprob_token_ids": [6],
            "prompt_logprobs": 0,
            "return_tokens_as_token_ids": True,
        }
        choices = []
        for mode in ("processed_logprobs", "raw_logprobs"):
            _, http = await cluster.add_router(logprobs_mode=mode)
            choices += (await http.post("/v1/completions", json=body)).json()["choices"]
    assert choices[0]["logprobs"]["top_logprobs"] == [{"token_id:5": 0, "token_id:6": -9999}]
    assert choices[0]["prompt_logprobs"] == choices[1]["prompt_logprobs"]


async def test_a_top_k_of_one_is_certain_even_where_logits_tie(tmp_path):
    tensors = take_tensors(save_tiny_model(tmp_path))
    tensors["lm_head.weight"][6] = tensors["lm_head.weight"][5]
    save_shards(tmp_path, {"model.safetensors": tensors}, index=None)
    async with empty_cluster(tmp_path) as cluster:
        await cluster.add_worker("decode")
        client, _ = await cluster.add_router(logprobs_mode="processed_logprobs")
        params = SamplingParams(max_tokens=1, top_k=1, logprobs=2, allowed_token_ids=[5, 6])
        [entry] = (await client.generate(PROMPT, params)).logprobs
    assert [(one.token_id, one.logprob) for one in (entry, *entry.top)] == [(5, 0), (5, 0)]
