"""A worker that computes nothing, and gives every sequence a token in each step.

It serves any number of routers, and reports to them as a real worker does.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import uvloop

from kvrelay.config import load_settings
from kvrelay.network import PROTOCOL_VERSION, Network
from kvrelay.tasks import until_one_ends
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvworker.reporter import Reporter
from kvworker.reports import Reports

_PLENTY = 1 << 20
# Faster than any GPU. With no pause at all, a reply would end before the next request arrived.
STEP_SECONDS = 0.002
_MAX_SEQUENCE_TOKENS = 1 << 18
# About Llama-3-8B on an H100, however long its own steps take.
_STEP_COST = (0.006, 2e-5, 5e-6, 4e-8, 1e-9)


@dataclass(slots=True)
class _Sequence:
    router: Hashable
    position: int
    end: int
    hands_off: bool
    score: pb.Score | None  # Of each token, if it wants them.
    prompt_scores_owed: int


class StandIn(stubs.WorkerServiceServicer):
    def __init__(
        self,
        role: str,
        vocab_size: int,
        step_seconds: float = STEP_SECONDS,
        *,
        name: str = "",
        max_sequences: int = _PLENTY,
    ) -> None:
        self._info = pb.WorkerInfo(
            id=name or role,
            role=role,
            protocol_version=PROTOCOL_VERSION,
            vocab_size=vocab_size,
            max_sequence_tokens=_MAX_SEQUENCE_TOKENS,
            block_size=16,
            kv_blocks_total=_PLENTY,
            max_sequences=max_sequences,
            max_step_tokens=_PLENTY,
        )
        self._step_seconds, self.resets = step_seconds, 0
        self._steps = self.tokens = 0
        self.next_token: Callable[[], int] = partial(random.Random(name).randrange, vocab_size)
        self._waiting: dict[str, _Sequence] = {}
        self._running: dict[str, _Sequence] = {}
        self._held: dict[str, _Sequence] = {}  # Before or after a transfer.
        self.is_draining = False
        self._next_step: asyncio.TimerHandle | None = None
        self._reports = Reports()
        self._reporter = Reporter(self._reports, self._load)

    async def start(self, network: Network) -> str:
        self.server = network.server()
        stubs.add_WorkerServiceServicer_to_server(self, self.server)
        address = network.bind(self.server, "127.0.0.1", 0, "")
        await self.server.start()
        return address

    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Any) -> None:  # type: ignore[override]
        async def obey() -> None:
            async for request in requests:
                if request.HasField("pace"):
                    self._reports.set_pace(router, request.pace)
                for command in request.commands:
                    self._handle(router, command.key, command)
                self._go_on()

        async def report() -> None:
            async for message in self._reporter.reports_for(router, self._is_drained):
                await context.write(message)

        self._reporter.attach(router := object(), self._info)
        try:
            await until_one_ends(obey(), report())
        finally:
            for place in (self._waiting, self._running, self._held):
                for key in [key for key, one in place.items() if one.router is router]:
                    del place[key]
            self._reporter.detach(router)
            self._go_on()

    def _is_drained(self) -> bool:
        return self.is_draining and not (self._waiting or self._running or self._held)

    def _load(self) -> pb.WorkerLoad:
        running, waiting = len(self._running) + len(self._held), len(self._waiting)
        return pb.WorkerLoad(
            running=running,
            waiting=waiting,
            streams=running + waiting,
            kv_blocks_spare=_PLENTY,
            steps=self._steps,
            tokens_generated=self.tokens,
            step_cost=_STEP_COST,
            draining=self.is_draining,
        )

    def _handle(self, router: Hashable, key: str, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "submit":
                self._waiting[key] = _sequence(router, command.submit.sequence, command.submit.hand_off)
                self._tell(router, key=key, accepted={})
            case "receive":
                self._held[key] = _sequence(router, command.receive.sequence, False)
                self._tell(router, key=key, accepted={})
                self._tell(router, key=key, arrived={"tokens": _PLENTY})
            case "resume":
                self._running[key] = self._held.pop(key)
                self._running[key].position += len(command.resume.token_ids)
            case "offer" if key in self._running:
                self._tell(router, key=key, admitted={})
            case "pause" if key in self._running:
                self._running[key].hands_off = True
            case "release":
                if any(place.pop(key, None) for place in (self._waiting, self._running, self._held)):
                    self._reports.owe_news(router)
            case "reset_prefix_cache":
                self.resets += 1
            case "drain":
                self.is_draining = True
                self._reports.owe_news_to_all()

    def _tell(self, router: Hashable, **event: Any) -> None:
        self._reports.outbox(router).events.add(**event)
        self._reports.owe_news(router)

    def _go_on(self) -> None:
        places = self._info.max_sequences - len(self._running) - len(self._held)
        for key in list(islice(self._waiting, max(0, places))):
            self._running[key] = self._waiting.pop(key)
            self._tell(self._running[key].router, key=key, admitted={})
        if self._running and not self._next_step:
            self._next_step = asyncio.get_running_loop().call_later(self._step_seconds, self._step)
        if self._is_drained():
            self._reports.owe_news_to_all()
        self._reporter.note_change()

    def _step(self) -> None:
        self._next_step, self._steps, self.tokens = None, self._steps + 1, self.tokens + len(self._running)
        outbox, next_token = self._reports.outbox, self.next_token
        for key, one in list(self._running.items()):
            event = outbox(one.router).events.add()
            event.key, tokens = key, event.tokens
            tokens.position, one.position = one.position, one.position + 1
            tokens.token_ids.append(next_token())
            if one.score:
                tokens.scores.append(one.score)
                tokens.prompt_scores.extend([one.score] * one.prompt_scores_owed)
                one.prompt_scores_owed = 0
            if one.hands_off or one.position == one.end:
                del self._running[key]
                self._reports.owe_news(one.router)
                if one.position < one.end:
                    tokens.paused, self._held[key] = True, one
        self._go_on()


def _sequence(router: Hashable, spec: pb.SequenceSpec, hands_off: bool) -> _Sequence:
    sampling, score = spec.sampling, None
    if sampling.HasField("logprobs"):
        count = sampling.logprobs
        score = pb.Score(logprob=-1 / 3, top_ids=range(count), top_logprobs=[-1 / 3] * count)
    end, owed = spec.prompt_length + sampling.max_tokens, spec.score_prompt * (spec.prompt_length - 1)
    return _Sequence(router, len(spec.token_ids), end, hands_off, score, owed)


async def _serve(options: argparse.Namespace) -> None:
    """Prints their addresses, then their total of tokens for each line of its input, with which it ends."""
    network, workers = Network(load_settings({"model": "none"})), []
    for index in range(options.workers):
        role = ("prefill", "decode")[index % 2]
        limits = {"name": f"{role}-{index}", "max_sequences": options.max_num_seqs}
        workers.append(StandIn(role, options.vocab_size, options.step_seconds, **limits))
    print(json.dumps([await worker.start(network) for worker in workers]), flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(sum(worker.tokens for worker in workers), flush=True)


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocab_size", type=int)
    parser.add_argument("step_seconds", type=float)
    parser.add_argument("--workers", type=int, default=2, help="half of each role")
    parser.add_argument("--max-num-seqs", type=int, default=_PLENTY)
    allow_many_sockets()
    uvloop.run(_serve(parser.parse_args()))


if __name__ == "__main__":
    main()
