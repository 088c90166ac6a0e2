"""Times the host's whole work for a decode step, from plan to report: `python -m kvbench.host_step`.

The device takes no time: graphs and kernels do nothing, and each stream "draws" a reply written beforehand.
A worker shares this work among three threads. Here one does it all, so nothing is hidden by a second core.
"""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from llguidance import LLMatcher
from tokenizers import Tokenizer
from torch import Tensor

from kvengine.backends.gpu.backend import TritonBackend
from kvengine.cache.limits import Limits
from kvengine.distributed.group import Group
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvengine.plan import Plan
from kvengine.platform.device import Device
from kvengine.runners.base import Pending
from kvengine.runners.device import DeviceRunner
from kvengine.sampling.logits_processor import LogitsProcessor
from kvrelay.blocks import blocks_for
from kvrelay.tracing import Tracing
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.vocabulary import Vocabulary, eos_token_ids
from kvworker.meter import Meter
from kvworker.request_log import RequestLog
from kvworker.state import WorkerState

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK_SIZE, _WARM_UP_STEPS, _STEPS_PER_TURN = 16, 64, 16
_ORDER = {
    "customer": {"type": "string"},
    "quantity": {"type": "integer"},
    "status": {"enum": ["pending", "shipped", "returned"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "is_gift": {"type": "boolean"},
    "note": {"type": "string"},
}
_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _ORDER, "required": [*_ORDER], "additionalProperties": False},
}
_WORDS = "please leave the large blue parcel with my neighbour before noon on Friday and call first"


def _reply(rng: random.Random, orders: int) -> str:
    def words(most: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(1, most)))

    def order() -> dict[str, object]:
        status, tags = rng.choice(["pending", "shipped"]), [words(2) for _ in range(rng.randint(1, 3))]
        values = words(3), rng.randint(1, 500), status, tags, rng.random() < 0.5, words(30)
        return dict(zip(_ORDER, values, strict=True))

    return json.dumps([order() for _ in range(orders)])


class _IdleBackend(TritonBackend):
    def __init__(self) -> None:
        super().__init__(Device("cpu"), torch.bfloat16, deterministic=False)
        self.device.processors = 132  # An H100's.
        self.next_tokens = torch.empty(0)

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        pass

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> Tensor:
        out[: len(draws)] = self.next_tokens
        return out  # No stream asks for processed log-probabilities.


