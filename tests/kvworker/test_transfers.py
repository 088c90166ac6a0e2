"""What can go wrong with blocks and transfers. Every cluster here must also end clean."""

import asyncio
from contextlib import suppress

import pytest

from kvrelay import InvalidRequestError
from kvtransfer.backends.inline import InlineSender
from kvtransfer.transfer import TransferError, Want
from tests.support.cluster import (
    BLOCK,
    empty_cluster,
    seeded,
    strict_cluster,
    tokens_of,
    two_workers,
    undisturbed,
    until,
)
from tests.support.kv import poison
from tests.support.models import byte_tokenizer, random_prompt, save_tiny_model
from tests.support.variants import long

X = (random_prompt(4 * BLOCK + 3), seeded(20))


class Stall:
    """Holds the first transfer that it sees, after one piece."""

    def __init__(self):
        self.reached, self.over = asyncio.Event(), asyncio.Event()

    async def __call__(self, pieces):
        async for piece in pieces:
            yield piece
            if not self.reached.is_set():
                self.reached.set()
                await self.over.wait()


async def test_kv_streams_behind_the_prefill_and_the_first_token_does_not_wait_for_it(tiny):
    async with strict_cluster(tiny, max_num_batched_tokens=BLOCK) as cluster:
        cluster.prefill.steps.hold(lambda plan: plan[0].draws)
        stream = cluster.client.stream(*X)
        first = asyncio.create_task(anext(stream))
        await until(lambda: cluster.decode.state.receiver.bytes_received == 4 * BLOCK * 192)
        assert not first.done()
        cluster.decode.steps.hold()
        cluster.prefill.steps.release()
        assert len((await first).token_ids) == 1
        cluster.decode.steps.release()
        assert sum([len(part.token_ids) async for part in stream]) == 19


async def test_only_what_the_receiver_lacks_is_moved(tiny):
    async with strict_cluster(tiny) as cluster:
        await cluster.client.generate(*X)
        before = cluster.decode.state.receiver.bytes_received
        await cluster.client.generate(X[0][: 3 * BLOCK] + [1] * 5, seeded(3))
        assert cluster.decode.state.receiver.bytes_received - before == 5 * before // len(X[0])


async def test_no_leak_with_nothing_to_send(tiny):
    request = (random_prompt(8 * BLOCK), seeded(4))
    expected = await undisturbed(tiny, [request])
    async with strict_cluster(tiny, num_kv_blocks=32) as cluster:
        assert await tokens_of(cluster.client, [request]) == expected
        moved = cluster.decode.state.receiver.bytes_received
        assert await tokens_of(cluster.client, [request] * 200) == expected * 200
        assert cluster.decode.state.receiver.bytes_received == moved


@pytest.mark.parametrize("transport", ["grpc", long("nixl")])
async def test_late_bytes_of_a_cancelled_transfer_do_not_reach_the_next_holder_of_its_blocks(tiny, transport):
    y = (random_prompt(4 * BLOCK, seed=1), seeded(20))
    expected = await undisturbed(tiny, [y])
    async with strict_cluster(
        tiny, num_kv_blocks=6, max_num_batched_tokens=BLOCK, transport=transport
    ) as cluster:
        held, released, delivered = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def deliver_despite_cancel(pieces):
            late = [piece async for piece in pieces]
            held.set()
            while not released.is_set():
                with suppress(asyncio.CancelledError):
                    await released.wait()
            delivered.set()
            for piece in late:
                yield piece

        cluster.decode.transport.incoming = deliver_despite_cancel
        x = asyncio.create_task(cluster.client.generate(*X))
        await held.wait()
        x.cancel()
        await cluster.clean()
        cluster.decode.transport.incoming = lambda pieces: pieces
        cluster.decode.steps.hold()
        reply = asyncio.create_task(tokens_of(cluster.client, [y]))
        await until(lambda: cluster.decode.steps.holding)
        released.set()
        await delivered.wait()
        cluster.decode.steps.release()
        assert await reply == expected


async def test_a_stalled_transfer_reads_its_own_blocks_after_others_have_cycled_through_the_pool(tiny):
    expected = await undisturbed(tiny, [X])
    async with strict_cluster(tiny, prefill={"num_kv_blocks": 12}, max_num_batched_tokens=BLOCK) as cluster:
        cluster.prefill.transport.outgoing = stall = Stall()
        cluster.prefill.steps.hold(lambda plan: plan[0].position)
        x = asyncio.create_task(tokens_of(cluster.client, [X]))
        await stall.reached.wait()
        cluster.prefill.steps.release()
        await tokens_of(cluster.client, [(random_prompt(4 * BLOCK, seed), seeded(2)) for seed in range(10)])
        assert not x.done()
        stall.over.set()
        assert await x == expected


