"""Upgrades under streaming load, with real controllers and real routers and workers. `-s` shows figures."""

import asyncio
import os
import shutil
import time
from collections import Counter

import pytest

from tests.deploy.api import component_of, eventually
from tests.deploy.load import LANES, REQUESTS, digest, over_grpc
from tests.deploy.rehearsal import rehearsal
from tests.support.cluster import empty_cluster
from tests.support.models import save_tiny_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

OLD, NEW = "bfloat16", "float32"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("models") / "tiny").mkdir()
    return save_tiny_model(folder, max_position_embeddings=2048).parent


@pytest.fixture(scope="module")
def undisturbed(models):
    """By KV dtype, each request's digest when it runs alone on one worker, with no Kubernetes."""

    async def digests(dtype):
        async with empty_cluster(models / "tiny") as cluster:
            await cluster.add_worker("prefill", kv_cache_dtype=dtype)
            client, _ = await cluster.add_router()
            return [await digest(over_grpc(client, *request)) for request in REQUESTS]

    found = {dtype: asyncio.run(digests(dtype)) for dtype in (OLD, NEW)}
    assert not set(found[OLD]) & set(found[NEW])
    return found


@pytest.fixture(scope="module")
def stage(tmp_path_factory, models, undisturbed):
    shutil.copytree(os.environ["NUMBA_CACHE_DIR"], models / "numba")
    with rehearsal(tmp_path_factory.mktemp("kubernetes"), models) as stage:
        yield stage


def dtypes_of(replies, undisturbed):
    """Every reply must be exactly what one of the dtypes gives."""
    known = {(index, one): dtype for dtype, all_ in undisturbed.items() for index, one in enumerate(all_)}
    assert [reply for reply in replies if (reply["request"], reply.get("digest")) not in known] == []
    return {known[reply["request"], reply["digest"]] for reply in replies}


def next_replies(replies):
    """Waits for some requests that begin from now on, over both APIs."""
    now = time.time()

    def later():
        found = [reply for reply in replies() if reply["began"] > now]
        return {reply["api"] for reply in found} == set(LANES) and found

    return eventually(later)


def check_endings(endings, replies, **replaced):
    assert Counter(ending["component"] for ending in endings.values()) == replaced
    for ending in endings.values():
        assert ending["status"] == 0
        assert "killed_by" not in ending
        assert ending["failed_startup_probes"] > 0  # It was not yet listening, and was left to load.
        assert any(reply["began"] < ending["sigterm_time"] < reply["ended"] for reply in replies)
    longest = max(reply["ended"] - reply["began"] for reply in replies)
    print(
        f"\n{dict(Counter(reply['api'] for reply in replies))}, longest {longest:.0f} s; replaced {replaced}"
    )


def test_helm_test_passes(stage):
    assert "Succeeded" in stage.helm("test")
    assert stage.log("kvrelay-test") == "3 workers, and a request got its 8 tokens\n"


def test_an_upgrade_of_the_kv_dtype_and_its_rollback_lose_no_request(stage, undisturbed):
    with stage.under_load() as replies:
        upgraded = stage.upgrade({"settings.kv-cache-dtype": NEW})
        assert dtypes_of(next_replies(replies), undisturbed) == {NEW}
        rolled_back = stage.roll("rollback")
        assert dtypes_of(next_replies(replies), undisturbed) == {OLD}
    assert dtypes_of(replies(), undisturbed) == {OLD, NEW}
    check_endings(upgraded | rolled_back, replies(), router=4, prefill=2, decode=4)
    for endings in (upgraded, rolled_back):
        assert any("will not exchange KV" in stage.log(name) for name in endings)


def test_an_upgrade_changes_no_token_even_when_it_replaces_the_only_workers(stage, undisturbed):
    with stage.under_load() as replies:
        endings = stage.upgrade({"image.tag": "two", "decode.replicas": 1})
        next_replies(replies)
    assert dtypes_of(replies(), undisturbed) == {OLD}
    check_endings(endings, replies(), router=2, prefill=1, decode=2)
    assert {pod["spec"]["containers"][0]["image"] for pod in stage.members().values()} == {"kvrelay:two"}
    assert any(ending["said_unready"] for ending in endings.values())
    assert Counter(map(component_of, stage.members().values())) == {"router": 2, "prefill": 1, "decode": 1}


def test_routers_follow_their_cpu_use_and_drop_no_stream(stage, undisturbed):
    stage.upgrade({"router.replicas": 1, "router.maxReplicas": 3, "autoscaling.cooldownSeconds": 0})
    with stage.under_load() as replies:
        assert stage.use_cpu("900m", until_routers=2) == {}
        next_replies(replies)
        endings = stage.use_cpu("200m", until_routers=1)
        next_replies(replies)
    assert dtypes_of(replies(), undisturbed) == {OLD}
    check_endings(endings, replies(), router=1)
