"""LoRA adapters in a cluster."""

import asyncio
import shutil
import threading

import pytest

from kvengine.models.loader.adapters import AdapterFiles
from kvrelay import AbortedError, ForbiddenError, InvalidRequestError, UnknownModelError
from kvrelay.calls import ResumableStream, generate_request
from kvrelay.v1 import inference_pb2 as pb
from tests.support.adapters import load_with_peft, save_adapter
from tests.support.cluster import empty_cluster, seeded, strict_cluster, two_workers, until
from tests.support.models import (
    ARCHITECTURES,
    DIVISIBLE,
    load_reference,
    random_prompt,
    reference_greedy,
    save_tiny_model,
)
from tests.support.variants import long

NAMES = ["a", "b", "c"]
LORA = {"enable_lora": True}
PROMPT, LONG = random_prompt(40), seeded(60)


def save_adapters(base, root):
    for seed, name in enumerate(NAMES):
        save_adapter(base, root / name, seed=seed, r=4 + 6 * seed)
    return root


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    return save_adapters(tiny, tmp_path_factory.mktemp("adapters"))


def listed(root, **more):
    return {"lora_modules": {name: str(root / name) for name in NAMES}, "lora_root": root, **more}


@pytest.fixture(scope="module")
async def alone(tiny, root):
    """The tokens of each model, with nothing else running."""
    async with empty_cluster(tiny) as cluster:
        await cluster.add_worker("decode", **LORA)
        client, _ = await cluster.add_router(**listed(root))
        tokens = {name: (await client.generate(PROMPT, LONG, model=name)).token_ids for name in ["", *NAMES]}
    assert len({*map(tuple, tokens.values())}) == len(tokens)
    return tokens


async def tokens(client, model, **options):
    return (await client.generate(PROMPT, LONG, model=model, **options)).token_ids


async def each_at_once(client, names):
    return await asyncio.gather(*(tokens(client, name) for name in names))


@pytest.mark.parametrize("has_experts", [False, long(True)])
async def test_greedy_tokens_are_pefts_in_one_batch_cold_and_cached(tiny, root, tmp_path, has_experts):
    if has_experts:
        tiny, root = save_tiny_model(tmp_path / "base", **ARCHITECTURES["qwen3-moe"]), tmp_path
        save_adapters(tiny, root)
    models = {"": load_reference(tiny)} | {name: load_with_peft(tiny, root / name) for name in NAMES}
    expected = [reference_greedy(model, PROMPT, 24) for model in models.values()]
    settings = {"dtype": "float32", "enable_moe_lora": has_experts, **LORA}
    async with strict_cluster(tiny, router=listed(root), **settings) as cluster:
        widest, cluster.decode.steps.pause = set(), 0.01
        cluster.decode.steps.hold(lambda plan: widest.add(len({one.lora_slot for one in plan})))
        for cached in (0, 32):
            replies = await asyncio.gather(
                *(cluster.client.generate(PROMPT, seeded(24, temperature=0), model=name) for name in models)
            )
            assert [one.token_ids for one in replies] == expected
            assert {one.usage.cached_tokens for one in replies} == {cached}
        assert max(widest) == len(models)
        assert cluster.decode.state.receiver.tokens_received


@pytest.mark.parametrize(
    ("placement", "more"),
    [
        ("strict", {"max_loras": 1, "max_cpu_loras": 1}),
        ("adaptive", {"max_loras": 2, "num_kv_blocks": 16, "overlap": True, "speculative": "ngram"}),
        long("adaptive", {"max_loras": 1, "max_num_seqs": 3, "swap_space": 0.01, "num_kv_blocks": 12}),
    ],
)
async def test_tokens_are_the_same_when_adapters_take_turns_in_few_slots(tiny, root, alone, placement, more):
    async with two_workers(tiny, placement=placement, router=listed(root), **LORA, **more) as cluster:
        assert await each_at_once(cluster.client, names := [*alone] * 3) == [alone[one] for one in names]


@pytest.mark.parametrize("end", ["drain", "kill"])
async def test_tokens_are_the_same_when_a_worker_leaves(tiny, root, alone, end):
    async with strict_cluster(tiny, router=listed(root), max_loras=3, **LORA) as cluster:
        cluster.decode.steps.pause = 0.02
        replies = asyncio.ensure_future(each_at_once(cluster.client, alone))
        await until(lambda: sum(len(one) > 45 for one in cluster.decode.scheduler.running.values()) == 4)
        await (
            cluster.client.drain(cluster.decode.worker.info.id) if end == "drain" else cluster.decode.crash()
        )
        assert await replies == [*alone.values()]
        assert (await cluster.client.status())["migrations" if end == "drain" else "failovers"]


