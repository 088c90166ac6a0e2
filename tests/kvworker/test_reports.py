"""The reporting rule alone, under a made-up clock."""

import math

from kvrelay.blocks import DEVICE
from kvrelay.v1 import worker_pb2 as pb
from kvworker.reports import TURN_SECONDS, Reports

STEP = 0.01


class Worker:
    def __init__(self, **paces):
        self.reports, self.now, self.load, self.counted = Reports(), 0.0, pb.WorkerLoad(running=4), 0
        self.sent = {router: [] for router in paces}
        for router, pace in paces.items():
            self.reports.attach(router, self._count(), self.now)
            self.reports.note_written(router)
            if pace:
                self.reports.set_pace(router, pb.Pace(news_seconds=pace[0], room_seconds=pace[1]))

    def step(self, *owners, **load):
        self.run(STEP)
        self.load.MergeFrom(pb.WorkerLoad(steps=self.load.steps + 1, **load))
        for owner in owners:
            self.reports.outbox(owner).events.add(key=owner, tokens={"token_ids": [1]})
        self.reports.note_change()
        self.send()

    def run(self, seconds):
        end = self.now + seconds
        while self.reports.next_turn_at <= end:
            self.now = max(self.now, self.reports.next_turn_at)
            self.send()
        self.now = end

    def send(self):
        for router, report in self.reports.take(self.now, self._count):
            self.sent[router].append(report)
            self.reports.note_written(router)

    def loads(self, router):
        return [report.load for report in self.sent[router] if report.HasField("load")]

    def _count(self):
        self.counted += 1
        return pb.WorkerLoad.FromString(self.load.SerializeToString())


def test_tokens_go_to_their_owner_and_news_at_each_routers_pace():
    worker = Worker(owner=(0.2, 0.2), other=(0.2, 0.2))
    for _ in range(100):
        worker.step("owner")
    assert [len(report.events) for report in worker.sent["owner"]] == [1] * 100
    assert 5 <= len(worker.loads("owner")) <= 10
    assert 4 <= len(worker.sent["other"]) <= 5
    assert not any(report.events for report in worker.sent["other"])
    assert worker.counted < 20


def test_a_router_that_sets_no_pace_gets_the_load_in_every_report():
    worker = Worker(old=None)
    for _ in range(5):
        worker.step("old")
    assert [report.load.steps for report in worker.sent["old"]] == [1, 2, 3, 4, 5]


def test_the_last_change_is_told_and_then_an_idle_worker_is_silent():
    worker = Worker(router=(1, 1))
    worker.step()
    for _ in range(10):
        worker.run(1)
        worker.reports.note_change()
    worker.run(1)
    assert worker.loads("router") == [worker.load]
    assert worker.reports.next_turn_at == math.inf


def test_room_is_told_promptly_to_those_that_want_it_and_in_turn():
    worker = Worker(first=(1, 0.001), second=(1, 0.001), third=(1, 0.001), content=(1, 1))
    worker.step()
    assert not any(worker.sent.values())
    worker.step(running=3)
    assert [len(sent) for sent in worker.sent.values()] == [1, 0, 0, 0]
    worker.run(1.1 * TURN_SECONDS)
    assert [len(sent) for sent in worker.sent.values()] == [1, 1, 0, 0]
    worker.load.running = 4  # One of those has taken it.
    worker.reports.note_change()
    worker.run(0.5)
    assert [len(sent) for sent in worker.sent.values()] == [1, 1, 0, 0]


def test_many_routers_cost_a_bounded_number_of_reports_and_none_is_starved():
    worker = Worker(**{f"router{index}": (0.05, 0.05) for index in range(60)})
    for _ in range(100):
        worker.step()
    counts = [len(sent) for sent in worker.sent.values()]
    assert sum(counts) <= 1 / TURN_SECONDS
    assert 3 <= min(counts) <= max(counts) <= 4


def test_a_slow_router_gets_one_longer_report_and_holds_up_no_other():
    worker = Worker(slow=(1, 1), fast=(1, 1))
    worker.reports.owe_news("slow")
    assert len(worker.reports.take(0, lambda: worker.load)) == 1
    for _ in range(3):
        worker.step("slow", "fast")
    worker.reports.note_written("slow")
    worker.send()
    assert [[len(report.events) for report in sent] for sent in worker.sent.values()] == [[3], [1, 1, 1]]


def test_a_large_cache_comes_in_parts_and_changes_that_cancel_never_come():
    worker = Worker(router=(1, 1))
    for name in range(10_000):
        worker.reports.kv_events.note(name, DEVICE)
    worker.reports.kv_events.note(0, None)
    worker.step()
    worker.run(1)
    while worker.reports.owes("router"):
        worker.send()
    caches = [report.cache for report in worker.sent["router"]]
    assert len(caches) == 3
    assert sorted(name for cache in caches for name in cache.stored) == [*range(1, 10_000)]
    assert not any(cache.evicted for cache in caches)
