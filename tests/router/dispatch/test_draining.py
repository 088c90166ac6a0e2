"""Workers and routers leave, and streams go on."""

import asyncio
from dataclasses import replace

import grpc
import pytest

from kvrelay import AbortedError, AsyncClient, Chat, ForbiddenError, InvalidRequestError, UnavailableError
from kvrelay.requests import pack_params, pack_prompt
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.cluster import empty_cluster, seeded, strict_cluster, tokens_of, undisturbed, until
from tests.support.models import random_prompt, save_tiny_model

MORE = [{}, {"regex": "[a-z]{400}", "presence_penalty": 1}, {"logprobs": 2}]
REQUESTS = [(random_prompt(40, i), seeded(300, i, **more)) for i, more in enumerate(MORE)]


@pytest.fixture(scope="module")
async def expected(tiny):
    return await undisturbed(tiny, REQUESTS)


async def three_streams_under_way(cluster, node):
    node.steps.hold()
    replies = asyncio.create_task(tokens_of(cluster.client, REQUESTS))
    await until(lambda: len(node.scheduler.running) + len(node.scheduler.waiting) == 3)
    node.steps.release()
    node.steps.hold(lambda plan: plan[0].position > 60)
    await until(lambda: node.steps.holding and node.scheduler.tokens_generated > 20)
    return replies


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("destination", ["decode", "prefill"])
async def test_a_drain_copies_while_decoding_and_recomputes_nothing(tiny, expected, destination, overlap):
    async with strict_cluster(tiny, num_kv_blocks=99, overlap=overlap) as cluster:
        source, router = cluster.decode, cluster.routers[0]
        replies = await three_streams_under_way(cluster, source)
        target = (
            cluster.prefill
            if destination == "prefill"
            else await cluster.add_worker("decode", num_kv_blocks=99)
        )
        await until(lambda: router.worker_count == len(cluster.nodes))
        generated, may_arrive = source.scheduler.tokens_generated, asyncio.Event()

        async def late(pieces):
            await may_arrive.wait()
            async for piece in pieces:
                yield piece

        target.transport.incoming = late
        draining = asyncio.create_task(cluster.client.drain(source.worker.info.id))
        await until(lambda: len(target.state.receiver.incoming) == 3)
        assert "draining" in [worker.state for worker in router.status().workers]
        source.steps.pause = 0.005
        source.steps.release()
        await until(lambda: source.scheduler.tokens_generated > generated + 60)
        may_arrive.set()
        await asyncio.gather(draining, source.running)
        assert await replies == expected
        assert sum(node.scheduler.prompt_tokens_computed for node in cluster.nodes) == 3 * 40
        assert (router.status().migrations, router.status().failovers) == (3, 0)


async def test_a_drain_is_no_part_of_the_transfer_time(tiny):
    async with empty_cluster(tiny) as cluster:
        source = await cluster.add_worker("decode")
        client, _ = await cluster.add_router(placement="adaptive")
        source.steps.hold(lambda plan: plan[0].position > 9)
        asking = asyncio.create_task(client.generate("Hi", seeded(400)))
        await until(lambda: source.steps.holding)
        target = await cluster.add_worker("decode")
        await cluster.frontend[0].wait_for_workers(2)
        draining = asyncio.create_task(client.drain(source.worker.info.id))
        await until(lambda: source.state.draining)
        source.steps.pause = 0.01
        source.steps.release()
        await draining
        assert (await asking).timings.transfer_ms == 0
        assert target.state.receiver.bytes_received


async def test_with_no_destination_streams_finish_in_place_and_new_ones_wait(tiny, expected):
    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", num_kv_blocks=99)
        cluster.client, _ = await cluster.add_router(placement="strict")
        replies = await three_streams_under_way(cluster, node)
        node.worker.drain()
        new = asyncio.create_task(tokens_of(cluster.client, REQUESTS[:1]))
        node.steps.release()
        assert await replies == expected
        await node.running
        await cluster.add_worker("decode")
        assert await new == expected[:1]


async def test_a_drain_stops_trying_a_destination_to_which_transfers_fail(tiny):
    async with empty_cluster(tiny) as cluster:
        source = await cluster.add_worker("decode", num_kv_blocks=99)
        cluster.client, _ = await cluster.add_router(placement="strict")
        replies = await three_streams_under_way(cluster, source)
        broken, router, pulls = await cluster.add_worker("decode", num_kv_blocks=99), cluster.routers[0], []

        async def empty(pieces):
            pulls.append(pieces)
            return
            yield

        broken.transport.incoming = empty
        source.worker.drain()
        await until(lambda: len(pulls) >= 2 * 3 and not broken.state.receiver.incoming)
        sound = await cluster.add_worker("prefill", num_kv_blocks=99)
        await until(lambda: len(sound.state.receiver.incoming) == 3, 5)
        source.steps.release()
        await replies
        assert (len(pulls), router.status().failovers) == (2 * 3, 0)


