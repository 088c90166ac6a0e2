"""A layout as a config file and as Helm values, and back from a config file."""

import math
from typing import Any

import yaml

from kvplan.costs.rig import Rig
from kvplan.layout import Layout, Pool
from kvplan.question import Question
from kvrelay.errors import StartupError
from kvrelay.settings import Settings

_PROCESSES_PER_ROUTER = 8
_NOT_SIMULATED = {"gpu_memory_utilization", "num_kv_blocks", "block_size", "deterministic"}
_PASSED_ON = (
    "hf_overrides",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "swap_space",
    "kv_disk_path",
    "kv_disk_space",
)


def config_file(layout: Layout, settings: Settings) -> str:
    values: dict[str, Any] = {"model": settings.model} | (
        {"revision": settings.revision} if settings.revision else {}
    )
    values |= _settings(layout, settings)
    for role, (rig, workers) in (("prefill", layout.prefill), ("decode", layout.decode)):
        values[f"{role}-workers"] = workers
        if workers and rig.tp_size > 1:
            values[f"{role}-tensor-parallel-size"] = rig.tp_size
    chip = layout.decode.rig.chip
    values |= {"device": "cuda"} if chip.is_gpu else {"device": "cpu", "threads-per-worker": chip.cpu_threads}
    return _dump(f"For `kvrelay serve --config` or `kvrelay ray up --config`: {layout}.", values)


def helm_values(layout: Layout, settings: Settings, router_cores: int) -> str:
    routers = max(2, math.ceil(router_cores / _PROCESSES_PER_ROUTER))
    values: dict[str, Any] = {
        "model": {"name": settings.model, "revision": settings.revision or ""},
        "settings": _settings(layout, settings),
        "router": {"replicas": routers, "settings": {"api-server-count": math.ceil(router_cores / routers)}},
    }
    are_unlike = len({rig.chip for rig, _ in layout.pools.values()}) > 1
    for role, (rig, workers) in (("prefill", layout.prefill), ("decode", layout.decode)):
        pool = values[role] = dict[str, Any](replicas=workers, gpus=rig.tp_size * rig.chip.is_gpu)
        if not rig.chip.is_gpu:
            pool["resources"] = {"limits": {"cpu": rig.chip.cpu_threads}}
        elif are_unlike:
            pool["nodeSelector"] = {"nvidia.com/gpu.product": rig.chip.product}
    return _dump(
        f"{layout}. Add image.repository and image.tag and, for a hub model, a commit as model.revision.",
        values,
    )


def layout_of(settings: Settings, question: Question) -> Layout:
    """The first of the question's chips is for prefill, and the last for decode."""
    if (
        settings.throughput_workers
        or settings.speculative != "none"
        or settings.prefill_speculative
        or settings.decode_speculative
    ):
        raise StartupError(
            "--check cannot simulate a throughput pool or speculation; leave them out of the file"
        )
    if len(question.chips) > 2:
        raise StartupError("--check takes one --gpu, or one for prefill and one for decode")
    prefill, decode = (
        Pool(Rig(question.model, chip, settings.tp_size_of(role)), settings.workers_in(role))
        for role, chip in (("prefill", question.chips[0]), ("decode", question.chips[-1]))
    )
    for pool in (prefill, decode):
        if pool.workers:
            question.check_tp_size(pool.rig.tp_size)
    layout = Layout(
        settings.placement,
        prefill,
        decode,
        (decode if decode.workers else prefill).rig.limits_under(settings),
    )
    for rig, _ in layout.pools.values():
        if rig.pools(layout.limits).kv_tokens < question.lengths.longest:
            raise StartupError(question.why_it_does_not_fit(rig, layout.limits))
    return layout


def not_simulated(settings: Settings) -> list[str]:
    """Those of a file's settings that would change how it serves."""
    return [
        name.replace("_", "-") for name in settings.model_dump(include=_NOT_SIMULATED, exclude_defaults=True)
    ]


def _settings(layout: Layout, settings: Settings) -> dict[str, Any]:
    values = {"placement": layout.placement, **layout.limits._asdict()}
    values |= {
        "ttft_target_ms": settings.ttft_target_ms or 1e3 * settings.first_token_seconds,
        "tpot_target_ms": settings.tpot_target_ms,
    }
    values |= settings.model_dump(mode="json", include=set(_PASSED_ON), exclude_defaults=True)
    return {name.replace("_", "-"): value for name, value in values.items()}


def _dump(comment: str, values: dict[str, Any]) -> str:
    return f"# {' '.join(comment.split())}\n{yaml.safe_dump(values, sort_keys=False)}"
