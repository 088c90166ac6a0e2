"""The scheduler's use of the tiers, with copies that end when the test says so."""

import pytest

from kvengine.cache.limits import Limits
from kvengine.sampling.params import Sampling
from kvengine.sequence import LOADING, Sequence
from kvrelay.blocks import DEVICE, DISK, HOST
from kvrelay.step_time import StepCost
from kvsim.cluster.fake_device import HollowDevice
from kvworker.roles import scheduler_for

BLOCK_SECONDS = 4 * 0.001  # To compute one.


class Bench:
    def __init__(self, host, disk=0, blocks=16):
        limits = Limits(4, blocks, 2, 64, tier_blocks=((host, disk),))
        self.scheduler, self.device = scheduler_for("prefill", limits), HollowDevice(limits)
        self.scheduler.step_times.cost = StepCost(0.01, 0.001)
        self.cache, self.tiers, self.held = self.scheduler.cache, self.scheduler.cache.tiers, []
        self.holds, self.fails, self.seconds = (lambda copy: False), (lambda copy: False), 0

    def add(self, token, length=41, reply=1):
        key = f"{token} {length} {self.scheduler.tokens_generated}"
        self.scheduler.add(one := Sequence(key, [token] * length, length, Sampling(max_tokens=reply, seed=0)))
        return one

    def step(self):
        if plan := self.scheduler.schedule().plan:
            self.scheduler.apply(self.device.run(plan))
        while copies := self.tiers.take_copies():
            for copy in copies:
                self.held.append(copy) if self.holds(copy) else self.finish(copy)

    def finish(self, copy):
        count = len(copy.sources) * (not self.fails(copy))
        for one in self.cache.finish_copy(copy, count, self.seconds * len(copy.sources)):
            self.scheduler.end_load(one, has_failed=self.cache.loads[one].has_failed)

    def serve(self, *tokens):
        """Gives the tokens that the last prompt computed."""
        for token in tokens:
            before, one = self.scheduler.prompt_tokens_computed, self.add(token)
            while not one.finished:
                self.step()
        return self.scheduler.prompt_tokens_computed - before


def test_the_device_and_host_memory_together_hold_nearly_the_sum_of_their_blocks():
    bench = Bench(host=60, blocks=40)
    bench.serve(*range(8))
    assert [bench.serve(token) for token in range(8)] == [1] * 8


def test_nothing_is_copied_while_the_device_has_room():
    bench = Bench(host=60, blocks=40)
    bench.serve(1, 2, 3)
    assert bench.tiers.blocks_out == 0


def test_streams_go_on_while_a_prompt_waits_for_copies_that_never_end():
    bench = Bench(host=60, blocks=26)
    bench.serve(1, 2)
    stream = bench.add(3, length=2, reply=30)
    bench.step()
    bench.holds, prompt = lambda copy: True, bench.add(4)
    for _ in range(29):
        bench.step()
    assert stream.finished
    assert prompt.status is LOADING
    bench.scheduler.remove(prompt.key)
    assert bench.cache.pool.used
    for copy in bench.held:
        bench.finish(copy)
    assert bench.cache.pool.used == bench.scheduler.backlog_tokens == 0


@pytest.mark.parametrize(("tier", "sizes"), [(HOST, (60, 0)), (DISK, (20, 90))])
def test_a_slow_tier_is_passed_over_and_tried_again_later(tier, sizes):
    bench = Bench(*sizes)
    bench.serve(1, 2, 3, 4)
    bench.tiers.time_load(0, tier, 1, 1.5 * BLOCK_SECONDS)
    assert bench.serve(1) >= 37
    bench.serve(*[2, 3, 4, 1] * 2)
    assert bench.serve(2) == 1
    assert bench.cache.tokens_reused[tier]


def test_a_preempted_sequence_loads_what_it_had_computed():
    computed = []
    for host in (0, 30):
        bench = Bench(host, blocks=24)
        both = [bench.add(token, length=32, reply=60) for token in (1, 2)]
        while not all(one.finished for one in both):
            bench.step()
        assert bench.scheduler.preemptions == 1
        computed.append(bench.scheduler.prompt_tokens_computed - 64)
    assert computed[1] <= 12 < 40 <= computed[0]


def test_prompts_with_one_prefix_load_it_once():
    bench = Bench(host=60, blocks=30)
    bench.serve(1, 2, 3, 4)
    both = [bench.add(1), bench.add(1, length=42)]
    while not all(one.finished for one in both):
        bench.step()
    assert bench.tiers.blocks_in == 10


def test_a_stuck_disk_leaves_half_of_host_memory_in_use():
    bench = Bench(host=60, disk=500)
    bench.holds = lambda copy: copy.target == DISK
    bench.serve(*range(20))
    assert bench.tiers.pools(0)[HOST].used == 30
    assert bench.serve(17) == 1


def test_a_full_disk_goes_on_with_the_blocks_that_it_has_and_grows_again_later():
    bench = Bench(host=20, disk=500)
    disk, bench.fails = (
        bench.tiers.pools(0)[DISK],
        lambda copy: copy.target == DISK and max(copy.targets) >= 50,
    )
    bench.serve(*range(20))
    assert 40 <= disk.cached <= 50
    assert bench.serve(16) == 1
    bench.fails = lambda copy: False
    bench.tiers.retry_disk()
    bench.serve(*range(20, 30))
    assert disk.cached > 100


def test_what_a_slow_disk_has_passed_over_is_written_later():
    bench = Bench(host=60, disk=500)
    bench.holds = lambda copy: copy.target == DISK
    bench.serve(*range(6))
    bench.holds = lambda copy: False
    while bench.held:
        bench.finish(bench.held.pop())
    bench.step()
    _, host, disk = bench.tiers.pools(0)
    assert set(host.cached_hashes) == set(disk.cached_hashes)
    assert disk.cached > 30


@pytest.mark.parametrize(("disk", "turns"), [(500, 2), (10, 99)], ids=["out of time", "out of space"])
def test_a_flush_that_cannot_save_all_saves_the_newest_prefix(disk, turns):
    bench = Bench(host=10, disk=disk, blocks=60)
    bench.serve(1, 2, 3)
    for _ in range(turns):
        bench.tiers.flush()
        bench.step()
    newest = bench.add(3)
    assert set(bench.tiers.pools(0)[DISK].cached_hashes) == {newest.block_hash(at, 4) for at in range(10)}
    assert bench.tiers.is_flushed == (turns == 99)


def test_a_reset_forgets_copies_that_are_under_way():
    bench = Bench(host=60, disk=60)
    bench.serve(1, 2)
    bench.holds = lambda copy: True
    bench.tiers.flush()
    bench.step()
    bench.tiers.forget_cache()
    assert bench.held
    for copy in bench.held:
        bench.finish(copy)
    assert [bench.tiers.pools(0)[tier].cached for tier in (DEVICE, HOST, DISK)] == [0, 0, 0]
