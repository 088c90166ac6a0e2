"""New weights in place, sleep and waking, in a cluster."""

import asyncio
import shutil

import pytest
import torch

from kvrelay import AbortedError, ForbiddenError, InvalidRequestError, UnavailableError
from tests.support.adapters import save_adapter
from tests.support.cluster import empty_cluster, seeded, strict_cluster, until
from tests.support.models import (
    DIVISIBLE,
    FAMILIES,
    TRITON,
    edit_json,
    random_prompt,
    save_shards,
    save_tiny_model,
    take_tensors,
)
from tests.support.variants import long

PROMPT, PARAMS = random_prompt(40), seeded(24, logprobs=0)
ADMIN = {"enable_sleep_mode": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    save_tiny_model(root / "new", seed=1)
    return root


async def ask(client, params=PARAMS, **options):
    reply = await client.generate(PROMPT, params, **options)
    return reply.system_fingerprint, reply.token_ids, [one.logprob for one in reply.logprobs]


async def fresh(folder, params=PARAMS, **settings):
    async with empty_cluster(folder) as cluster:
        await cluster.add_worker("decode", **settings)
        return await ask((await cluster.add_router())[0], params)


@pytest.fixture(scope="module")
async def replies(tiny, root):
    """Of fresh servers, before and after."""
    old, new = await fresh(tiny), await fresh(root / "new")
    assert old[1] != new[1]
    return old, new


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (DIVISIBLE, {"tp_size": 2, "quantization": "int8"}),
        pytest.param({}, TRITON, id="triton"),
        *(long(FAMILIES[name], {}) for name in FAMILIES),
        long(FAMILIES["deepseek-v3"], {"kernels": "torch"}),
        *(
            pytest.param(FAMILIES[name], TRITON | more, marks=pytest.mark.long, id=f"triton-{name}")
            for name, more in [
                ("deepseek-v3", {}),
                ("gpt-oss", {"quantization": "fp8"}),
                ("qwen3.5", {"speculative": "ngram"}),
            ]
        ),
    ],
)
async def test_an_updated_worker_is_a_fresh_one_to_the_bit_also_after_a_sleep(tmp_path, config, settings):
    old, new = (save_tiny_model(tmp_path / str(seed), seed=seed, **config) for seed in range(2))
    tensors = [take_tensors(shutil.copytree(old, tmp_path / "spare")), take_tensors(new)]
    # It is a constant of the architecture, which an update may not change.
    scalars = {name: one for name, one in tensors[0].items() if name.endswith("layer_scalar")}
    save_shards(new, {"model.safetensors": tensors[1] | scalars}, index=None)
    params = seeded(3, logprobs=0)
    settings = settings | {"deterministic": True}
    expected = await fresh(new, params, **settings)
    async with empty_cluster(old) as cluster:
        node = await cluster.add_worker("decode", **settings)
        client, _ = await cluster.add_router(weight_update_root=tmp_path, **ADMIN)
        await ask(client, params)
        graphs = getattr(node.engine.runner, "_graphs", None)
        assert expected[0].startswith(await client.update_weights_from_disk(new) + "-")
        assert await ask(client, params) == expected
        assert getattr(node.engine.runner, "_graphs", None) is graphs
        await client.sleep()
        if graphs:
            offloading = node.engine.backend._offloading
            storages = [one.untyped_storage() for one in offloading.weights + offloading.pools]
            assert not any(one.nbytes() for one in storages if one.resizable())
            assert not storages[0].nbytes()
        await client.wake_up()
        assert await ask(client, params) == expected


async def test_streams_finish_on_the_old_weights_even_through_a_kill_while_new_requests_wait(
    tiny, root, replies
):
    async with strict_cluster(tiny, router={"weight_update_root": root}) as cluster:
        other, _ = await cluster.add_router(placement="strict")
        cluster.decode.steps.hold(lambda plan: plan[0].position > 45)
        in_flight = asyncio.ensure_future(ask(other))
        await until(lambda: cluster.decode.steps.holding)
        update = asyncio.ensure_future(
            cluster.http.post("/update_weights_from_disk", json={"model_path": "new"})
        )
        await until(
            lambda: all(one.is_outdated for router in cluster.routers for one in router._dispatcher.workers)
        )
        later = asyncio.ensure_future(ask(cluster.client))
        await until(lambda: cluster.routers[0].status().queued)
        await cluster.decode.crash()
        assert (await in_flight, await later) == replies
        assert (await update).json()["success"]


