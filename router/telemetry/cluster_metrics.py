"""The metrics that are read off the dispatcher at each scrape: its queue, and what workers report."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.settings import POOLS
from router.dispatch.dispatcher import Dispatcher
from router.telemetry.totals import Totals

_DEMANDS = {
    "running": "Workers that the pool's present work calls for. Every router reports it for the whole pool.",
    "queued": "Workers that this router's queue calls for.",
}
# Each worker's, from the field of its status.
_WORKER_GAUGES = {
    "running": "Sequences that hold blocks.",
    "waiting": "Sequences that wait for blocks.",
    "kv_blocks_used": "Blocks held by sequences or transfers.",
    "kv_blocks_total": "Blocks in the pool.",
    "bounded_blocks_used": "Blocks of windows, or slots of state, that sequences hold.",
    "bounded_blocks_total": "Those in their pool.",
    "host_blocks_cached": "Blocks in host memory.",
    "host_blocks_total": "Blocks that it has room for.",
    "disk_blocks_cached": "Blocks on disk.",
    "disk_blocks_total": "Blocks that it has room for.",
    "utilization": "Share of the last second in which a step ran on the GPU or CPU.",
    "bandwidth_bytes_per_second": "Weights and KV that the last second's steps had to read, over their time.",
    "batch_size": "Mean sequences per step in the last second.",
}
_WORKER_COUNTERS = {
    "steps": "Steps.",
    "busy_seconds": "Time in which a step ran.",
    "tokens_generated": "Tokens generated.",
    "tokens_guessed": "Draft tokens that steps verified.",
    "guesses_accepted": "Those that were accepted.",
    "kv_bytes_sent": "KV sent to other workers.",
    "kv_bytes_received": "KV received from other workers.",
    "kv_blocks_swapped_out": "Blocks copied to host memory.",
    "kv_blocks_swapped_in": "Blocks copied back, from there or from disk.",
    "kv_transport_fallbacks": "Links for which auto found nothing better than gRPC.",
}
_VLLM_WORKER_COUNTERS = {
    "num_preemptions": ("preemptions", "Preemptions."),
    "spec_decode_num_drafts": ("drafts_verified", "Times that a step verified a sequence's draft tokens."),
    "spec_decode_num_draft_tokens": ("tokens_guessed", "Draft tokens that steps verified."),
    "spec_decode_num_accepted_tokens": ("guesses_accepted", "Those that were accepted."),
}


class ClusterCollector(Collector):
    """It must be collected on the event loop."""

    def __init__(
        self,
        model_name: str,
        dispatcher: Dispatcher,
        totals: Totals,
        adapter_names: Callable[[set[str]], list[str]],
    ) -> None:
        """`adapter_names` takes ids."""
        self._model_name, self._workers, self._totals = model_name, dispatcher.workers, totals
        self._waiting, self._adapter_names = dispatcher.waiting, adapter_names

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_router()
        yield from self._of_each_pool()
        yield from self._of_each_worker()
        yield from self._of_adapters()

    def _of_adapters(self) -> Iterator[Metric]:
        """As in vLLM, the labels are the news, and the value is its time."""
        workers = [*self._workers]
        if slots := max(
            sum(one.info.max_loras for one in workers if one.info.role == role) for role in POOLS
        ):
            running = {adapter for one in workers for adapter in one.load.adapters_running}
            waiting = {adapter for one in workers for adapter in one.load.adapters_waiting}
            waiting.update(job.adapter for job in self._waiting.queued)
            labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
            family = GaugeMetricFamily(
                "vllm:lora_requests_info", "The adapters that requests use.", labels=labels
            )
            family.add_metric(
                [str(slots), *(",".join(self._adapter_names(ids)) for ids in (running, waiting))], time.time()
            )
            yield family

    def _of_each_pool(self) -> Iterator[Metric]:
        demands = self._totals.demand()
        for part, meaning in _DEMANDS.items():
            family = GaugeMetricFamily(f"kvrelay:pool_demand_{part}", meaning, labels=["model_name", "role"])
            for role, demand in demands.items():
                family.add_metric([self._model_name, role], getattr(demand, part))
            yield family

    def _of_the_router(self) -> Iterator[Metric]:
        counts, gauge, counter = self._totals.counts(), GaugeMetricFamily, CounterMetricFamily
        running = counts["running"]
        pools = [[w for w in self._workers if w.info.role == role] for role in POOLS]
        usage = max(
            sum(w.load.kv_blocks_used for w in pool) / (sum(w.info.kv_blocks_total for w in pool) or 1)
            for pool in pools
        )
        for kind, name, meaning, value in (
            (gauge, "vllm:num_requests_running", "Completions that a worker has taken up.", running),
            (gauge, "vllm:num_requests_waiting", "The others.", counts["requests"] - running),
            (gauge, "vllm:kv_cache_usage_perc", "Share of blocks in use in the fullest pool.", usage),
            (counter, "kvrelay:failovers", "Completions that lost a worker.", counts["failovers"]),
            (counter, "kvrelay:migrations", "Completions migrated while they ran.", counts["migrations"]),
            (
                counter,
                "kvrelay:kv_bytes_moved",
                "KV that workers received while this router knew them, those that have left included.",
                counts["kv_bytes_moved"],
            ),
        ):
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

    def _of_each_worker(self) -> Iterator[Metric]:
        workers = [worker.status() for worker in self._workers]

        def per_worker(kind: Any, name: str, meaning: str, **fields: str) -> Metric:
            """With several fields, a `source` label tells them apart."""
            family: Metric = kind(
                name, meaning, labels=["model_name", "worker", "role", "source"][: 3 + (len(fields) > 1)]
            )
            for worker in workers:
                for source, field in fields.items():
                    labels = [self._model_name, worker.id, worker.role, source]
                    family.add_metric(labels, getattr(worker, field))  # type: ignore[attr-defined]
            return family

        for kind, table in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
            for field, meaning in table.items():
                # Prometheus keeps the ending _total for counters.
                yield per_worker(kind, f"kvrelay:worker_{field.removesuffix('_total')}", meaning, all=field)
        for name, (field, meaning) in _VLLM_WORKER_COUNTERS.items():
            yield per_worker(CounterMetricFamily, f"vllm:{name}", meaning, all=field)
        yield per_worker(
            CounterMetricFamily,
            "kvrelay:worker_prompt_tokens",
            "Prompt tokens, by where their KV came from.",
            computed="prompt_tokens_computed",
            prefix_cache="prompt_tokens_cached",
            host="prompt_tokens_from_host",
            disk="prompt_tokens_from_disk",
            peer="prompt_tokens_from_peer",
            transfer="prompt_tokens_received",
        )
