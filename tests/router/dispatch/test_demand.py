"""The signals that autoscalers follow, and the probes of a router."""

import pytest

from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.demand import pool_demands
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView
from tests.support.cluster import empty_cluster, until

TARGETS = pb.Targets(first_token_seconds=2, per_token_seconds=0.1)


def worker(role, step=0.01, prompt_share=0, running=0, **load):
    info = pb.WorkerInfo(role=role, block_size=16, kv_blocks_total=100, max_sequences=10)
    kind = {"prefill": "prompts", "decode": "streams", "throughput": "batch_sequences"}[role]
    cost = [step, 0.001 * (role == "prefill")]
    load = pb.WorkerLoad(step_cost=cost, kv_blocks_spare=100, running=running, **{kind: running}, **load)
    return WorkerView("", info, load, prompt_share=prompt_share)


@pytest.mark.parametrize(
    ("prefill", "decode", "prompts", "expected"),
    [
        ({}, {}, 0, (0, 0)),
        ({"prompt_share": 1, "running": 2}, {}, 8, (1.25 + 2, 0)),  # 4,000 tokens take 4 s.
        ({}, {"running": 4, "kv_blocks_used": 96}, 0, (0, 1.2)),
        ({}, {"running": 4, "step": 0.25}, 0, (0, 2.5)),
        ({}, {"running": 1, "step": 0.25}, 0, (0, 1)),
        ({}, {"running": 10}, 5, (0, 1.25 + 0.5)),  # They wait for a decode worker.
    ],
)
def test_each_pool_answers_for_its_own_trouble(prefill, decode, prompts, expected):
    line = [Job("", pb.SequenceSpec(token_ids=[0] * 500, prompt_length=500), None)] * prompts
    demands = pool_demands(
        "strict", [worker("prefill", **prefill), worker("decode", **decode)], line, TARGETS
    )
    assert tuple(sum(demands[role]) for role in ("prefill", "decode")) == pytest.approx(expected)


def test_batch_work_counts_for_the_throughput_pool_if_there_is_one():
    line = [Job("", pb.SequenceSpec(token_ids=[0] * 500, prompt_length=500, batch=True), None)] * 20
    workers = [worker("prefill"), worker("decode"), worker("throughput", running=10)]
    demands = pool_demands("adaptive", workers, line, TARGETS)
    assert demands == {"prefill": (0, 0), "decode": (0, 0), "throughput": (1.25, 2)}
    assert pool_demands("adaptive", workers[:2], line, TARGETS)["prefill"].queued > 0


async def test_a_router_is_ready_from_its_first_worker_until_requests_would_no_longer_wait(tiny):
    async with empty_cluster(tiny) as cluster:
        _, http = await cluster.add_router(placement="strict", worker_wait_seconds=3)
        [router] = cluster.routers

        async def answers():
            return [(await http.get(path)).status_code for path in ("/live", "/ready", "/health")]

        assert await answers() == [200, 503, 503]
        node = await cluster.add_worker("prefill")
        await until(lambda: router.worker_count)
        router.tick()
        assert await answers() == [200, 200, 200]
        await node.crash()
        await until(lambda: not router.worker_count)
        assert await answers() == [200, 200, 503]
        await until(lambda: router.why_refusing)
        assert await answers() == [200, 503, 503]


@pytest.mark.parametrize("placement", ["adaptive", "colocated"])
@pytest.mark.parametrize("others", [{"prefill": 2, "decode": 2, "throughput": 2}, {"": 6}])
def test_a_routers_share_stands_for_the_whole_pool(placement, others):
    def three():
        busy = {"running": 4, "prompt_share": 0.5}
        return [worker(role, **busy) for role in ("prefill", "decode", "throughput")]

    of_all = pool_demands(placement, three() + three() + three(), [], TARGETS)
    for role, demand in pool_demands(placement, three(), [], TARGETS, others).items():
        assert demand.running == pytest.approx(of_all[role].running)
        assert demand.running > 0
