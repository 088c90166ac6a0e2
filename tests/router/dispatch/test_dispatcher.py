"""The dispatcher alone, with made-up reports."""

from unittest.mock import Mock

import pytest

from kvrelay.v1 import worker_pb2 as pb
from router.dispatch import dispatcher as dispatching
from router.dispatch.dispatcher import Dispatcher, Patience
from router.dispatch.jobs import Job
from router.dispatch.workers import WorkerView


def full_fleet(placement, count):
    dispatcher = Dispatcher(placement, Patience(60, 60), 0)
    for index in range(count):
        info = pb.WorkerInfo(
            id=str(index),
            role="decode",
            block_size=16,
            max_sequences=4,
            max_step_tokens=64,
            max_sequence_tokens=99,
        )
        dispatcher.add_worker(WorkerView("", info, pb.WorkerLoad(running=4, kv_blocks_spare=99)))
    return dispatcher, list(dispatcher.workers)


def report(dispatcher, worker, **load):
    dispatcher.on_report(worker, pb.AttachResponse(load={"running": 4, "kv_blocks_spare": 99} | load), 0)


@pytest.mark.parametrize("placement", ["adaptive", "colocated"])
@pytest.mark.parametrize("freed", [0, 150, 299])
def test_placement_runs_again_only_when_room_was_gained(placement, freed, monkeypatch):
    monkeypatch.setattr(dispatching, "choose_route", choose := Mock(wraps=dispatching.choose_route))
    dispatcher, workers = full_fleet(placement, 300)
    targets = pb.Targets(first_token_seconds=1, per_token_seconds=1)
    sequence = pb.SequenceSpec(token_ids=[1], prompt_length=1, sampling={"max_tokens": 9}, targets=targets)
    dispatcher.submit([job := Job("job", sequence, Mock())])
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
