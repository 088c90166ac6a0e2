import asyncio
import json
import re
import threading

import jsonschema
import pytest

from kvengine.sampling.logits_processor import LogitsProcessor
from kvrelay import InvalidRequestError, SamplingParams
from kvrelay.vocabulary import Vocabulary
from tests.support.apis import ask, each_way, refusal_of
from tests.support.cluster import seeded, strict_cluster, tokens_of, two_workers, undisturbed, until
from tests.support.models import byte_ids, random_prompt
from tests.support.variants import long

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": SHORT, "age": {"type": "integer", "minimum": -5, "maximum": 130}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["é", 1.5, None, {"a": [True]}]}, "minItems": 1, "maxItems": 4},
    {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}-\\d{3}$"}, {"type": "string", "format": "date"}]},
    {
        "$defs": {
            "node": {
                "type": "object",
                "properties": {"v": {"type": "boolean"}, "next": {"$ref": "#/$defs/node"}},
                "required": ["v"],
                "additionalProperties": False,
            }
        },
        "$ref": "#/$defs/node",
    },
]
NO_BLANKS = dict.fromkeys(byte_ids(" \n\t"), -3)


@pytest.fixture(scope="module")
async def cluster(tiny):
    async with strict_cluster(tiny, num_kv_blocks=256) as cluster:
        yield cluster


async def test_200_seeded_replies_validate(cluster):
    for schema in SCHEMAS:
        params = SamplingParams(json_schema=schema, n=50, seed=1, temperature=2, logit_bias=NO_BLANKS)
        replies = await cluster.client.generate_many(["Hello"], params)
        assert [reply.finish_reason for reply in replies] == ["stop"] * 50
        assert len({reply.text for reply in replies}) > 10
        for reply in replies:
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())


@each_way
async def test_each_kind_of_constraint(cluster, way):
    assert re.fullmatch(r"[0-9]{3}/é+", (await ask(cluster, way, "a", regex=r"\d{3}/é{1,4}", seed=1)).text)
    int64 = {"type": "integer", "minimum": 2**53 - 1, "maximum": 2**63 - 1}
    assert int((await ask(cluster, way, "a", json_schema=int64)).text) >= 2**53 - 1
    choices = ['a "b"', "/\n\\", "🦊"]
    assert (await ask(cluster, way, "a", choice=choices, ignore_eos=True, min_tokens=99)).text in choices
    closing = {byte_ids("}")[0]: 100} | NO_BLANKS
    assert json.loads((await ask(cluster, way, "a", json_object=True, logit_bias=closing)).text) == {}


@pytest.mark.parametrize("overlap", [long(False), True])
async def test_steered_tokens_are_the_same_through_hand_off_and_preemption(tiny, overlap):
    processings = [
        {"regex": "[a-z]{40}[0-9]{20}", "frequency_penalty": 1},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "logit_bias": {7: 3}},
        {"json_schema": {"type": "string", "minLength": 99}, "repetition_penalty": 2},
    ]
    requests = [(random_prompt(20, i), seeded(70, i, **more)) for i, more in enumerate(processings * 2)]
    expected = await undisturbed(tiny, requests)
    for placement in ("strict", "colocated"):
        async with two_workers(tiny, placement=placement, num_kv_blocks=9, overlap=overlap) as cluster:
            cluster.decode.steps.hold()
            replies = asyncio.create_task(tokens_of(cluster.client, requests))
            await until(lambda: cluster.decode.state.load().running + cluster.decode.state.load().waiting > 1)
            cluster.decode.steps.release()
            assert await replies == expected
            assert cluster.decode.scheduler.preemptions


@pytest.mark.parametrize("place", ["prefill", "decode"])
async def test_a_slow_compile_stalls_no_other_stream(cluster, monkeypatch, place):
    vocabulary = getattr(cluster, place).engine.vocabulary
    began, may_end = threading.Event(), threading.Event()

    def held(grammar):
        if "slow" in grammar:
            began.set()
            assert may_end.wait(60)
        return Vocabulary.matcher(vocabulary, grammar)

    monkeypatch.setattr(vocabulary, "matcher", held)
    slow = asyncio.create_task(ask(cluster, "grpc", random_prompt(300), choice=["slow"]))
    try:
        await until(began.is_set)
        assert (await ask(cluster, "grpc", "a", choice=["quick"])).text == "quick"
        assert not slow.done()
    finally:
        may_end.set()
    assert (await slow).text == "slow"


async def test_a_grammar_that_would_never_compile_stalls_no_other_and_is_tried_once(cluster):
    check = cluster.routers[0].grammar_check
    assert (await ask(cluster, "grpc", "a", choice=["known"])).text == "known"
    endless = [asyncio.create_task(refusal_of(cluster, "grpc", "a", regex="b?" * 99_999)) for _ in range(9)]
    known = len(check._verdicts)
    await until(lambda: len(check._verdicts) > known)
    assert (await ask(cluster, "grpc", "a", choice=["new"])).text == "new"
    assert set(await asyncio.gather(*endless)) == {
        "regex: too complex: compiling it passes the limit of 2 s or 128 MiB"
    }
    assert len(check._verdicts) == known + 2


async def test_a_grammar_that_fails_on_the_way_is_an_error_and_no_stop(cluster, monkeypatch):
    advance = LogitsProcessor.advance

    def failing(processor, token_ids):
        advance(processor, token_ids if len(processor.generated) < 3 else byte_ids("b"))

    monkeypatch.setattr(LogitsProcessor, "advance", failing)
    with pytest.raises(InvalidRequestError, match=r"^regex: .*doesn't satisfy the grammar"):
        await ask(cluster, "grpc stream", "a", regex="a{9}")
    await cluster.clean()


async def test_the_longest_chain_of_references_does_not_overflow_the_stack(cluster):
    chain = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(4990)} | {"4990": {"const": 1}}
    reply = await ask(cluster, "grpc", "a", json_schema={"$defs": chain, "$ref": "#/$defs/0"})
    assert reply.text == "1"
