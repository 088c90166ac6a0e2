"""The dispatcher alone, with made-up reports."""

from unittest.mock import Mock

import pytest

from kvrelay.blocks import in_bounded_group
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch import dispatcher as dispatching
from router.dispatch.dispatcher import Dispatcher, Patience
from router.dispatch.jobs import Job, Origin
from router.dispatch.prefix import Prefix
from router.dispatch.workers import WorkerView


def full_fleet(placement, count):
    dispatcher = Dispatcher(placement, Patience(60, 60), 0)
    return dispatcher, [add_worker(dispatcher, str(index)) for index in range(count)]


def new_job(prompt=(1,), **more):
    targets = pb.Targets(first_token_seconds=1, per_token_seconds=1)
    sequence = pb.SequenceSpec(
        token_ids=prompt, prompt_length=len(prompt), sampling={"max_tokens": 9}, targets=targets
    )
    return Job("job", sequence, Mock(), **more)


def add_worker(dispatcher, name, role="decode", running=4, **info):
    limits = {"block_size": 16, "max_sequences": 4, "max_step_tokens": 64, "max_sequence_tokens": 999}
    load = pb.WorkerLoad(running=running, kv_blocks_spare=99, step_cost=[0.01, 1e-4])
    dispatcher.add_worker(worker := WorkerView("", pb.WorkerInfo(id=name, role=role, **limits | info), load))
    return worker


def report(dispatcher, worker, **load):
    dispatcher.on_report(worker, pb.AttachResponse(load={"running": 4, "kv_blocks_spare": 99} | load), 0)


@pytest.mark.parametrize("placement", ["adaptive", "colocated"])
@pytest.mark.parametrize("freed", [0, 150, 299])
def test_placement_runs_again_only_when_room_was_gained(placement, freed, monkeypatch):
    monkeypatch.setattr(dispatching, "choose_route", choose := Mock(wraps=dispatching.choose_route))
    dispatcher, workers = full_fleet(placement, 300)
    dispatcher.submit([job := new_job()])
    for step in range(3):
        for worker in workers:
            report(dispatcher, worker, steps=step, kv_blocks_spare=99 - step)
    assert choose.call_count == 1
    report(dispatcher, workers[freed], running=3)
    assert job.owner.worker is workers[freed]


def test_the_total_moved_outlives_the_workers():
    dispatcher, (first, second) = full_fleet("adaptive", 2)
    for worker, received in ((first, 100), (first, 300), (second, 50)):
        report(dispatcher, worker, kv_bytes_received=received)
    dispatcher.remove_worker(first)
    assert dispatcher.totals["kv_bytes_moved"] == 350


def test_a_hand_off_finds_its_two_workers_among_many_that_are_full():
    dispatcher, decoders = full_fleet("strict", 200)
    prefillers = [add_worker(dispatcher, f"p{index}", "prefill") for index in range(200)]
    dispatcher.submit([job := new_job()])
    report(dispatcher, decoders[77], running=3)
    for now in range(1, 60):
        dispatcher.tick(now)
    assert not job.owner
    report(dispatcher, prefillers[133], running=3)
    assert (job.owner.worker, job.receiver.worker) == (prefillers[133], decoders[77])


def test_the_one_worker_with_a_jobs_weights_is_found_without_a_look_at_the_rest(monkeypatch):
    dispatcher, _ = full_fleet("adaptive", 300)
    only, looks, fits = add_worker(dispatcher, "only", running=0, weights_id="old"), [], Job.can_run_on
    monkeypatch.setattr(Job, "can_run_on", lambda job, worker: looks.append(worker) or fits(job, worker))
    dispatcher.submit([job := new_job(origin=Origin("old", ""))])
    assert job.owner.worker is only
    assert len(looks) == 2


@pytest.mark.parametrize("blocks_to_resume", [0, 1])
def test_the_worker_with_a_prompts_prefix_is_found_among_many(blocks_to_resume):
    dispatcher, prompt = Dispatcher("adaptive", Patience(60, 60), 0), range(900)
    workers = [
        add_worker(dispatcher, str(index), running=0, blocks_to_resume=blocks_to_resume)
        for index in range(99)
    ]
    hashes = (prefix := Prefix(prompt, "")).hashes(16)
    checkpoints = [in_bounded_group(hashes[39])] * blocks_to_resume
    dispatcher.workers.note_cache(workers[50], pb.CacheNews(stored=hashes[:40] + checkpoints))
    for worker in workers[60:70]:
        dispatcher.workers.note_cache(worker, pb.CacheNews(stored=hashes[:10]))
    dispatcher.submit([job := new_job(prompt, prefix=prefix)])
    assert job.owner.worker is workers[50]


def test_a_router_asks_to_hear_of_room_only_while_it_lacks_some():
    dispatcher, [worker] = full_fleet("adaptive", 1)

    def wants_room():
        pace = worker.take_outbox().pace
        assert pace.news_seconds
        return pace.room_seconds < pace.news_seconds

    assert not wants_room()
    dispatcher.submit([job := new_job()])
    assert wants_room()
    dispatcher.cancel([job.id])
    dispatcher.on_report(worker, pb.AttachResponse(load=worker.load), 5)
    assert not wants_room()


def test_a_report_with_no_load_leaves_the_last_one_standing():
    dispatcher, [worker] = full_fleet("adaptive", 1)
    dispatcher.on_report(worker, pb.AttachResponse(events=[{"key": "gone", "tokens": {"token_ids": [1]}}]), 0)
    assert worker.sequences == 4


@pytest.mark.parametrize("count", [2, 300])
def test_a_workers_share_of_time_is_right_at_any_pace_and_fades_in_silence(count):
    dispatcher, (worker, *_) = full_fleet("adaptive", count)
    for tick in range(1, 400):
        now = tick / 5
        if now < 40 and now - worker.heard_at >= worker.pace.news_seconds:
            dispatcher.on_report(worker, pb.AttachResponse(load={"prompt_seconds": 0.9 * now}), now)
        dispatcher.tick(now)
        if 20 < now < 40:
            assert worker.prompt_share == pytest.approx(0.9, abs=0.05)
    assert worker.prompt_share < 0.01
