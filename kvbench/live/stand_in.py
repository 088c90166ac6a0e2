"""A worker that computes nothing: it speaks the protocol, and gives every sequence a token in each step."""

import asyncio
import json
import random
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvloop

from kvrelay.config import load_settings
from kvrelay.network import Network
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs

_PLENTY = 1 << 20
# Faster than any GPU. With no pause at all, a reply would end before the next request arrived.
STEP_SECONDS = 0.002
_MAX_SEQUENCE_TOKENS = 1 << 18


class StandIn(stubs.WorkerServiceServicer):
    """Each router's sequences take steps of their own."""

    def __init__(self, role: str, vocab_size: int, step_seconds: float = STEP_SECONDS) -> None:
        self._info = pb.WorkerInfo(
            id=role,
            role=role,
            vocab_size=vocab_size,
            max_sequence_tokens=_MAX_SEQUENCE_TOKENS,
            block_size=16,
            kv_blocks_total=_PLENTY,
            max_sequences=_PLENTY,
            max_step_tokens=_PLENTY,
        )
        self._step_seconds = step_seconds

    async def start(self, network: Network) -> str:
        self.server = network.server()
        stubs.add_WorkerServiceServicer_to_server(self, self.server)
        address = network.bind(self.server, "127.0.0.1", 0, "")
        await self.server.start()
        return address

    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Any) -> None:  # type: ignore[override]
        await _Link(self._info, self._step_seconds).serve(requests, context)


class _Link:
    def __init__(self, info: pb.WorkerInfo, step_seconds: float) -> None:
        self._info, vocab_size = info, info.vocab_size
        self._vocabulary, self._events, self._news = range(vocab_size), list[pb.Event](), asyncio.Event()
        # The positions that each sequence has yet to fill.
        self._running: dict[str, range] = {}
        self._received: dict[str, range] = {}
        # For those that want log-probabilities: each token's, and how many of the prompt's are still owed.
        self._scores: dict[str, tuple[pb.Score, int]] = {}
        self._step_seconds = step_seconds

    async def serve(self, requests: AsyncIterator[pb.AttachRequest], context: Any) -> None:
        stepping = asyncio.create_task(self._step(context))
        try:
            async for request in requests:
                for command in request.commands:
                    self._handle(command.key, command)
                self._news.set()
        finally:
            stepping.cancel()

    def _handle(self, key: str, command: pb.Command) -> None:
        def positions(sequence: pb.SequenceSpec) -> range:
            return range(len(sequence.token_ids), sequence.prompt_length + sequence.sampling.max_tokens)

        sequence = command.submit.sequence if command.HasField("submit") else command.receive.sequence
        if sequence.sampling.HasField("logprobs"):
            count = sequence.sampling.logprobs
            score = pb.Score(logprob=-1 / 3, top_ids=range(count), top_logprobs=[-1 / 3] * count)
            self._scores[key] = score, sequence.score_prompt * (sequence.prompt_length - 1)
        match command.WhichOneof("kind"):
            case "submit":
                self._running[key] = positions(command.submit.sequence)[
                    : 1 if command.submit.hand_off else None
                ]
                self._events += pb.Event(key=key, accepted={}), pb.Event(key=key, admitted={})  # type: ignore[arg-type]
            case "receive":
                self._received[key] = positions(command.receive.sequence)[1:]
                self._events += pb.Event(key=key, accepted={}), pb.Event(key=key, arrived={"tokens": _PLENTY})  # type: ignore[arg-type]
            case "resume":
                self._running[key] = self._received.pop(key)
            case "release":
                self._running.pop(key, None)
                self._received.pop(key, None)
                self._scores.pop(key, None)

    async def _step(self, context: Any) -> None:
        load, rng = pb.WorkerLoad(kv_blocks_spare=_PLENTY), random.Random(0)
        writing = asyncio.ensure_future(context.write(pb.AttachResponse(info=self._info, load=load)))
        while True:
            while not (self._running or self._events):
                self._news.clear()
                await self._news.wait()
            report, self._events = pb.AttachResponse(load=load, events=self._events), []
            for key, positions in self._running.items():
                tokens = report.events.add(key=key).tokens
                tokens.position, tokens.paused = positions[0], len(positions) == 1
                tokens.token_ids.append(rng.choice(self._vocabulary))
                if key in self._scores:
                    score, owed = self._scores[key]
                    tokens.scores.append(score)
                    tokens.prompt_scores.extend([score] * owed)
                    self._scores[key] = score, 0
            self._running = {key: left[1:] for key, left in self._running.items() if len(left) > 1}
            await asyncio.gather(writing, asyncio.sleep(self._step_seconds))
            writing = asyncio.ensure_future(context.write(report))


async def _serve(vocab_size: int, step_seconds: float) -> None:
    """Prints the addresses of one stand-in for each role, and ends with its standard input."""
    workers, network = (
        [StandIn(role, vocab_size, step_seconds) for role in ("prefill", "decode")],
        Network(load_settings({"model": "none"})),
    )
    print(json.dumps([await worker.start(network) for worker in workers]), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