@pytest.mark.parametrize("has_destination", [False, True])
async def test_a_drain_that_leaves_streams_with_no_worker_says_so(tiny, has_destination):
    async with empty_cluster(tiny) as cluster:
        node = await cluster.add_worker("decode", num_kv_blocks=99)
        cluster.client, _ = await cluster.add_router(placement="strict")
        replies, router = await three_streams_under_way(cluster, node), cluster.routers[0]
        if has_destination:  # It can recompute, but not take KV.
            await cluster.add_worker("decode", num_kv_blocks=99, kv_cache_dtype="float32")
        draining = asyncio.create_task(cluster.client.drain(node.worker.info.id))
        await until(lambda: [w.state for w in router.status().workers].count("draining") == 1)
        await until(lambda: router.worker_count == has_destination)
        await node.crash()
        if has_destination:
            await asyncio.gather(draining, replies)
        else:
            with pytest.raises(AbortedError, match="no other worker can run"):
                await draining
            replies.cancel()


async def test_only_an_admin_may_drain_and_only_a_worker_that_exists(tiny):
    async with strict_cluster(tiny, router={"api_key": ["k1 team", "k2 admin"]}) as cluster:
        for key, error in (("k1", ForbiddenError), ("k2", InvalidRequestError)):
            async with AsyncClient(cluster.address, api_key=key) as client:
                with pytest.raises(error, match=r"tenant 'admin'|the workers are: decode-"):
                    await client.drain("nobody")


@pytest.mark.parametrize("seconds", [60, 0])
async def test_a_draining_router_is_unready_and_finishes_its_streams_if_there_is_time(tiny, seconds):
    async with strict_cluster(tiny, router={"drain_seconds": seconds}) as cluster:
        cluster.decode.steps.hold()
        body = {"prompt": "Hi", "max_tokens": 30, "ignore_eos": True, "stream": True}
        response = asyncio.create_task(cluster.http.post("/v1/completions", json=body))
        await until(lambda: cluster.decode.steps.holding)
        cluster.routers[0].lifecycle.close()
        if seconds:
            assert (await cluster.http.get("/health")).status_code == 503
            with pytest.raises(UnavailableError, match="shutting down"):
                await cluster.client.generate("Hi")
            cluster.decode.steps.release()
        assert ('"length"' if seconds else "shutting down") in (await response).text.split("\n\n")[-3]
        await cluster.frontend[0].serving
        cluster.decode.steps.release()


def gathered(parts):
    wholes = {}
    for part in parts:
        whole = wholes.setdefault(
            part.index, {"ends": 0, "text": "", "tokens": [], "scores": [], "calls": ""}
        )
        whole["ends"] += part.finish_reason is not None
        whole["text"] += part.text
        whole["tokens"] += part.token_ids
        whole["scores"] += part.prompt_logprobs + part.logprobs
        whole["calls"] += "".join(call.name + call.arguments for call in part.tool_calls)
    return wholes


TOOL = {
    "function": {
        "name": "f",
        "parameters": {"properties": {"x": {"enum": ["é" * 30, "🦊" * 20]}}, "required": ["x"]},
    }
}


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        (
            "Hi",
            seeded(
                120,
                None,
                n=6,
                regex="[é🦊ab]*",
                stop="aba",
                echo=True,
                logprobs=1,
                presence_penalty=1,
                min_tokens=9,
            ),
        ),
        (Chat([{"role": "user", "content": ""}], [TOOL], "required"), seeded(120, None, n=2)),
    ],
    ids=["text", "tool call"],
)
async def test_the_client_resumes_on_another_router(tmp_path, prompt, params):
    async with strict_cluster(
        save_tiny_model(tmp_path, max_position_embeddings=1024), num_kv_blocks=256
    ) as cluster:
        await cluster.add_router(placement="strict")
        cluster.decode.steps.pause = 0.003
        async with AsyncClient([frontend.grpc_address for frontend in cluster.frontend]) as client:
            parts, stream = [], client.stream(prompt, params)
            while sum(len(part.token_ids) for part in parts) < 20 * params.n // 2:
                parts.append(await anext(stream))
            [busy] = [i for i, router in enumerate(cluster.routers) if router.admission.completions]
            cluster.frontend[busy].serving.cancel()
            parts += [part async for part in stream]
            assert cluster.routers[1 - busy].metrics.registry.get_sample_value(
                "vllm:generation_tokens_total", {"model_name": "tiny"}
            )
            again = [part async for part in client.stream(prompt, replace(params, seed=parts[0].seed))]
        assert gathered(parts) == gathered(again)


async def test_resuming_by_the_proto_alone(tiny):
    async with strict_cluster(tiny) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        params = seeded(30, regex="[a-z]{99}")
        whole = await cluster.client.generate("Hi", params)

        async def rest(sampling=params, **delivered):
            request = pb.GenerateStreamRequest(
                prompts=[pack_prompt("Hi")], sampling=pack_params(sampling), resume=[delivered]
            )
            return "".join(
                [r.completion.text async for r in InferenceServiceStub(channel).GenerateStream(request)]
            )

        tokens = whole.token_ids
        assert await rest(token_ids=tokens[:10], origin=whole.origin) == whole.text[10:]
        assert await rest(token_ids=tokens[:10], text_length=4) == whole.text[4:]
        assert await rest(token_ids=tokens, text_length=28) == whole.text[28:]
        assert await rest(token_ids=tokens) == ""
        for bad in (
            {"token_ids": [*tokens, 1]},
            {"token_ids": [-1]},
            {"index": 1},
            {"token_ids": tokens[:3], "text_length": 4},
            {"token_ids": [0]},  # The regex does not allow it.
            {"sampling": replace(params, seed=None)},
        ):
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await rest(**bad)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
