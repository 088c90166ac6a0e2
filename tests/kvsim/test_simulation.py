import os
import subprocess
import sys
from collections import Counter

import pytest

from decode_worker.incoming import IncomingSequences
from kvengine.cache import states
from kvengine.cache.manager import CacheManager
from kvengine.cache.tiers import Tiers
from kvengine.cache.windows import WindowCache
from kvengine.plan import StateSlots
from kvengine.scheduling.scheduler import Scheduler
from kvsim.__main__ import main
from kvsim.faults.run import run_seed
from kvworker.transfers import Transfers
from router.dispatch import jobs
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.waiting import Waiting
from tests.support.variants import long

SEEDS = range(500)


def test_every_seed_passes_and_together_they_reach_the_hard_paths():
    outcomes = [run_seed(seed) for seed in SEEDS]
    assert {outcome.seed: outcome.failure for outcome in outcomes if outcome.failure} == {}
    counts = sum((outcome.counts for outcome in outcomes), Counter())
    # About half of what they reach, so that a change of policy does not trip this but a dead path does.
    least = {
        "failovers": 600,
        "migrations": 25,
        "tails pulled": 15,
        "preemptions": 150,
        "suspects run alone": 150,
        "refusals": 40,
        "tokens from host memory": 300,
        "tokens from disk": 100,
        "tokens from a peer": 30,
        "prefixes handed on": 100,
        "drafts accepted": 350,
        "chunks behind drafts": 700,
        "failed transfers": 200,
        "overlapped steps": 7000,
        "workers drained": 200,
        "killers aborted": 120,
        "innocents finished": 1700,
        "innocents unavailable": 6,
    }
    assert {name: counts[name] for name in least if counts[name] < least[name]} == {}
    assert sum(name.startswith("fault: ") for name in counts) == 11


def test_a_seed_replays_identically_under_any_hash_seed_and_without_torch():
    script = (
        "import sys; from kvsim.faults.run import run_seed\n"
        "for seed in range(12): run_seed(seed, print)\n"
        "assert not {'torch', 'kvctl'} & set(sys.modules)"
    )
    lines = []
    for seed in range(12):
        assert run_seed(seed, lines.append) == run_seed(seed)
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.splitlines() == lines


def free_blocks_under_a_step(patch):
    def release(self, sequence):
        self.cache.release(self.cache.detach(sequence))

    patch.setattr(Scheduler, "_release", release)


def release_the_source_at_once(patch):
    patch.setattr(
        Dispatcher, "_release_source_if_copied", lambda self, job: job.source and self._release(job.source)
    )


def drop_a_token_on_requeue(patch):
    requeue = Dispatcher._requeue

    def forgetful(self, job):
        if job.length > job.sequence.prompt_length:
            job.sequence.token_ids.pop()
        requeue(self, job)

    patch.setattr(Dispatcher, "_requeue", forgetful)


def skip_the_pull_of_the_tail(patch):
    pull = IncomingSequences._pull

    def hasty(self, key):
        incoming = self.incoming[key]
        if incoming.new_token_ids is None or incoming.group:
            return pull(self, key)
        incoming.transfer.arrived = True
        return self._advance(key)

    patch.setattr(IncomingSequences, "_pull", hasty)


def send_kv_before_it_is_computed(patch):
    async def stored(self, want, beyond):
        return want.tokens.stop, self._on_offer(want).blocks

    patch.setattr(Transfers, "stored", stored)


def keep_the_slots_old_state(patch):
    pull = IncomingSequences._pull

    def without_state(self, key):
        if not (self.incoming[key].group and self._scheduler.limits.has_state):
            return pull(self, key)
        self.incoming[key].transfer.arrived = True
        return self._advance(key)

    patch.setattr(IncomingSequences, "_pull", without_state)


def publish_checkpoints_that_no_step_wrote(patch):
    patch.setattr(states, "StateSlots", lambda source, target, checkpoints=(): StateSlots(source, target))


def send_part_of_the_window(patch):
    tokens_to_send = WindowCache.tokens_to_send
    patch.setattr(WindowCache, "tokens_to_send", lambda self, computed: tokens_to_send(self, computed)[-1:])


def raise_on_each_piece(patch):
    patch.setattr(IncomingSequences, "accept_piece", lambda *_: {}["bug"])


def raise_once_all_has_arrived(patch):
    patch.setattr(
        IncomingSequences, "pull_ended", lambda self, key: self.incoming[key].transfer.tokens and {}["bug"]
    )


def never_call_followers(patch):
    patch.setattr(Waiting, "call_followers", lambda self, leader: None)


def suspect_after_one_loss(patch):
    patch.setattr(jobs, "_LOSSES_TO_SUSPECT", 1)


def admit_others_beside_a_suspect(patch):
    patch.setattr(Scheduler, "_runs_isolated", False)


def write_to_blocks_that_are_being_saved(patch):
    allocate = Tiers.allocate
    patch.setattr(Tiers, "allocate", lambda self, group, count, _: allocate(self, group, count, set()))


def free_blocks_under_a_copy(patch):
    release = CacheManager.release
    patch.setattr(CacheManager, "release", lambda self, holding: release(self, holding._replace(copies=())))


def trust_a_failed_load(patch):
    finish = CacheManager.finish_copy
    patch.setattr(CacheManager, "finish_copy", lambda self, copy, _, time: finish(self, copy, 99, time))


def first_failure():
    return next(outcome for outcome in map(run_seed, SEEDS) if outcome.failure)


@pytest.mark.parametrize(
    ("plant", "checks"),
    [
        (free_blocks_under_a_step, {"blocks conserved"}),
        (release_the_source_at_once, {"source kept"}),
        (drop_a_token_on_requeue, {"same tokens"}),
        (skip_the_pull_of_the_tail, {"own KV"}),
        (send_kv_before_it_is_computed, {"own KV"}),
        (keep_the_slots_old_state, {"own state"}),
        (publish_checkpoints_that_no_step_wrote, {"own state"}),
        (send_part_of_the_window, {"own KV"}),
        (raise_on_each_piece, {"no exceptions"}),
        (raise_once_all_has_arrived, {"no exceptions"}),
        (never_call_followers, {"everything drains"}),
        (suspect_after_one_loss, {"killers aborted", "innocents spared"}),
        (admit_others_beside_a_suspect, {"suspects alone"}),
        (write_to_blocks_that_are_being_saved, {"own KV", "own state"}),
        (free_blocks_under_a_copy, {"own KV", "own state", "blocks conserved"}),
        long(trust_a_failed_load, {"own KV", "own state"}),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, checks):
    plant(monkeypatch)
    assert first_failure().failure.check in checks


def test_a_failure_names_its_seed_and_the_command_that_replays_it(monkeypatch, capsys):
    release_the_source_at_once(monkeypatch)
    seed = first_failure().seed
    assert main(["--seeds", str(seed + 1), "--processes", "1"]) == 1
    complaint, replay = capsys.readouterr().out.splitlines()[:2]
    assert complaint.startswith(f"seed {seed} fails 'source kept'")
    assert replay.endswith(f"python -m kvsim --seed {seed} --trace")
    assert main(replay.split()[-3:]) == 1
    assert complaint in capsys.readouterr().out.splitlines()[1:]


@pytest.mark.long
def test_seeds_spread_over_processes_give_the_same_counts(capsys):
    command = [sys.executable, "-m", "kvsim", "--seeds", "30", "--processes"]
    assert main(["--seeds", "30", "--processes", "1"]) == 0
    assert subprocess.check_output([*command, "2"], text=True) == capsys.readouterr().out