async def test_every_rank_loads_it(tmp_path):
    base = save_tiny_model(tmp_path / "base", **DIVISIBLE)
    expected = reference_greedy(load_with_peft(base, save_adapter(base, tmp_path / "a")), PROMPT, 8)
    async with empty_cluster(base) as cluster:
        await cluster.add_worker("decode", tp_size=2, dtype="float32", **LORA)
        client, _ = await cluster.add_router(lora_root=tmp_path)
        await client.load_lora_adapter("a", "a")
        shutil.rmtree(tmp_path / "a")
        assert (await client.generate(PROMPT, seeded(8, temperature=0), model="a")).token_ids == expected


async def test_one_loaded_through_a_router_is_served_through_others_by_a_later_worker(tiny, root, alone):
    async with empty_cluster(tiny) as cluster:
        early = await cluster.add_worker("decode", **LORA)
        (first, http), (second, _) = [await cluster.add_router(lora_root=root) for _ in range(2)]
        answer = await http.post("/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": "b"})
        assert answer.status_code == 200
        assert (await second.model_info()).adapters == ["new"]
        await cluster.add_worker("decode", **LORA)
        await until(lambda: all(one.worker_count == 2 for one in cluster.routers))
        await early.crash()
        cluster.nodes.remove(early)
        third, _ = await cluster.add_router()
        assert await tokens(second, "new") == await tokens(third, "new") == alone["b"]
        await second.unload_lora_adapter("new")
        for client in (first, third):
            with pytest.raises(UnknownModelError):
                await tokens(client, "new")


async def test_a_replaced_adapter_serves_no_stale_kv_and_its_streams_keep_their_version(
    tiny, root, alone, tmp_path
):
    async with strict_cluster(tiny, router={"lora_root": tmp_path}, **LORA) as cluster:
        client, (other, _) = cluster.client, await cluster.add_router()
        await client.load_lora_adapter("x", shutil.copytree(root / "a", tmp_path / "x"))
        cluster.decode.steps.hold(lambda plan: plan[0].position > 50)
        stream = ResumableStream(generate_request(pb.GenerateStreamRequest, [PROMPT], LONG, {"model": "x"}))
        call = client._routers.stub(client._routers.in_turn()[0]).GenerateStream(stream.request)
        begun = stream.take((await call.read()).completion).token_ids
        in_flight = asyncio.ensure_future(tokens(client, "x"))
        await until(lambda: cluster.decode.steps.holding and len(cluster.decode.scheduler.running) == 2)
        shutil.copytree(root / "b", tmp_path / "x", dirs_exist_ok=True)
        with pytest.raises(InvalidRequestError, match="already been loaded"):
            await client.load_lora_adapter("x", "x")
        await client.load_lora_adapter("x", "x", load_inplace=True)
        call.cancel()
        await cluster.decode.crash()
        assert await in_flight == alone["a"]
        reply = await other.generate(PROMPT, LONG, model="x")
        assert (reply.token_ids, reply.usage.cached_tokens) == (alone["b"], 0)
        stub = other._routers.stub(other._routers.in_turn()[0])
        rest = [
            one async for part in stub.GenerateStream(stream.request) for one in part.completion.token_ids
        ]
        assert begun + rest == alone["a"]
        stream.request.model = ""
        with pytest.raises(Exception, match="began on another model"):
            await stub.GenerateStream(stream.request).read()


async def test_files_that_change_behind_a_name_are_never_served(tiny, root, alone, tmp_path):
    async with empty_cluster(tiny) as cluster:
        first = await cluster.add_worker("decode", **LORA)
        client, _ = await cluster.add_router(lora_root=tmp_path, placement="strict")
        await client.load_lora_adapter("x", shutil.copytree(root / "a", tmp_path / "x"))
        shutil.copytree(root / "b", tmp_path / "x", dirs_exist_ok=True)
        await cluster.add_worker("prefill", **LORA)
        await until(lambda: cluster.routers[0].worker_count == 2)
        assert await tokens(client, "x") == alone["a"]  # From the worker that has kept it.
        await first.crash()
        with pytest.raises(AbortedError, match="has changed since it was loaded"):
            await tokens(client, "x")
        assert await tokens(client, "") == alone[""]
        await cluster.clean()


async def test_a_draining_worker_keeps_a_stream_whose_adapter_no_other_can_load(tiny, root, alone, tmp_path):
    async with empty_cluster(tiny) as cluster:
        first = await cluster.add_worker("decode", **LORA)
        client, _ = await cluster.add_router(**listed(root, lora_root=tmp_path))
        await client.load_lora_adapter("x", shutil.copytree(root / "a", tmp_path / "x"))
        shutil.rmtree(tmp_path / "x")
        first.steps.hold(lambda plan: plan[0].position > 45)
        kept = asyncio.ensure_future(tokens(client, "x"))
        await until(lambda: first.steps.holding)
        second = await cluster.add_worker("decode", max_loras=1, **LORA)
        await until(lambda: cluster.routers[0].worker_count == 2)
        second.steps.hold()
        first.worker.drain()
        await until(lambda: cluster.routers[0].worker_count == 1)
        busy = asyncio.ensure_future(tokens(client, "b"))
        await until(lambda: second.steps.holding)
        [job] = [one for one in cluster.routers[0]._dispatcher.jobs.values() if one.origin]
        await until(lambda: job.lacking_adapter)
        first.steps.release()
        second.steps.release()
        assert [await kept, await busy] == [alone["a"], alone["b"]]


