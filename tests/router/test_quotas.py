import asyncio

import pytest

from kvrelay import AsyncClient
from kvrelay.errors import OverloadedError, StartupError
from kvrelay.settings import Settings
from router.access import Keys
from router.quotas import Quotas
from tests.support.cluster import seeded, split_cluster, until


def admitted(quotas, tenant, now, tries=100, **options):
    for count in range(tries):
        try:
            quotas.begin(tenant, now, **options)
        except OverloadedError:
            return count
    return tries


def test_a_limit_for_a_tenant_without_a_key_is_warned_of(caplog):
    Keys(Settings(model="tiny", api_key=["secret known"], tenant_limit=["known", "*", "typo concurrent=1"]))
    assert caplog.messages == ["--tenant-limit names 'typo', but no API key belongs to that tenant"]


def test_a_named_tenant_has_its_own_limits_and_each_other_one_the_default():
    quotas = Quotas(["* concurrent=2", "alice concurrent=5", "admin"])
    assert [admitted(quotas, name, 0) for name in ("alice", "bob", "carol", "admin")] == [5, 2, 2, 100]
    quotas.end("bob", 0)
    assert admitted(quotas, "bob", 0) == 1
    assert admitted(quotas, "bob", 0, resumes=True) == 2


def test_a_rate_allows_a_minutes_worth_at_once_and_then_refills_evenly():
    quotas = Quotas(["* requests-per-minute=30"])
    assert [admitted(quotas, "a", now) for now in (1000, 1001, 1010, 5000)] == [30, 0, 5, 30]


def test_tokens_overdrawn_are_paid_back_and_the_refusal_says_when():
    quotas = Quotas(["* tokens-per-minute=600"])
    quotas.spend("a", 899, 0)
    with pytest.raises(OverloadedError, match="600 tokens a minute") as refusal:
        quotas.begin("a", 0)
    assert refusal.value.retry_seconds == 30
    assert (admitted(quotas, "a", 29), admitted(quotas, "a", 30, 1)) == (0, 1)


def test_what_other_routers_use_counts_once_and_a_lost_routers_requests_stop_counting():
    quotas = Quotas(["a requests-per-minute=10", "b concurrent=3"])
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
        Quotas(entries)


async def test_both_apis_refuse_a_tenant_at_its_limit_and_serve_the_others(tiny):
    router = {
        "api_key": ["a alice", "b bob"],
        "tenant_limit": ["alice concurrent=1", "bob tokens-per-minute=6"],
    }
    async with split_cluster(tiny, router=router) as cluster:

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
