import asyncio
import json
import time

import grpc
import pytest
from redis.asyncio import Redis

from kvrelay import AsyncClient
from kvrelay.errors import OverloadedError, StartupError
from kvrelay.requests import pack_params
from kvrelay.tasks import until_one_ends
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from router.limits import quota_sharing
from router.limits.quota_sharing import QuotaSharing
from router.limits.quotas import Quotas
from router.shared_numbers import SharedNumbers
from tests.support.cluster import seeded, strict_cluster, until
from tests.support.models import random_prompt
from tests.support.processes import program


def admitted(quotas, tenant, now, tries=100, **options):
    for count in range(tries):
        try:
            quotas.begin(tenant, now, **options)
        except OverloadedError:
            return count
    return tries


def test_a_named_tenant_has_its_own_limits_and_each_other_one_the_default():
    quotas = Quotas(["* concurrent=2", "alice concurrent=5", "admin"], SharedNumbers())
    assert [admitted(quotas, name, 0) for name in ("alice", "bob", "carol", "admin")] == [5, 2, 2, 100]
    quotas.end("bob")
    assert admitted(quotas, "bob", 0) == 1
    assert admitted(quotas, "bob", 0, resumes=True) == 2


def test_a_rate_allows_a_minutes_worth_at_once_and_then_refills_evenly():
    quotas = Quotas(["* requests-per-minute=30"], SharedNumbers())
    assert [admitted(quotas, "a", now) for now in (1000, 1001, 1010, 5000)] == [30, 0, 5, 30]


def test_tokens_overdrawn_are_paid_back_and_the_refusal_says_when():
    quotas = Quotas(["* tokens-per-minute=600"], SharedNumbers())
    quotas.spend("a", 899, 0)
    with pytest.raises(OverloadedError, match="600 tokens a minute") as refusal:
        quotas.begin("a", 0)
    assert refusal.value.retry_seconds == 30
    assert (admitted(quotas, "a", 29), admitted(quotas, "a", 30, 1)) == (0, 1)


def test_what_other_routers_use_counts_once_and_a_lost_routers_requests_stop_counting():
    quotas = Quotas(["a requests-per-minute=10", "b concurrent=3"], SharedNumbers())
    quotas.hear({"other": {"a": [0, 500, 0]}}, 0)
    for _ in range(2):
        quotas.hear({"other": {"a": [0, 504, 0], "b": [2, 2, 0]}}, 0)
    assert (admitted(quotas, "a", 0), admitted(quotas, "b", 0)) == (6, 1)
    quotas.hear({}, 0)
    assert admitted(quotas, "b", 0) == 2


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["a concurent=1"], "concurent is wrong"),
        (["a concurrent=0"], "concurrent is wrong"),
        (["a tokens-per-minute=1k"], "tokens-per-minute is wrong"),
        (["a concurrent"], "concurrent is wrong"),
        (["concurrent=1"], "begin with"),
        ([""], "begin with"),
        (["a concurrent=1 concurrent=2"], "only once"),
        (["a concurrent=1", "a concurrent=2"], "once for each"),
    ],
)
def test_a_bad_limit_is_refused_with_its_cause(entries, cause):
    with pytest.raises(StartupError, match=cause):
        Quotas(entries, SharedNumbers())


async def test_tokens_that_a_stream_resumes_after_are_charged_unless_cached(tiny):
    async with (  # `adaptive` may pass over a cache hit that saves as little time as this one.
        strict_cluster(tiny, router={"tenant_limit": ["* tokens-per-minute=9999"]}) as cluster,
        grpc.aio.insecure_channel(cluster.address) as channel,
    ):
        request = pb.GenerateStreamRequest(
            prompts=[{"token_ids": {"ids": [1]}}],
            sampling=pack_params(seeded(401)),
            resume=[{"token_ids": random_prompt(400)}],
        )
        # The second time, all but the last token are cached.
        for total in (1 + 400 + 1, 402 + 1 + 1 + 1):
            assert [one async for one in InferenceServiceStub(channel).GenerateStream(request)]
            assert cluster.routers[0].admission.quotas.own[""].tokens == total


@pytest.fixture
async def shared(tmp_path):
    """Gives routers' quotas that share one real Redis, and a client of that Redis."""
    path = tmp_path / "r"
    command = [program("redis-server"), "--port", "0", "--unixsocket", path, "--save", "", "--dir", tmp_path]
    server = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)

    def new_router():
        quotas = Quotas(["a concurrent=1", "b tokens-per-minute=600"], SharedNumbers())
        return quotas, QuotaSharing(f"unix://{path}", "tiny", quotas)

    try:
        await until(path.exists)
        async with Redis.from_url(f"unix://{path}") as redis:
            yield new_router, redis
    finally:
        server.kill()
        await server.wait()


async def test_a_dead_routers_slots_are_freed_though_the_clock_of_redis_stepped_back(shared, monkeypatch):
    monkeypatch.setattr(quota_sharing, "LEASE_SECONDS", 1)
    new_router, redis = shared
    an_hour_ahead = (await redis.time())[0] + 3600
    await redis.hset("kvrelay:routers:tiny", "dead", json.dumps([an_hour_ahead, {"a": [1, 1, 0]}]))
    quotas, sharing = new_router()
    await sharing.leave()
    assert not admitted(quotas, "a", 0)
    await until_one_ends(sharing.run(), until(lambda: admitted(quotas, "a", 0)))


async def test_a_debt_outlives_the_only_router(shared):
    new_router, redis = shared
    quotas, sharing = new_router()
    quotas.spend("b", 6000, time.monotonic())
    await sharing.leave()
    await redis.delete("kvrelay:routers:tiny")  # As after a lease.
    for _ in range(2):  # It is not counted twice.
        quotas, sharing = new_router()
        await sharing.leave()
        with pytest.raises(OverloadedError) as refusal:
            quotas.begin("b", time.monotonic())
        assert 480 < refusal.value.retry_seconds <= 541


async def test_both_apis_refuse_a_tenant_at_its_limit_and_serve_the_others(tiny):
    router = {
        "api_key": ["a alice", "b bob"],
        "tenant_limit": ["alice concurrent=1", "bob tokens-per-minute=6"],
    }
    async with strict_cluster(tiny, router=router) as cluster:

        async def post(key):
            body, headers = (
                {"prompt": [1, 2], "max_tokens": 9, "ignore_eos": True},
                {"Authorization": f"Bearer {key}"},
            )
            return await cluster.http.post("/v1/completions", json=body, headers=headers)

        async with AsyncClient(cluster.address, api_key="a") as alice:
            cluster.prefill.steps.hold()
            first = asyncio.create_task(alice.generate("Hi", seeded(2)))
            await until(lambda: cluster.prefill.steps.holding)
            with pytest.raises(OverloadedError, match="1 concurrent"):
                await alice.generate("Hi", seeded(2))
            assert (await post("a")).status_code == 429
            cluster.prefill.steps.release()
            await first
        assert (await post("b")).status_code == 200
        await until(lambda: not cluster.routers[0].admission.completions)
        assert (await post("a")).status_code == 200
        refused = await post("b")
        assert refused.status_code == 429
        assert 30 < int(refused.headers["Retry-After"]) <= 60
