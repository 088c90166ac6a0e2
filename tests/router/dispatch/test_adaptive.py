"""Placement and scheduling together, in simulated time, so that no figure depends on the test's machine."""

from dataclasses import replace
from itertools import count, pairwise
from random import Random
from statistics import fmean, median

import pytest

from kvengine.cache.limits import Limits
from kvengine.sampling.params import Sampling
from kvrelay.step_time import StepCost
from kvrelay.v1.worker_pb2 import Targets
from kvsim.cluster.clients import Request
from kvsim.performance.replay import Layout, replay

TARGET = 0.1
PAIR = Layout(
    ("prefill", "decode"),
    Limits(block_size=16, num_blocks=4000, max_sequences=64, max_step_tokens=128),
    StepCost(step=0.015, token=0.002, sequence=0.0003, context=2e-6, pair=3e-7),
    Targets(first_token_seconds=4, per_token_seconds=TARGET),
)
_numbers = count()


def request(at, prompt, reply, **more):
    """Time begins once the router has all its workers."""
    number = next(_numbers)
    return Request(f"r{number}", at + 0.1, (number,) * prompt, Sampling(max_tokens=reply, seed=0), **more)


def poisson(rate, seconds, prompt, reply, start=0, **more):
    rng, at, requests = Random(0), start, []
    while (at := at + rng.expovariate(rate)) < start + seconds:
        requests.append(request(at, prompt, reply, **more))
    return requests


def end_of(run):
    return max(times[-1] for times in run.token_times.values())


def gaps(run, requests):
    return sorted(b - a for one in requests for a, b in pairwise(run.token_times[one]))


def router_of(run):
    return run.world.routers[0].dispatcher


@pytest.mark.parametrize(("prompt", "reply"), [(1024, 4), (16, 200)])
def test_neither_worker_idles_under_a_one_sided_load(prompt, reply):
    requests = [request(0, prompt, reply) for _ in range(24)]
    ends = {
        placement: end_of(replay(replace(PAIR, placement=placement), requests).run())
        for placement in ("adaptive", "strict", "colocated")
    }
    assert ends["adaptive"] < min(0.75 * ends["strict"], 1.1 * ends["colocated"])


def test_streams_keep_their_target_while_long_prompts_arrive():
    streams = [request(0, 32, 256) for _ in range(4)]
    requests = streams + [request(at, 1536, 2) for at in (2, 3, 4)]
    patient = replace(PAIR, targets=Targets(first_token_seconds=60, per_token_seconds=TARGET))
    assert gaps(replay(patient, requests).run(), streams)[-5] < 1.1 * TARGET
    assert gaps(replay(replace(PAIR, placement="colocated"), requests).run(), streams)[-5] > 2 * TARGET


def test_while_first_tokens_miss_streams_keep_only_their_mean():
    streams = [request(0, 32, 256) for _ in range(4)]
    run = replay(PAIR, streams + poisson(2, 20, 512, 1, start=2)).run()
    assert gaps(run, streams)[-5] > 1.5 * TARGET
    assert 0.7 * TARGET < max(fmean(gaps(run, [one])) for one in streams) < TARGET


def test_a_prompt_that_must_miss_its_target_lets_others_meet_theirs():
    layout, huge = replace(PAIR, roles=("decode",)), request(0, 1800, 1)
    others = [request(3 + at / 2, 250, 1) for at in range(-4, 12)]
    run = replay(layout, [huge, *others]).run()
    assert max(map(run.first_token_seconds, others)) < 4 < run.first_token_seconds(huge) < 20


@pytest.mark.parametrize(
    ("load", "gap_share"),
    [
        ([(0, 32, 128)] * 32, 1),
        ([(0, 512, 16)] * 24, 1.01),
        ([(0, 32, 256)] * 4 + [(at, 1536, 2) for at in (2, 3, 4)], 0.55),
    ],
)
def test_with_no_targets_gaps_shrink_only_while_that_costs_next_to_nothing(load, gap_share):
    targets = Targets(first_token_seconds=2, per_token_seconds=TARGET, are_defaults=True)
    layout, requests = replace(PAIR, targets=targets), [request(*one) for one in load]
    ours, colocated = (
        replay(replace(layout, placement=one), requests).run() for one in ("adaptive", "colocated")
    )
    assert end_of(ours) < end_of(colocated) / 0.97
    assert max(map(ours.first_token_seconds, requests)) < 1.3 * max(
        map(colocated.first_token_seconds, requests)
    )
    streams = [one for one in requests if one.params.max_tokens > 2]
    assert gaps(ours, streams)[-5] < gap_share * gaps(colocated, streams)[-5]


def test_a_short_prompt_decodes_where_it_was_computed():
    run = replay(PAIR, poisson(1, 20, 16, 30)).run()
    assert not any(worker.state.receiver.bytes_received for worker in run.world.workers)


@pytest.mark.parametrize("decode_numerics", ["", " at another width"])
def test_a_prefill_worker_gives_up_its_streams_when_prompts_come(decode_numerics):
    streams = [request(0, 16, 600) for _ in range(8)]
    run = replay(PAIR, streams + poisson(0.4, 30, 1024, 1, start=3)).run(until=2.9)
    [decoder] = [one for one in router_of(run).workers if one.role == "decode"]
    decoder.info.numerics_id += decode_numerics
    assert run.world.workers[0].state.scheduler.running
    assert router_of(run.run()).totals["migrations"] > 0