@pytest.mark.parametrize(
    "tamper",
    [
        pytest.param(lambda pieces: pieces[:-1], id="ends short"),
        pytest.param(lambda pieces: [pieces[0], *pieces], id="repeats"),
        pytest.param(lambda pieces: [*pieces[:-1], pieces[-1]._replace(data=pieces[-1].data[8:])], id="cuts"),
    ],
)
async def test_incomplete_kv_is_recomputed_and_never_decoded_or_cached(tiny, tamper, caplog):
    expected = await undisturbed(tiny, [X])
    async with strict_cluster(tiny, max_num_batched_tokens=BLOCK) as cluster:
        poison(cluster.decode.engine)
        first_tokens = []

        async def tamper_once(pieces):
            pieces = [piece async for piece in pieces]
            first_tokens.append(pieces[0].region.tokens.start)
            assert cluster.decode.scheduler.tokens_generated == 0
            for piece in tamper(pieces) if len(first_tokens) == 1 else pieces:
                yield piece

        cluster.decode.transport.incoming = tamper_once
        assert await tokens_of(cluster.client, [X]) == expected
        assert first_tokens == [0, 0]
        assert "failed" in caplog.text


async def test_kv_damaged_on_the_wire_is_recomputed(tiny, monkeypatch, caplog):
    enclose = InlineSender.enclose

    def damage_once(self, header, data):
        monkeypatch.undo()
        return memoryview(b"\xff" * 64 + bytes(enclose(self, header, data))[64:])

    expected = await undisturbed(tiny, [X])
    async with strict_cluster(tiny) as cluster:
        monkeypatch.setattr(InlineSender, "enclose", damage_once)
        assert await tokens_of(cluster.client, [X]) == expected
        assert "damaged" in caplog.text


async def test_a_link_that_never_works_slows_a_request_but_does_not_lose_it(tiny):
    async def broken(pieces):
        raise TransferError("cut")
        yield

    expected = await undisturbed(tiny, [X])
    async with strict_cluster(tiny) as cluster:
        cluster.decode.transport.incoming = broken
        assert await tokens_of(cluster.client, [X]) == expected


async def test_stale_values_past_the_mask_are_never_read(tiny):
    requests = [(random_prompt(length), seeded(20)) for length in (1, BLOCK + 1)]
    expected = await undisturbed(tiny, requests)
    async with strict_cluster(tiny) as cluster:
        for node in cluster.nodes:
            poison(node.engine)
        assert await tokens_of(cluster.client, requests) == expected


@pytest.mark.parametrize("both_ways", [long(False), True])
async def test_pools_that_fit_one_request_serve_fifty_from_two_routers(tiny, both_ways):
    requests = [(random_prompt(2 * BLOCK, seed), seeded(BLOCK, seed)) for seed in range(50)]
    expected = await undisturbed(tiny, requests)
    async with strict_cluster(tiny, num_kv_blocks=3) as cluster:
        if both_ways:  # The second router learns the roles the other way round.
            cluster.prefill.worker.info.role, cluster.decode.worker.info.role = "decode", "prefill"
        second, _ = await cluster.add_router(placement="strict")
        assert await tokens_of(second, requests[:1]) == expected[:1]
        halves = await asyncio.gather(
            tokens_of(cluster.client, requests[:25]), tokens_of(second, requests[25:])
        )
        assert halves[0] + halves[1] == expected
        assert (cluster.prefill.state.receiver.bytes_received > 0) == both_ways


async def test_two_requests_finish_on_a_decode_worker_with_no_room_for_both_to_grow(tiny):
    requests = [(random_prompt(4 * BLOCK, seed), seeded(2 * BLOCK)) for seed in range(2)]
    expected = await undisturbed(tiny, requests)
    async with strict_cluster(tiny, decode={"num_kv_blocks": 8}) as cluster:
        assert await tokens_of(cluster.client, requests) == expected


async def test_a_prompt_beyond_the_pool_is_refused_at_once_and_one_that_just_fits_runs(tiny):
    async with strict_cluster(tiny, decode={"num_kv_blocks": 8}) as cluster:
        with pytest.raises(InvalidRequestError, match=r"prompt: 200 tokens .* limit of 128"):
            await cluster.client.generate(random_prompt(200))
        reply = await cluster.client.generate(random_prompt(100), seeded(None))
        assert (len(reply.token_ids), reply.finish_reason) == (28, "length")


@pytest.mark.parametrize(
    ("model", "settings", "difference"),
    [
        ({}, {"kv_cache_dtype": "float16"}, "kv_cache_dtype"),
        ({}, {"block_size": 32}, "block_size"),
        ({"seed": 1}, {}, "weights"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, {}, "rope_frequencies"),
    ],
)
async def test_unlike_workers_are_never_paired(tiny, tmp_path, caplog, model, settings, difference):
    expected = await undisturbed(tiny, [X])
    async with strict_cluster(
        tiny, decode=settings | {"folder": save_tiny_model(tmp_path, **model)}
    ) as cluster:
        assert await tokens_of(cluster.client, [X]) == expected
        assert cluster.decode.scheduler.tokens_generated == 0
        assert f"They differ in {difference}: " in caplog.text


