"""Sends one load, and keeps what became of each request."""

import asyncio
import itertools
import math
import random
import sys
import time
import uuid
from collections.abc import Callable

from kvbench.load.outcome import Outcome, Targets
from kvbench.load.plan import Load
from kvbench.load.sender import Sender
from kvsim.workloads.request import Request

_WATCH_SECONDS = 0.05


class Run:
    def __init__(self, load: Load, targets: Targets, rate: float | None = None) -> None:
        self.load, self.targets, self.rate = load, targets, rate
        self.outcomes: list[Outcome] = []
        self.ended = self.failed = self._ended_and_missed = 0
        self.seconds = self.cpu_seconds = 0.0
        self._in_flight: dict[int, Outcome] = {}
        self._started = time.perf_counter()

    def clock(self) -> float:
        return time.perf_counter() - self._started

    def misses(self) -> int:
        """So far, with those in flight that are already too late."""
        now = self.seconds or self.clock()
        doomed = sum(outcome.has_missed(self.targets, now) for outcome in self._in_flight.values())
        return self._ended_and_missed + doomed

    async def send(self, sender: Sender, goes_on: Callable[["Run"], bool] = lambda _: True) -> None:
        """Asks `goes_on` many times a second. Stopping cancels the requests in flight."""
        self._started, cpu_before = time.perf_counter(), time.thread_time()
        sending = asyncio.create_task(self._send_all(sender))
        try:
            while not sending.done() and goes_on(self):
                await asyncio.wait([sending], timeout=_WATCH_SECONDS)
        finally:
            self.seconds, self.cpu_seconds = self.clock(), time.thread_time() - cpu_before
            sending.cancel()
            await asyncio.wait([sending])
        if not sending.cancelled():
            sending.result()

    async def _send_all(self, sender: Sender) -> None:
        load, salt = self.load, uuid.uuid4().hex  # No run finds an earlier one's prompts in a cache.
        places = asyncio.Semaphore(load.concurrency or sys.maxsize)
        async with asyncio.TaskGroup() as streams:
            if load.concurrency and load.pause_seconds:
                for first in range(load.concurrency):
                    streams.create_task(self._take_turns(sender, salt, first, load.concurrency))
                return
            for number in itertools.islice(itertools.count(), load.requests):
                await places.acquire()
                if (now := self.clock()) >= (load.seconds or math.inf):
                    break
                request = load.mix(number, now)
                prompt = request.prompt(sender.vocabulary, salt)
                await asyncio.sleep(request.arrival_seconds - self.clock())
                stream = streams.create_task(self._send_one(sender, request, prompt))
                stream.add_done_callback(lambda _: places.release())

    async def _take_turns(self, sender: Sender, salt: str, first: int, stride: int) -> None:
        load, draw = self.load, random.Random(f"pauses {first}")
        for number in range(first, load.requests or sys.maxsize, stride):
            await asyncio.sleep(draw.expovariate(1 / load.pause_seconds) * (number > first))
            if (now := self.clock()) >= (load.seconds or math.inf):
                break
            request = load.mix(number, now)
            await self._send_one(sender, request, request.prompt(sender.vocabulary, salt))

    async def _send_one(self, sender: Sender, request: Request, prompt: list[int]) -> None:
        outcome = self._in_flight[request.number] = Outcome(request, self.clock())
        self.outcomes.append(outcome)
        await sender.send(prompt, outcome, self.clock)
        del self._in_flight[request.number]
        self.ended += 1
        self.failed += outcome.failure is not None
        self._ended_and_missed += outcome.has_missed(self.targets, self.clock())
