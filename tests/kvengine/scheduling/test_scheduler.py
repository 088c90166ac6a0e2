import sys
from collections import deque
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvengine.cache.limits import Limits
from kvengine.plan import Sampled
from kvengine.sampling.params import Sampling
from kvengine.sequence import HANDING_OFF, Sequence
from kvengine.speculative.proposers import DraftModelProposer, NgramProposer
from kvengine.speculative.speculator import Speculator
from kvrelay.step_time import StepCost, StepTimes
from kvsim.cluster.fake_device import FakeDevice, expected_tokens
from kvworker.roles import scheduler_for


def sequence(key, prompt, max_tokens=4, stop=(), **more):
    params = Sampling(max_tokens=max_tokens, seed=7, stop_token_ids=stop)
    return Sequence(key, list(prompt), len(prompt), params, **more)


def step(scheduler):
    plan = scheduler.schedule().plan
    scheduler.apply(Sampled([[0] * len(chunk.draws) for chunk in plan]))
    return [(chunk.key, len(chunk)) for chunk in plan]


REQUESTS = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
    st.integers(1, 12),  # max_tokens
    st.sampled_from([(), (0,)]),  # stop ids
    st.integers(0, 15),  # the turn at which it comes
    st.none() | st.integers(0, 15),  # the turns until it is cancelled
)