async def test_a_pull_that_was_not_announced_is_refused(tiny):
    async with two_workers(tiny, placement="colocated") as cluster:
        for node in cluster.nodes:
            node.steps.hold(lambda plan: plan[0].position)
        request = asyncio.create_task(cluster.client.generate(*X))
        await until(lambda: any(node.steps.holding for node in cluster.nodes))
        thief, owner = sorted(cluster.nodes, key=lambda node: node.steps.holding)
        [key] = owner.scheduler.running
        for kv_id, message in ((owner.engine.kv_id, "not on offer"), ("other", "KV id")):
            with pytest.raises(TransferError, match=message):
                await anext(thief.transport.pull(owner.address, Want(key, kv_id, range(BLOCK))))
        owner.steps.release()
        await request


@pytest.mark.parametrize("ending", ["max_tokens", "stop token", "stop string"])
async def test_nothing_more_is_generated_when_the_first_token_ends_the_reply(tiny, ending):
    replies = await undisturbed(tiny, [(X[0], seeded(1, seed)) for seed in range(20)])
    texts = [byte_tokenizer().decode(tokens) for tokens in replies]
    seed = next(seed for seed, text in enumerate(texts) if text and text.isascii())
    params = {
        "max_tokens": seeded(1, seed),
        "stop token": seeded(50, seed, stop_token_ids=replies[seed]),
        "stop string": seeded(50, seed, stop=texts[seed]),
    }[ending]
    async with strict_cluster(tiny) as cluster:
        reply = await cluster.client.generate(X[0], params)
        assert reply.token_ids == replies[seed]
        assert (reply.text, reply.finish_reason) == (
            (texts[seed], "length") if ending == "max_tokens" else ("", "stop")
        )
        await cluster.clean()
        assert [node.scheduler.tokens_generated for node in cluster.nodes] == [1, 0]


async def test_requests_with_one_client_id_do_not_mix(tiny):
    requests = [(X[0], seeded(20, seed)) for seed in range(3)]
    expected = await undisturbed(tiny, requests)
    async with strict_cluster(tiny) as cluster:
        body = {"prompt": X[0], "max_tokens": 20, "ignore_eos": True, "request_id": "same", "user": "same"}
        posts = [
            cluster.http.post("/v1/completions", json=body | {"seed": seed}, headers={"X-Request-Id": "same"})
            for seed in range(3)
        ]
        replies = [response.json() for response in await asyncio.gather(*posts)]
        assert [reply["choices"][0]["text"] for reply in replies] == byte_tokenizer().decode_batch(expected)
        assert {reply["id"] for reply in replies} == {"cmpl-same"}


async def test_cached_tokens_count_only_real_hits_under_the_same_salt(tiny):
    prompt = random_prompt(4 * BLOCK)
    async with strict_cluster(tiny) as cluster:
        replies = [await cluster.client.generate(prompt, seeded(9), cache_salt=salt) for salt in "aab"]
        # Of a wholly cached prompt, the last block is computed again, for its logits.
        assert [reply.usage.cached_tokens for reply in replies] == [0, 3 * BLOCK, 0]
        assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids


async def test_a_block_above_four_mebibytes_transfers(tmp_path):
    folder = save_tiny_model(tmp_path, head_dim=512, num_key_value_heads=6)
    request = (random_prompt(130), seeded(3))
    settings = {"block_size": 128, "num_kv_blocks": 2, "kv_cache_dtype": "float32"}
    expected = await undisturbed(folder, [request], **settings)
    async with strict_cluster(folder, **settings) as cluster:
        assert await tokens_of(cluster.client, [request]) == expected
        assert cluster.decode.state.receiver.bytes_received > 6 << 20


async def test_several_workers_of_each_role_all_get_work(tiny):
    requests = [(random_prompt(100, seed), seeded(30)) for seed in range(24)]
    expected = await undisturbed(tiny, requests)
    async with empty_cluster(tiny) as cluster:
        for role in ["prefill"] * 2 + ["decode"] * 3:
            (await cluster.add_worker(role)).steps.hold()
        client, _ = await cluster.add_router(placement="strict")
        replies = asyncio.create_task(tokens_of(client, requests))
        await until(lambda: cluster.routers[0].status().requests == 24)
        for node in cluster.nodes:
            node.steps.release()
        assert await replies == expected
        assert all(node.scheduler.tokens_generated for node in cluster.nodes)
        await cluster.clean()
