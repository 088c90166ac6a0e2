"""`python -m kvbench.placing`: the CPU time of a placement and of a token, among ever more workers.

It is the thread's own time, so another process on the core does not count.
"""

import math
import random
import time
from typing import Any

from kvrelay.figures import percentiles, print_table
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.dispatcher import Dispatcher, Patience
from router.dispatch.jobs import Job, Origin
from router.dispatch.prefix import Prefix
from router.dispatch.workers import WorkerView

_COST = (0.006, 2e-5, 5e-6, 4e-8, 1e-9)
_TARGETS = pb.Targets(first_token_seconds=1, per_token_seconds=0.03)
_JOBS, _PROMPT_TOKENS, _BLOCK_SIZE, _PLACES = 1000, 4096, 16, 256
_STREAMS, _STEPS = 64, 200
_ADAPTERS, _SLOTS = 1000, 8


class _Discard:
    """An `Output`."""

    def push(self, token_ids: list[int], report: pb.Event.Tokens) -> bool:
        return False

    def set_origin(self, origin: Origin) -> None:
        pass


def seconds_per_placement(workers: int, *, is_full: bool = False, adapters: int = 0) -> list[float]:
    """Every worker has the prompts' common start, and one has half of each.

    If it `is_full`, each job first finds no place, and is placed on the report of a worker that has one.
    """
    rng, dispatcher = random.Random(0), Dispatcher("adaptive", Patience(math.inf, math.inf), 0)
    start, views, times = rng.choices(range(30_000), k=256), [], []
    for index in range(workers):
        views.append(view := _worker(rng, index, is_full, adapters))
        dispatcher.add_worker(view)
        dispatcher.workers.note_cache(view, pb.CacheNews(stored=Prefix(start, "").hashes(_BLOCK_SIZE)))
    for index in range(_JOBS):
        job = _job(
            index,
            start + rng.choices(range(30_000), k=_PROMPT_TOKENS - len(start)),
            adapters and 1 + rng.randrange(adapters),
        )
        names, freed = job.prefix.hashes(_BLOCK_SIZE), rng.choice(views)
        dispatcher.workers.note_cache(rng.choice(views), pb.CacheNews(stored=names[: len(names) // 2]))
        before, after = pb.AttachResponse(load=freed.load), pb.AttachResponse(load=freed.load)
        after.load.running -= is_full
        started = time.thread_time()
        dispatcher.submit([job])
        if is_full:
            dispatcher.on_report(freed, after, 0)
        times.append(time.thread_time() - started)
        assert job.owner
        dispatcher.cancel([job.id])
        dispatcher.on_report(freed, before, 0)
        for view in dispatcher.take_addressees():
            view.take_outbox()
    return times


def seconds_per_token(workers: int) -> float:
    """From the bytes of a step's report to `Output.push`."""
    rng, dispatcher = random.Random(0), Dispatcher("adaptive", Patience(math.inf, math.inf), 0)
    dispatcher.add_worker(view := _worker(rng, 0, False))
    dispatcher.submit(jobs := [_job(index, [index] * 16) for index in range(_STREAMS)])
    for index in range(1, workers):
        dispatcher.add_worker(_worker(rng, index, False))
    times = []
    for position in range(16, 16 + _STEPS):
        tokens = pb.Event.Tokens(position=position, token_ids=[1000])
        events = [pb.Event(key=job.owner.key, tokens=tokens) for job in jobs if job.owner]
        message, started = pb.AttachResponse(events=events).SerializeToString(), time.thread_time()
        dispatcher.on_report(view, pb.AttachResponse.FromString(message), 0)
        times.append((time.thread_time() - started) / _STREAMS)
    assert all(job.length == 16 + _STEPS for job in jobs)
    return percentiles(times, 50)[0]


def _job(index: int, prompt: list[int], adapter: int = 0) -> Job:
    sequence = pb.SequenceSpec(token_ids=prompt, prompt_length=len(prompt), targets=_TARGETS)
    sequence.sampling.max_tokens = 256
    if adapter:
        sequence.adapter.id, sequence.adapter.rank = str(adapter), 16
    output: Any = _Discard()
    return Job(f"cmpl-{index:024x}", sequence, output, prefix=Prefix(prompt, ""))


def _worker(rng: random.Random, index: int, is_full: bool, adapters: int = 0) -> WorkerView:
    limits: Any = {"max_sequences": _PLACES, "max_step_tokens": 2048, "max_sequence_tokens": 8192}
    info = pb.WorkerInfo(
        id=str(index), role=("prefill", "decode")[index % 2], block_size=_BLOCK_SIZE, **limits
    )
    streams = rng.randrange(100) * (index % 2)
    load = pb.WorkerLoad(running=streams, streams=streams, stream_tokens=streams * 1000, step_cost=_COST)
    load.kv_blocks_spare, load.running = 10_000, _PLACES if is_full else streams
    if adapters:
        info.max_loras, info.max_lora_rank = _SLOTS, 16
        load.adapters_loaded.extend(str(1 + one) for one in rng.sample(range(adapters), _SLOTS))
        load.adapters_running.extend(load.adapters_loaded[: rng.randint(0, _SLOTS)])
    return WorkerView(str(index), info, load)


if __name__ == "__main__":
    rows = []
    for count in (2, 10, 24, 1000, 10_000):
        figures = [
            f"{seconds * 1e6:.0f}"
            for is_full, adapters in ((False, 0), (True, 0), (False, _ADAPTERS))
            for seconds in percentiles(
                seconds_per_placement(count, is_full=is_full, adapters=adapters), 50, 99
            )
        ]
        rows.append((str(count), *figures, f"{seconds_per_token(count) * 1e6:.2f}"))
    heads = ["Median, µs", "p99, µs", "When full: median", "p99", f"{_ADAPTERS} adapters: median", "p99"]
    print_table(["Workers", *heads, "A token, µs"], rows)