async def test_routers_agree_on_a_listed_adapter_whose_files_have_changed(tiny, root, alone, tmp_path):
    modules = {"x": str(shutil.copytree(root / "a", tmp_path / "x"))}
    async with empty_cluster(tiny) as cluster:
        await cluster.add_worker("decode", **LORA)
        first, _ = await cluster.add_router(lora_modules=modules)
        assert await tokens(first, "x") == alone["a"]
        shutil.copytree(root / "b", tmp_path / "x", dirs_exist_ok=True)
        second, _ = await cluster.add_router(lora_modules=modules)
        await cluster.routers[1].adapters._checking_all
        assert await tokens(first, "x") == await tokens(second, "x") == alone["b"]


async def test_a_slow_load_stalls_no_other_request(tiny, root, alone, monkeypatch):
    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", **LORA)
        client, http = await cluster.add_router(**listed(root))
        await until(lambda: all(cluster.routers[0].adapters._served.values()))
        assert await tokens(client, "a") == alone["a"]
        may_read, read = threading.Event(), AdapterFiles.read
        monkeypatch.setattr(AdapterFiles, "read", lambda *given: may_read.wait() and read(*given))
        slow = asyncio.ensure_future(tokens(client, "b"))
        try:
            await until(lambda: node.scheduler.running)
            assert await each_at_once(client, ["", "a"]) == [alone[""], alone["a"]]
            await until(lambda: len(node.scheduler.running) == 1)
            labels = 'max_lora="8",running_lora_adapters="",waiting_lora_adapters="b"'
            await until(lambda: not next(iter(cluster.routers[0]._dispatcher.workers)).load.adapters_running)
            assert f"vllm:lora_requests_info{{{labels}}}" in (await http.get("/metrics")).text
        finally:
            may_read.set()
        assert await slow == alone["b"]


async def test_a_worker_that_has_it_is_preferred_and_one_without_lora_is_never_asked(tiny, root):
    async with empty_cluster(tiny) as cluster:
        nodes = [await cluster.add_worker("decode", enable_lora=bool(index)) for index in range(3)]
        client, _ = await cluster.add_router(placement="colocated", **listed(root))
        for turn in range(6):
            await client.generate([turn], seeded(32), model="a")
        assert sorted(one.scheduler.tokens_generated for one in nodes) == [0, 0, 6 * 32]
        assert not nodes[0].scheduler.tokens_generated


async def test_every_api_takes_the_name_and_a_key_sees_only_its_own(tiny, root):
    keys = ["k1 admin", "k2 team lora=a lora=c*", "k3 lora="]
    async with strict_cluster(tiny, router=listed(root, api_key=keys), **LORA) as cluster:

        def call(key, path, **body):
            headers = {"authorization": f"Bearer {key}"}
            return cluster.http.request("POST" if body else "GET", path, json=body or None, headers=headers)

        messages = [{"role": "user", "content": "Hi"}]
        for path, body in {
            "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
            "/v1/chat/completions": {"messages": messages, "max_tokens": 2},
            "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
            "/v1/messages": {"messages": messages, "max_tokens": 2},
        }.items():
            assert (await call("k2", path, model="a", **body)).json()["model"] == "a"
            refused = await call("k2", path, model="b", **body)
            assert refused.status_code == 404
            assert "'tiny', 'a', 'c' are" in refused.text
        for key, names in {"k1": NAMES, "k2": ["a", "c"], "k3": []}.items():
            models = (await call(key, "/v1/models")).json()["data"]
            assert [(one["id"], one.get("parent")) for one in models] == [
                ("tiny", None),
                *((one, "tiny") for one in names),
            ]
        assert (await call("k2", "/v1/unload_lora_adapter", lora_name="a")).status_code == 403
        for name, path, cause in [
            ("tiny", "a", "own name"),
            ("x,y", "a", "a name has"),
            ("x", str(tiny), "outside"),
        ]:
            answer = await call("k1", "/v1/load_lora_adapter", lora_name=name, lora_path=path)
            assert (answer.status_code, cause in answer.text) == (400, True)
        assert (await call("k1", "/v1/unload_lora_adapter", lora_name="x")).status_code == 404


async def test_nothing_is_loaded_unless_it_is_allowed_and_every_worker_takes_it(tiny, root):
    async with strict_cluster(tiny, decode={"max_lora_rank": 8}, **LORA) as cluster:
        with pytest.raises(ForbiddenError, match="--lora-root"):
            await cluster.client.load_lora_adapter("x", root / "a")
        client, _ = await cluster.add_router(lora_root=root)
        with pytest.raises(InvalidRequestError, match="has rank 10, above --max-lora-rank 8"):
            await client.load_lora_adapter("x", "b")
        assert not (await client.model_info()).adapters