def test_a_crowd_of_streams_is_served_nearly_as_fast_as_when_colocated():
    layout, crowd = (
        replace(PAIR, cost=PAIR.cost._replace(token=0.004)),
        [request(0, 32, 128) for _ in range(32)],
    )
    ends = [end_of(replay(replace(layout, placement=one), crowd).run()) for one in ("adaptive", "colocated")]
    assert ends[0] < 1.08 * ends[1]


def test_a_lasting_shift_changes_a_role_once_and_a_short_one_does_not():
    layout = replace(PAIR, roles=("prefill", "decode", "decode", "decode"))

    def prefill_workers_over_time(seconds):
        run, counts = replay(layout, poisson(2.5, seconds, 512, 2)), []
        for now in range(0, seconds, 2):
            counts.append(sum(one.role == "prefill" for one in router_of(run.run(until=now + 2)).workers))
        return counts

    assert set(prefill_workers_over_time(20)) == {1}
    counts = prefill_workers_over_time(150)
    assert counts == sorted(counts)
    assert counts[-1] == 3


def test_a_short_prompt_passes_long_ones_which_still_get_their_turn():
    long_ones, short = [request(0, 2048, 1) for _ in range(6)], request(0.5, 32, 1)
    run = replay(PAIR, [*long_ones, short]).run()
    assert run.first_token_seconds(short) < 1

    long_one = request(1, 1024, 1)
    run = replay(PAIR, [*poisson(16, 60, 64, 1), long_one]).run()
    assert run.first_token_seconds(long_one) < 20


def test_tenants_share_by_tokens_whatever_they_have_queued():
    many = [request(0, 64, 1, tenant="many") for _ in range(400)]
    large = [request(0.1, 512, 1, tenant="large") for _ in range(50)]
    times = replay(PAIR, many + large).run(until=40).token_times
    # The first tenant fills the workers before the second comes, so the start does not count.
    served = [
        sum(len(one.prompt) for one in own if times[one] and times[one][0] > 10) for own in (many, large)
    ]
    assert served[0] == pytest.approx(served[1], rel=0.15)


def test_a_flood_of_batch_work_barely_delays_interactive_requests():
    users = poisson(0.7, 100, 128, 32, start=5, tenant="users")
    flood = [request(0, 256, 64, tenant="flood", batch=True) for _ in range(300)]
    alone, flooded = (
        max(map(replay(PAIR, requests).run().first_token_seconds, users))
        for requests in (users, users + flood)
    )
    assert flooded < 1.5 * alone


@pytest.mark.parametrize(("places", "rate"), [(2, 0.1), (8, 1.5)])
def test_batch_work_gives_up_its_places_however_long_it_has_waited(places, rate):
    layout = replace(
        PAIR,
        limits=replace(PAIR.limits, max_sequences=places),
        cost=StepCost(0.1, 2e-4, 1e-4, 2e-7, 3e-8),
        targets=Targets(first_token_seconds=4, per_token_seconds=0.5),
    )
    users = poisson(rate, 30, 32, 40, start=35, tenant="users")
    flood = [request(0, 32, 100 + 3 * index, batch=True) for index in range(100)]
    assert max(map(replay(layout, users + flood).run(until=70).first_token_seconds, users)) < 0.5


def test_requests_that_share_most_of_a_pool_as_their_prefix_run_together():
    layout, first = replace(PAIR, limits=replace(PAIR.limits, num_blocks=200)), request(0, 2000, 1)
    others = [replace(one := request(10, 8, 40), prompt=first.prompt + one.prompt) for _ in range(16)]
    times = replay(layout, [first, *others]).run().token_times
    assert max(times[one][0] for one in others) < median(times[one][-1] for one in others) - 1


def test_the_default_target_recovers_from_a_start_on_a_busy_machine():
    run = replay(PAIR, [request(0, 16, 200)]).run()
    for worker in router_of(run).workers:
        worker.info.lone_step_seconds = 0.7
        assert worker.lone_step_seconds == pytest.approx(2 * PAIR.cost.decode_step(1, 0), rel=0.3)


def test_batch_work_gets_a_turn_under_interactive_overload():
    patient = request(5, 64, 4, batch=True)
    run = replay(PAIR, [*poisson(5, 120, 256, 4), patient]).run(until=90)
    assert len(run.token_times[patient]) == 4


def test_requests_go_to_the_worker_that_has_their_prefix():
    layout, rng = replace(PAIR, roles=("prefill", "prefill", "decode", "decode")), Random(0)
    documents = [request(index, 800, 4) for index in range(8)]
    questions = [
        replace(one, prompt=rng.choice(documents).prompt + one.prompt)
        for one in poisson(2, 20, 20, 4, start=15)
    ]
    run = replay(layout, documents + questions).run()
    assert [one.cached_tokens for one in run.completions[8:]] == [800] * len(questions)


def test_a_chats_next_turn_reuses_the_kv_of_the_last_reply():
    first = request(0, 400, 100)
    history = first.prompt + tuple(replay(PAIR, [first]).run().completions[0].tokens)
    second = replace(request(20, 1, 100), prompt=history + (1,) * 30)
    assert replay(PAIR, [first, second]).run().completions[1].cached_tokens == 496


@pytest.mark.parametrize("placement", ["adaptive", "colocated"])
def test_batch_work_that_outgrows_the_pools_makes_way_for_a_large_interactive_prompt(placement):
    layout = replace(PAIR, limits=replace(PAIR.limits, num_blocks=100), placement=placement)
    users = [request(at, 800, 8) for at in (20, 45)]
    run = replay(layout, [request(0, 16, 1000, batch=True) for _ in range(100)] + users).run(until=60)
    assert max(map(run.first_token_seconds, users)) < 4
