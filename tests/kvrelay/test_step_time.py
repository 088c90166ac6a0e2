from random import Random

import pytest

from kvrelay.step_time import StepCost, StepTimes, Work

CPU = StepCost(0.015, 0.002, 0.0003, 2e-6, 3e-7)
GPU = StepCost(0.006, 2e-5, 5e-6, 4e-8, 1e-9)


def any_step(rng, most_tokens):
    streams = [(rng.randrange(2000), 1) for _ in range(rng.choice([1, 4, 30]))]
    return Work.of(streams + [(rng.randrange(2000), rng.randint(2, most_tokens))] * rng.randrange(2))


def learn(times, truth, steps, rng):
    for work in steps:
        times.observe(work, truth.seconds(work) * rng.lognormvariate(0, 0.05))


@pytest.mark.parametrize(("truth", "most_tokens"), [(CPU, 128), (GPU, 2048)])
def test_it_learns_any_device_follows_a_slowdown_and_does_not_forget_prompts(truth, most_tokens):
    rng, times = Random(0), StepTimes()
    probes = [any_step(rng, most_tokens) for _ in range(30)]

    def assert_predicts(cost, error):
        assert list(map(times.cost.seconds, probes)) == pytest.approx(
            list(map(cost.seconds, probes)), rel=error
        )

    learn(times, truth, (any_step(rng, most_tokens) for _ in range(300)), rng)
    assert_predicts(truth, 0.15)
    slower = StepCost(*(2 * one for one in truth))
    learn(times, slower, (any_step(rng, most_tokens) for _ in range(10)), rng)
    assert_predicts(slower, 0.2)
    learn(times, slower, [Work.of([(500, 1)] * 4)] * 5000, rng)
    assert_predicts(slower, 0.3)


@pytest.mark.parametrize(("truth", "most_tokens"), [(CPU, 128), (GPU, 2048)])
def test_misleading_steps_make_no_cost_vanish(truth, most_tokens):
    """As when a busy machine interrupts only the longer steps. Prompts would then get no time at all."""
    rng, times = Random(0), StepTimes()
    learn(times, truth, (Work.of([(0, 4**power)]) for power in range(6)), rng)
    for share in (1.99, 0.01):  # The first one's end is seen late.
        times.observe(full := Work.of([(0, most_tokens)]), truth.seconds(full) * share)
    small = [Work.of([(20, 1)] * rng.randint(1, 6)) for _ in range(3000)]
    for work in small:
        times.observe(work, truth.step * work.sequences**1.2 * rng.lognormvariate(0, 0.3))
    slack, right = (one.efficient_slack(truth.step, most_tokens) for one in (times.cost, truth))
    assert slack > right / 4
    probes = [any_step(rng, most_tokens) for _ in range(30)]
    learn(times, truth, (any_step(rng, most_tokens) for _ in range(1000)), rng)
    assert [*map(times.cost.seconds, probes)] == pytest.approx([*map(truth.seconds, probes)], rel=0.3)


def test_borrowed_cores_do_not_raise_its_promise_but_can_correct_a_false_one():
    rng, times = Random(0), StepTimes()
    steps = [any_step(rng, 128) for _ in range(300)]
    learn(times, CPU, steps, rng)
    for speed_up, promised in ((1.5, 1), (8, 1 / 4)):
        for work in steps:
            times.observe(work, CPU.seconds(work) / speed_up, boost=2)
        assert times.cost.seconds(steps[0]) == pytest.approx(promised * CPU.seconds(steps[0]), rel=0.3)


@pytest.mark.parametrize(("noise", "most_margin"), [(0.02, 1.11), (0.12, 1.5)])
def test_its_margin_keeps_nearly_all_steps_within_their_target(noise, most_margin):
    rng, times, late = Random(0), StepTimes(), 0
    learn(times, CPU, (any_step(rng, 128) for _ in range(300)), rng)
    for work in (any_step(rng, 128) for _ in range(2000)):
        seconds = CPU.seconds(work) * rng.lognormvariate(0, noise)
        late += seconds > times.cost.seconds(work) * times.margin
        times.observe(work, seconds)
    assert late < 80
    assert times.margin < most_margin


@pytest.mark.parametrize("position", [0, 5000])
def test_a_chunk_fills_the_time_that_it_is_given_and_no_more(position):
    assert 0.07 < CPU.chunk(position, CPU.tokens_within(0.08, position, 128)) <= 0.08
    assert CPU.tokens_within(10, position, 128) == 128