@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    st.integers(1, 4),
    st.integers(0, 4),
    st.integers(1, 6),
    st.integers(1, 10),
    st.booleans(),
    st.sampled_from([None, NgramProposer, DraftModelProposer]),
    st.sampled_from([None, 0, 2, 5]),
)
def test_any_load_gives_undisturbed_tokens_within_the_budgets(
    requests, block_size, extra_blocks, max_sequences, budget, overlap, proposer, window
):
    longest = max(len(prompt) + count for prompt, count, *_ in requests)
    limits = Limits(block_size, -(-longest // block_size) + extra_blocks, max_sequences, budget)
    if window is not None:  # With a bounded group, of state or of windows, in the smallest pool that may be.
        limits = replace(limits, window=window, checkpoint_tokens=4, speculates=bool(proposer))
        limits = replace(
            limits,
            bounded_blocks=max_sequences * limits.blocks_per_place + limits.blocks_for_prompts + extra_blocks,
        )
    speculator = proposer and eager_speculator(proposer())
    scheduler, device, in_flight = (
        scheduler_for("prefill", limits, speculator),
        FakeDevice(limits),
        deque(),
    )
    sequences = [sequence(str(index), *request[:3]) for index, request in enumerate(requests)]
    cancelled = set()
    for turn in range(5000):
        for one, (*_, arrival, patience) in zip(sequences, requests, strict=True):
            if turn == arrival:
                scheduler.add(one)
            if patience is not None and turn == arrival + patience and not one.finished:
                scheduler.remove(one.key)
                cancelled.add(one)
        if plan := scheduler.schedule().plan:
            assert sum(map(len, plan)) <= budget
            in_flight.append(plan)
            for chunk in plan:  # Wherever it may move to, it has blocks.
                assert chunk.position + len(chunk) + len(chunk.spare_draws) <= len(chunk.blocks) * block_size
        holders = [one.blocks for one in scheduler.running.values()]
        flying = [chunk.blocks for plan in in_flight for chunk in plan]
        assert scheduler.cache.pool.used >= len({block for blocks in holders + flying for block in blocks})
        assert scheduler.active <= max_sequences
        if in_flight and not (overlap and plan and len(in_flight) == 1):
            scheduler.apply(device.run(in_flight.popleft()))
        elif not in_flight and turn > 30:
            break
    for one, (prompt, *_) in zip(sequences, requests, strict=True):
        expected, got = expected_tokens(prompt, one.params), one.token_ids[len(prompt) :]
        assert got == (expected[: len(got)] if one in cancelled else expected)
    assert (scheduler.cache.pool.used, scheduler.backlog_tokens, scheduler.spare_blocks) == (
        0,
        0,
        limits.num_blocks,
    )


def test_streams_decode_in_every_step_of_a_chunked_prompt():
    scheduler = scheduler_for("prefill", Limits(4, 64, 8, 8))
    scheduler.add(sequence("stream", [1, 2], 10))
    scheduler.add(sequence("long", range(16)))
    assert [step(scheduler) for _ in range(4)] == [
        [("stream", 1 + (n == 6)), ("long", n)] for n in (6, 7, 3, 1)
    ]


def test_a_decode_worker_keeps_prompts_small_beside_streams_that_were_handed_over():
    scheduler = scheduler_for("decode", Limits(4, 64, 8, 32))
    for key in "ab":
        scheduler.reserve(sequence(key, [1, 2], received_kv=True))
        scheduler.resume(key, [3])
    scheduler.add(sequence("long", range(30)))
    assert step(scheduler) == [("a", 1), ("b", 1), ("long", 2)]


def test_a_sequence_refuses_an_illegal_change_of_state():
    scheduler = scheduler_for("prefill", Limits(4, 8, 8, 8))
    scheduler.add(one := sequence("a", range(4)))
    with pytest.raises(RuntimeError, match="a cannot go from WAITING to WAITING"):
        scheduler.add(one)
    with pytest.raises(RuntimeError, match="from KEPT to HANDING_OFF"):
        one.become(HANDING_OFF)
    scheduler.remove("a")
    with pytest.raises(RuntimeError, match="from ENDED to WAITING"):
        scheduler.add(one)


def test_blocks_are_freed_only_when_the_step_that_uses_them_ends():
    scheduler = scheduler_for("prefill", Limits(4, 8, 8, 8))
    scheduler.add(sequence("a", range(8)))
    scheduler.schedule()
    scheduler.remove("a")
    assert scheduler.cache.pool.used == 3
    assert scheduler.apply(Sampled([[0]])) == []
    assert scheduler.cache.pool.used == 0


def test_blocks_are_cached_only_once_their_step_has_ended():
    scheduler = scheduler_for("prefill", Limits(4, 16, 8, 9))
    first, early, late = (sequence(key, range(9), 1) for key in "abc")
    scheduler.add(first)
    scheduler.schedule()
    scheduler.add(early)
    assert scheduler.schedule().plan[0].position == 0
    scheduler.apply(Sampled([[0]]))
    scheduler.add(late)
    assert scheduler.schedule().plan[0].position == 8


def eager_speculator(proposer):
    times, speculator = StepTimes(), Speculator(proposer, 64)
    times.cost, speculator.draft_times.cost = StepCost(1, 0.001), StepCost(0.001, 0.001)
    speculator.start_from(times)
    return speculator


def test_a_step_may_yield_several_tokens_and_those_after_a_stop_are_dropped():
    scheduler = scheduler_for("prefill", Limits(4, 8, 8, 8), eager_speculator(DraftModelProposer()))
    scheduler.add(one := sequence("a", [1], stop=(9,)))
    assert scheduler.schedule().plan[0].num_drafts == 3
    assert scheduler.apply(Sampled([[5, 9, 6]])) == [(one, [5, 9])]


def test_steps_that_speculate_overlap_and_shift_by_the_drafts_that_stand():
    scheduler, device = (
        scheduler_for("prefill", Limits(4, 64, 8, 8), eager_speculator(DraftModelProposer())),
        FakeDevice(Limits(4, 0, 0, 0)),
    )
    scheduler.add(one := sequence("a", [1, 2], 200))
    last, moves = scheduler.schedule().plan, []
    while following := scheduler.schedule().plan:
        [(_, tokens)] = scheduler.apply(device.run(last))
        if last[0].num_drafts and following[0].num_drafts:
            moves.append(len(tokens) - 1)
        last = following
    scheduler.apply(device.run(last))
    assert one.token_ids[2:] == expected_tokens([1, 2], one.params)
    assert len(moves) > 20
    assert {0, 1, 2} <= set(moves)


def test_work_per_step_does_not_grow_with_the_queue():
    def lines_run(queued):
        scheduler, lines = scheduler_for("prefill", Limits(4, 64, 4, 16)), []
        for index in range(queued):
            scheduler.add(sequence(str(index), [index] * 9))

        def trace(frame, *_):
            lines.append(
                frame.f_globals["__name__"].startswith(("kvengine", "prefill_worker", "decode_worker"))
            )
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        for _ in range(20):
            step(scheduler)
            assert scheduler.backlog_tokens > 0 > scheduler.spare_blocks
        sys.settrace(previous)
        return sum(lines)

    assert lines_run(100) == lines_run(10_000) > 0


def crowded(**second):
    """Two sequences that each need all of the pool by their end."""
    scheduler, device = scheduler_for("prefill", Limits(4, 12, 8, 64)), FakeDevice(Limits(4, 0, 0, 0))
    sequences = [sequence("a", [1] * 16, 32, **second), sequence("b", [2] * 16, 32)]
    for one in sequences:
        scheduler.add(one)
    ended = []
    while len(ended) < 2:
        ended += [
            one.key for one, _ in scheduler.apply(device.run(scheduler.schedule().plan)) if one.finished
        ]
    for one in sequences:
        assert one.token_ids[16:] == expected_tokens(one.token_ids[:16], one.params)
    return scheduler, ended


def test_batch_work_is_preempted_first_even_if_it_is_older():
    assert crowded()[1] == ["a", "b"]
    assert crowded(batch=True)[1] == ["b", "a"]


def test_a_prompt_gets_only_the_time_that_the_streams_target_leaves():
    scheduler = scheduler_for("decode", Limits(4, 256, 8, 128))
    scheduler.step_times.cost = StepCost(step=0.01, token=0.002)
    scheduler.add(sequence("stream", [1], 10, first_token_seconds=5, per_token_seconds=0.05))
    step(scheduler)
    scheduler.add(sequence("long", range(200)))
    assert step(scheduler) == [("stream", 1), ("long", 16)]


def test_batch_streams_all_decode_beside_one_that_was_handed_over():
    scheduler = scheduler_for("decode", Limits(4, 64, 16, 32))
    for key in "abcdefgh":
        scheduler.reserve(sequence(key, [1, 2], received_kv=True, batch=key != "a"))
        scheduler.resume(key, [3])
    assert step(scheduler) == [(key, 1) for key in "abcdefgh"]


def test_a_backlog_of_batch_prompts_does_not_lengthen_a_streams_steps():
    scheduler = scheduler_for("decode", Limits(4, 1024, 8, 128))
    scheduler.step_times.cost = StepCost(step=0.01, token=0.002)
    scheduler.add(sequence("stream", [1], 10, first_token_seconds=1, per_token_seconds=0.03))
    step(scheduler)
    scheduler.add(sequence("long", range(4000), batch=True))
    assert step(scheduler) == [("stream", 1), ("long", 7)]
