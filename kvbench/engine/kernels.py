"""Step times for a model shape, beside the floor that the device's bandwidth and matrix rate set."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from kvbench.engine.steps import decode_plan, prompt_chunk, seconds_per_step, sized, with_bounded_group
from kvengine.engine import build_engine
from kvengine.hardware import Hardware, Share, choose_hardware
from kvengine.models.config import read_config
from kvengine.models.spec import DTYPES, spec_of
from kvengine.plan import Draw, Plan
from kvplan.costs.footprint import Footprint
from kvplan.costs.model import footprint_of
from kvplan.costs.shapes import model_folder
from kvrelay.errors import StartupError
from kvrelay.figures import Figure
from kvrelay.settings import Settings

_SECONDS_PER_FIGURE = 1.0


def measure(settings: Settings, share: Share, batches: Sequence[int], context: int) -> Iterator[Figure]:
    """`settings.model` is a shape. With no `batches`, it takes some that suit the device."""
    hardware = choose_hardware(settings, share)
    batches = batches or ((1, 32, 128) if hardware.device.is_gpu else (1, 8, 32))
    settings = sized(settings, max(batches), context)
    with model_folder(settings.model) as folder, hardware.device.current():
        config = read_config(folder)
        spec, dtype = spec_of(config), DTYPES.get(settings.dtype) or config.dtype or torch.float32
        if context > spec.max_positions:
            raise StartupError(f"--context {context} is beyond the shape's {spec.max_positions} positions")
        bandwidth, rate = device_limits(hardware, share, dtype)
        engine = build_engine(settings, folder, share)
        model = footprint_of(folder, settings)
    yield Figure("memory bandwidth", f"{bandwidth / 1e9:,.1f} GB/s", hardware.name, bandwidth)
    yield Figure("matrix rate", f"{rate / 1e9:,.0f} GFLOP/s", "", rate)

    streams = decode_plan(engine, max(batches), context)
    tables = [chunk.blocks for chunk in streams]

    def figure(name: str, plan: Plan) -> Figure:
        seconds = seconds_per_step(engine, [with_bounded_group(engine.limits, plan)], _SECONDS_PER_FIGURE)
        floor, bound = floor_of(model, plan, bandwidth, rate)
        speed = f"{sum(map(len, plan)) / seconds:,.0f} tokens/s"
        note = f"{seconds / floor:.2f} x the floor of {floor * 1e3:.2f} ms ({bound}); {speed}"
        return Figure(name, f"{seconds * 1e3:.2f} ms", note, seconds / floor)

    for batch in batches:
        yield figure(f"decode {batch} x {context}", plan := streams[:batch])
    yield figure("the same, with top-p", [replace(chunk, draws=(Draw(1, 0, 0.9, 0, 0.5),)) for chunk in plan])
    short = min(context, engine.limits.max_step_tokens // 2, 128)
    prompt = prompt_chunk(engine, "new", 0, short, tables[-1])
    yield figure(
        f"a prompt of {short} beside {len(beside := plan[: len(plan) // 4])} streams", [*beside, prompt]
    )
    if context > 2 * short:  # As in an agent's turn, and in the last step of a long prompt.
        for count in dict.fromkeys(
            [short, min(2 * short, context // 2), min(engine.limits.max_step_tokens, context // 2)]
        ):
            late = prompt_chunk(engine, "late", context - count, count, tables[0])
            yield figure(f"{count} tokens after {context - count} cached", [late])
    # A full step of new prompts, none longer than the context.
    tokens = min(engine.limits.max_step_tokens, max(batches) * context)
    lengths = [end - start for start, end in pairwise([*range(0, tokens, context), tokens])]
    plan = [prompt_chunk(engine, str(i), 0, n, tables[i]) for i, n in enumerate(lengths)]
    yield figure(f"prefill {tokens}", plan)


def floor_of(model: Footprint, plan: Plan, bandwidth: float, rate: float) -> tuple[float, str]:
    """The least seconds that the step can take, and what sets them."""
    weights, products, cache, mixing = model.effort_of_chunks([(one.position, len(one)) for one in plan])
    return max(((weights + cache) / bandwidth, "bandwidth"), ((products + mixing) / rate, "arithmetic"))


def quantised(settings: Settings, share: Share, batch: int, context: int) -> Iterator[Figure]:
    """Weights matter most to a lone stream, and KV to a batch. Each score is a gain over 16 bits."""

    def seconds(**changes: str) -> list[float]:
        with model_folder(settings.model) as folder:
            engine = build_engine(sized(settings, batch, context).model_copy(update=changes), folder, share)
        streams = decode_plan(engine, batch, context)
        return [seconds_per_step(engine, [plan], _SECONDS_PER_FIGURE) for plan in (streams[:1], streams)]

    plain = seconds()
    for part, setting, kinds in (
        ("weights", "quantization", ("fp8", "int8", "int4")),
        ("KV", "kv_cache_dtype", ("int8", "fp8")),
    ):
        for kind in kinds:
            gc.collect()  # The last engine's memory.
            for size, before, after in zip((1, batch), plain, seconds(**{setting: kind}), strict=True):
                note = f"{before / after:.2f} x as fast as {before * 1e3:.2f} ms"
                yield Figure(
                    f"{kind} {part}, {size} x {context}", f"{after * 1e3:.2f} ms", note, before / after
                )


def device_limits(hardware: Hardware, share: Share, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes and FLOP per second: the best of torch's own operations and of the back end's product."""
    device = hardware.device
    side, math_dtype = (8192, dtype) if device.is_gpu else (768, torch.float32)

    def best_seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(8):
            device.synchronize()
            started = time.perf_counter()
            for _ in range(10 if device.is_gpu else 1):
                work()
            device.synchronize()
            times.append((time.perf_counter() - started) / (10 if device.is_gpu else 1))
        return min(times)

    large = torch.ones(
        (2 << 30 if device.is_gpu else 512 << 20) // dtype.itemsize, dtype=dtype, device=device.torch
    )
    square, target = torch.randn(side, side, device=device.torch).to(math_dtype), torch.empty_like(large)
    bandwidths = [2 * large.nbytes / best_seconds(lambda: target.copy_(large))]
    rates = [2 * side**3 / best_seconds(lambda: square @ square)]
    if hardware.kernels == "cpu":  # torch's products fall short of what a CPU can do.
        from kvengine.backends.cpu.backend import CpuBackend

        backend = CpuBackend(share.cores)
        tall, cached, x = (
            backend.matrix(large.view(-1, 1024), None),
            backend.matrix(square.to(dtype), None),
            backend.array(square),
        )
        row = backend.array(torch.ones(1, 1024))
        with backend.stepping():
            bandwidths.append(large.nbytes / best_seconds(lambda: tall.multiply(row)))
            rates.append(2 * side**3 / best_seconds(lambda: cached.multiply(x)))
    return max(bandwidths), max(rates)