async def test_streams_are_aborted_if_the_caller_says_so(tiny, root, replies):
    async with strict_cluster(tiny, router={"weight_update_root": root}) as cluster:
        cluster.decode.steps.hold()
        in_flight = asyncio.ensure_future(ask(cluster.client))
        body = {"prompt": PROMPT, "max_tokens": 24, "ignore_eos": True}
        over_http = asyncio.ensure_future(cluster.http.post("/v1/completions", json=body))
        await until(lambda: cluster.decode.steps.holding and len(cluster.decode.scheduler.sequences) == 2)
        patient = asyncio.ensure_future(cluster.client.update_weights_from_disk("new"))
        await until(lambda: cluster.routers[0].connections.gossip.facts)
        update = asyncio.gather(
            patient, cluster.client.update_weights_from_disk("new", abort_all_requests=True)
        )
        with pytest.raises(AbortedError, match="the weights were replaced"):
            await in_flight
        assert (await over_http).json()["error"]["code"] == "aborted_by_admin"  # So `batch` sends it again.
        cluster.decode.steps.release()
        await update
        assert await ask(cluster.client) == replies[1]
        assert cluster.decode.state.receiver.tokens_received >= 2 * len(PROMPT)


async def test_later_workers_and_routers_have_the_new_weights_and_another_deployment_keeps_its_own(
    tiny, root, replies, tmp_path
):
    async with empty_cluster(tiny) as cluster:
        early = await cluster.add_worker("decode")
        client, _ = await cluster.add_router(weight_update_root=root)
        await client.update_weights_from_disk(root / "new")
        await early.crash()
        cluster.nodes.remove(early)
        late = await cluster.add_worker("decode")
        assert await ask(client) == await ask((await cluster.add_router())[0]) == replies[1]
        await late.crash()
        await cluster.add_worker("decode", folder=(third := save_tiny_model(tmp_path, seed=2)))
        assert await ask(client) == await fresh(third)


async def test_no_tier_keeps_kv_of_the_old_weights(tiny, root, replies, tmp_path):
    settings = {"num_kv_blocks": 8, "swap_space": 1e-4, "kv_disk_path": tmp_path}

    async def push_out(node):
        for seed in range(12):
            await client.generate(random_prompt(100, seed), seeded(1))
        await until(lambda: not node.state.tiers.copies)

    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", **settings)
        client, _ = await cluster.add_router(weight_update_root=root)
        for expected in replies:
            assert await ask(client) == expected
            await push_out(node)
            before = node.state.load().prompt_tokens_from_disk
            assert await ask(client) == expected
            assert node.state.load().prompt_tokens_from_disk == before + 32
            await push_out(node)
            await client.update_weights_from_disk("new")
    async with empty_cluster(tiny) as cluster:  # It starts on the first weights, and finds those files.
        await cluster.add_worker("decode", **settings)
        assert await ask((await cluster.add_router())[0]) == replies[0]