class Host:
    """A decode worker's parts, driven as `kvworker.worker` drives them, with one step always in flight."""

    def __init__(
        self, folder: Path, streams: int, context: int, steps: int, *, grammars: bool, temperature: float
    ) -> None:
        longest = context + _BLOCK_SIZE + steps + 8
        spec = replace(spec_of(read_config(folder)), max_positions=longest)
        limits = Limits(_BLOCK_SIZE, streams * (blocks_for(longest, _BLOCK_SIZE) + 2), streams, 8192)
        self._backend, model = _IdleBackend(), cast(Any, SimpleNamespace(spec=spec, group=Group(), lora=None))
        self._runner = DeviceRunner(self._backend, model, torch.bfloat16, replace(limits, num_blocks=1))
        self._runner._graphs = dict.fromkeys(self._runner.graph_sizes(), lambda: None)
        self.state = WorkerState("decode", limits, [self._runner.cache.geometry], "kv")
        self._meter = Meter(1, [1], 0, time.monotonic())
        self._router = RequestLog("worker", Tracing("worker", None))
        self._in_flight: tuple[Plan, Pending] | None = None
        self._replies: dict[str, Iterator[int]] = {}
        self.state.reports.attach(self._router, self.state.load(), 0)

        rng, tokenizer = random.Random(0), Tokenizer.from_file(str(folder / "tokenizer.json"))
        sampling = pb.Sampling(
            max_tokens=steps + 8, temperature=temperature, top_p=0.95, repetition_penalty=1,
            stop_token_ids=eos_token_ids(folder),
            grammar=LLMatcher.grammar_from_json_schema(_SCHEMA) if grammars else "",
        )  # fmt: skip
        for sampling.seed in range(streams):
            key, text = f"cmpl-{rng.getrandbits(96):024x}.1", _reply(rng, steps // 30 + 2)
            self._replies[key] = iter(tokenizer.encode(text, add_special_tokens=False).ids)
            # Lengths differ, so that each step fills a few blocks and not every sixteenth all.
            prompt = [sampling.seed % spec.vocab_size] * (context + rng.randrange(_BLOCK_SIZE))
            self._receive(
                key, pb.SequenceSpec(token_ids=prompt, prompt_length=len(prompt), sampling=sampling)
            )
        vocabulary = Vocabulary(folder) if grammars else None
        while vocabulary and self.state.unprepared:
            one, matcher = self.state.unprepared.pop(), vocabulary.matcher(sampling.grammar)
            one.processor = LogitsProcessor(one.params, [], spec.vocab_size, matcher)
        while self.state.reports.kv_events.take(self._router):
            pass

    def step(self) -> dict[str, float]:
        """Launches a step and ends the one before. Returns the seconds of each part."""
        seconds: dict[str, float] = {}

        def timed(part: str, work: Callable[..., Any], *arguments: object) -> Any:
            started = time.perf_counter()
            result = work(*arguments)
            seconds[part] = time.perf_counter() - started
            return result

        plan = timed("plan", self.state.plan_step)
        assert len(plan) == len(self._replies), "a stream has ended, or its grammar has refused its reply"
        self._backend.next_tokens = torch.tensor([next(self._replies[chunk.key]) for chunk in plan])
        before, self._in_flight = self._in_flight, (plan, timed("launch", self._launch, plan))
        if before:
            timed("finish", self._finish, *before)
            timed("report", self._report)
        return seconds

    def _receive(self, key: str, sequence: pb.SequenceSpec) -> None:
        state, geometry = self.state, self._runner.cache.geometry
        pull = state.handle(self._router, pb.Command(key=key, receive=pb.Command.Receive(sequence=sequence)))
        assert pull
        region = geometry.whole(pull.want.tokens)
        state.receiver.accept_piece(key, region, geometry.wire_bytes(region))
        state.receiver.pull_ended(key)
        resume = pb.Command.Resume(token_ids=[next(self._replies[key])])
        state.handle(self._router, pb.Command(key=key, resume=resume))

    def _launch(self, plan: Plan) -> Pending:
        self._meter.step_began(time.monotonic())
        return self._runner.launch(plan)

    def _finish(self, plan: Plan, pending: Pending) -> None:
        self.state.finish_step(pending())
        self.state.time_step(plan, self._meter.step_ended(plan, time.monotonic()))

    def _report(self) -> bytes:
        """With the load, as for a router that has few workers."""
        (reports := self.state.reports).note_written(self._router)
        reports.note_change()
        [(_, report)] = reports.take(time.monotonic(), self._load)
        self._router.on_events(report.events)
        return report.SerializeToString()

    def _load(self) -> pb.WorkerLoad:
        self._meter.report(load := self.state.load())
        return load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=_MODEL, help="a name or folder; only its tokenizer and config")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--context", type=int, nargs="+", default=[256, 4096, 32768])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--grammars", action="store_true", help="every stream follows a JSON schema")
    parser.add_argument("--sampled", action="store_true", help="seeded sampling in place of greedy")
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["tokenizer.json", "*config.json"]))
    torch.set_num_threads(1)
    gc.set_threshold(20_000)  # As in a worker, and so is the freeze.
    gc.freeze()
    total, temperature = _WARM_UP_STEPS + options.steps, 0.8 * options.sampled
    hosts = {
        context: Host(
            folder, options.streams, context, total, grammars=options.grammars, temperature=temperature
        )
        for context in options.context
    }
    timed: dict[int, list[dict[str, float]]] = {context: [] for context in hosts}
    for done in range(0, total, _STEPS_PER_TURN):  # In turns, so that a busy machine slows all alike.
        for context, host in hosts.items():
            timed[context] += [host.step() for _ in range(min(_STEPS_PER_TURN, total - done))]
    for context in hosts:
        steps = timed[context][_WARM_UP_STEPS:]
        totals = [1e3 * sum(step.values()) for step in steps]
        parts = (f"{part} {1e3 * statistics.median(step[part] for step in steps):.2f}" for part in steps[0])
        print(
            f"{options.streams} streams of {context:>6} tokens: median {statistics.median(totals):.2f} ms, "
            f"mean {statistics.mean(totals):.2f} ({', '.join(parts)})"
        )


if __name__ == "__main__":
    main()
