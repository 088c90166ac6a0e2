"""Prometheus metrics: vLLM's names where the meaning is the same, and `kvrelay:` for the rest."""

import asyncio
import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from kvrelay.types import Usage
from router.shared_numbers import SharedNumbers
from router.telemetry.shared_metrics import Counter, Histogram, Processes
from router.telemetry.timeline import Timeline

# From 1 ms to 10 minutes, and from 1 token to 500,000.
_SECONDS = [step * 10.0**power / 1000 for power in range(6) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
# Of a core. Anybody may scrape, and a scrape holds up the event loop.
_SCRAPING_SHARE = 1 / 10


class Metrics:
    def __init__(self, model_name: str, numbers: SharedNumbers, of_cluster: Collector) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(of_cluster)
        registry.register(Processes(numbers))
        self._text, self._text_at, self._rested_at = b"", 0.0, 0.0

        def histogram(name: str, meaning: str, bounds: Sequence[float]) -> Histogram:
            registry.register(new := Histogram(numbers, model_name, name, meaning, bounds))
            return new

        def seconds(name: str, meaning: str) -> Histogram:
            return histogram(f"{name}_seconds", meaning, _SECONDS)

        def counter(name: str, meaning: str, *label: str) -> Counter:
            registry.register(new := Counter(numbers, model_name, name, meaning, *label))
            return new

        self._first = seconds("vllm:time_to_first_token", "From arrival to the first token.")
        self._gap = seconds("vllm:inter_token_latency", "Between tokens.")
        self._per_token = seconds("vllm:request_time_per_output_token", "A completion's mean gap.")
        self._whole = seconds("vllm:e2e_request_latency", "From arrival to the last token.")
        self._queue = seconds("vllm:request_queue_time", "From arrival until a worker took the prompt up.")
        self._prefill = seconds("vllm:request_prefill_time", "From then to the first token.")
        self._decode = seconds("vllm:request_decode_time", "From the first token to the last.")
        self._inference = seconds("vllm:request_inference_time", "Prefill and decode.")
        self._transfer = seconds(
            "kvrelay:request_transfer_time", "From the first token until all KV had arrived."
        )
        self._second = seconds("kvrelay:time_to_second_token", "From the first token to the second.")
        self._prompt_length = histogram("vllm:request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._reply_length = histogram("vllm:request_generation_tokens", "Completion lengths.", _TOKENS)
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.").cell()
        self._generated = counter("vllm:generation_tokens", "Tokens generated.").cell()
        self._queries = counter(
            "vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        ).cell()
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found there.").cell()
        self._successes = counter("vllm:request_success", "Finished completions.", "finished_reason")
        self._failures = counter("kvrelay:request_failures", "Requests that did not finish.", "code")
        for reason in ("stop", "length"):
            self._successes.cell(reason)

    async def scrape(self) -> bytes:
        """Never older than the call. Calls that wait together share one."""
        asked_at = time.monotonic()
        await asyncio.sleep(self._rested_at - asked_at)
        if self._text_at <= asked_at:
            self._text_at, self._text = time.monotonic(), generate_latest(self.registry)
            self._rested_at = self._text_at + (time.monotonic() - self._text_at) / _SCRAPING_SHARE
        return self._text

    def first_token(self, timeline: Timeline, usage: Usage) -> None:
        self._first.observe(timeline.first_token - timeline.arrived)
        self._queue.observe(timeline.admitted - timeline.arrived)
        self._prefill.observe(timeline.first_token - timeline.admitted)
        self._prompt_tokens[0] += usage.prompt_tokens
        self._queries[0] += usage.prompt_tokens
        self._hits[0] += usage.cached_tokens
        self._generated[0] += 1

    def second_token(self, timeline: Timeline) -> None:
        self._second.observe(timeline.second_token - timeline.first_token)
        if timeline.kv_arrived:
            self._transfer.observe(max(0, timeline.kv_arrived - timeline.first_token))

    def next_tokens(self, count: int, gap: float) -> None:
        self._generated[0] += count
        self._gap.observe(gap)

    def finished(self, reason: str, timeline: Timeline, usage: Usage, new_tokens: int) -> None:
        self._successes.cell("length" if reason == "length" else "stop")[0] += 1
        self._whole.observe(timeline.last_token - timeline.arrived)
        self._inference.observe(timeline.last_token - timeline.admitted)
        self._decode.observe(decode := timeline.last_token - timeline.first_token)
        self._prompt_length.observe(usage.prompt_tokens)
        self._reply_length.observe(usage.completion_tokens)
        if timeline.second_token:
            self._per_token.observe(decode / (new_tokens - 1))

    def failed(self, code: str) -> None:
        self._failures.cell(code)[0] += 1