async def test_a_bad_checkpoint_is_refused_by_name_and_the_old_weights_serve_on(
    tiny, root, replies, tmp_path
):
    def spoilt(name):
        return shutil.copytree(root / "new", tmp_path / name)

    shard = max(spoilt("torn").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    shard = max(spoilt("preallocated").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4096] + bytes(4096))
    max(spoilt("partial").glob("*.safetensors")).unlink()
    torch.save(take_tensors(folder := spoilt("pickle")), folder / "pytorch_model.bin")
    edit_json(spoilt("rope") / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    (path := spoilt("tokenizer") / "tokenizer.json").write_text(path.read_text().replace("</s>", "<end>"))
    save_tiny_model(tmp_path / "shape", hidden_size=48)
    tensors = take_tensors(folder := spoilt("diverged"))
    tensors["model.norm.weight"][3] = torch.nan
    save_shards(folder, {"model.safetensors": tensors}, index=None)
    shutil.copy(folder / "model.safetensors", spoilt("twice"))
    causes = {
        "torn": "cannot read",
        "preallocated": "half written",
        "partial": "cannot read",
        "pickle": "has no model.safetensors",
        "rope": "ropes is .*5.0",
        "tokenizer": "another tokenizer",
        "shape": "hidden_size is 48, and not 72",
        "diverged": "model.norm.weight in .* has NaN",
        "twice": "both model.safetensors and shards",
        str(root / "new"): "outside --weight-update-root",
        "absent": "has no folder",
        "": "must not be empty",
    }
    async with strict_cluster(tiny) as cluster:
        for call in (cluster.client.update_weights_from_disk("new"), cluster.client.sleep()):
            with pytest.raises(ForbiddenError, match="only if the router has"):
                await call
        client, _ = await cluster.add_router(weight_update_root=tmp_path)
        for name, cause in causes.items():
            with pytest.raises(InvalidRequestError, match=f"model_path: .*{cause}"):
                await client.update_weights_from_disk(name)
        assert await ask(client) == replies[0]
        # A trainer may keep wider values, and may not save the tokenizer.
        save_shards(
            folder := spoilt("wide"),
            {"model.safetensors": {name: one.float() for name, one in take_tensors(folder).items()}},
            index=None,
        )
        (folder / "tokenizer.json").unlink()
        await client.update_weights_from_disk("wide")
        assert (await ask(client))[1:] == replies[1][1:]


async def test_a_sleeping_cluster_refuses_by_name_takes_an_update_and_keeps_its_adapters(
    tiny, root, replies, tmp_path
):
    lora = {"lora_modules": {"a": str(save_adapter(tiny, tmp_path))}}
    async with strict_cluster(
        tiny, enable_lora=True, router={"weight_update_root": root} | ADMIN | lora
    ) as cluster:
        client, http = cluster.client, cluster.http
        tuned = await ask(client, model="a")
        assert (await http.post("/sleep?level=2")).is_success
        assert (await http.get("/is_sleeping")).json() == {"is_sleeping": True}
        assert (await http.get("/health")).is_success
        with pytest.raises(UnavailableError, match="asleep"):
            await ask(client)
        await http.post("/wake_up")
        assert await ask(client, model="a") == tuned
        await client.sleep()
        await client.update_weights_from_disk("new")
        assert cluster.decode.worker.info.is_asleep
        await client.wake_up()
        assert await ask(client) == replies[1]


@pytest.mark.parametrize(("part", "step"), [("backend", "wake"), ("runner", "after_waking")])
async def test_without_room_to_wake_the_cluster_sleeps_on_and_can_be_woken_again(
    tiny, replies, monkeypatch, part, step
):
    def no_room():
        raise torch.OutOfMemoryError

    async with strict_cluster(tiny, router=ADMIN) as cluster:
        await cluster.client.sleep()
        with monkeypatch.context() as patch:
            patch.setattr(getattr(cluster.decode.engine, part), step, no_room)
            with pytest.raises(AbortedError, match=r"sleeps on.*no room for the weights"):
                await cluster.client.wake_up()
            assert (await cluster.client.status())["is_sleeping"]
            assert all(node.worker.info.is_asleep for node in cluster.nodes)
        await cluster.client.wake_up()
        assert await ask(cluster.client) == replies[0]


async def test_a_call_that_a_later_one_overtakes_fails(tiny, root, replies):
    shutil.copytree(tiny, root / "old")
    async with strict_cluster(tiny, router={"weight_update_root": root} | ADMIN) as cluster:
        client, facts = cluster.client, cluster.routers[0].connections.gossip.facts
        cluster.decode.steps.hold()
        in_flight = asyncio.ensure_future(ask(client))
        await until(lambda: cluster.decode.steps.holding)
        overtaken = asyncio.gather(
            client.sleep(), client.update_weights_from_disk("new"), return_exceptions=True
        )
        await until(lambda: len(facts) == 2)
        await asyncio.gather(client.wake_up(), client.update_weights_from_disk("old"))
        assert all("a later" in str(one) for one in await overtaken)
        cluster.decode.steps.release()
        assert await in_flight == replies[0]


async def test_a_worker_whose_checkpoint_is_gone_is_not_ready_and_requests_say_why(tiny, root, replies):
    async with empty_cluster(tiny) as cluster:
        early = await cluster.add_worker("decode")
        client, http = await cluster.add_router(weight_update_root=root, worker_wait_seconds=0.2)
        await client.update_weights_from_disk(folder := shutil.copytree(root / "new", root / "rotated"))
        shutil.rmtree(folder)
        await early.crash()
        cluster.nodes.remove(early)
        await cluster.add_worker("decode")
        await until(lambda: [one.state for one in cluster.routers[0].status().workers] == ["failed"])
        assert (await http.get("/health")).status_code == 503
        with pytest.raises(UnavailableError, match="rotated is gone"):
            await ask(client)
        await client.update_weights_from_disk("new")
        assert await ask(client) == replies[1]


async def test_a_matrix_that_is_saved_wider_than_the_rest_is_rounded(tmp_path):
    """transformers saves some mixtures' routers so."""
    old, new = (
        save_tiny_model(tmp_path / str(seed), seed=seed, **FAMILIES["deepseek-v3"]) for seed in range(2)
    )
    tensors = {name: one.float() if ".gate." in name else one for name, one in take_tensors(new).items()}
    save_shards(new, {"model.safetensors": tensors}, index=None)
    async with empty_cluster(old) as cluster:
        await cluster.add_worker("decode")
        client, _ = await cluster.add_router(weight_update_root=tmp_path)
        await client.update_weights_from_disk(new)
        assert await ask(client) == await fresh(new, dtype="bfloat16")
