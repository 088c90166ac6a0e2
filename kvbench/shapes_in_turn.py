"""`python -m kvbench.shapes_in_turn SHAPE...`: how far each shape's steps are from their floors, on a CPU.

The shapes take turns, and share one measurement of the machine, so that its drift falls on all alike.
"""

import statistics
import sys
from collections import defaultdict

import torch

from kvbench.engine.kernels import device_limits, floor_of
from kvbench.engine.steps import decode_plan, prompt_chunk, seconds_per_step, sized, with_bounded_group
from kvengine.engine import Engine, build_engine
from kvengine.hardware import Share, choose_hardware
from kvengine.plan import Plan
from kvengine.platform.cores import Cores
from kvplan.costs.footprint import Footprint
from kvplan.costs.model import footprint_of
from kvplan.costs.shapes import model_folder
from kvrelay.config import load_settings
from kvrelay.figures import print_table
from kvrelay.resources import free_memory_bytes, usable_cores

_BATCH, _CONTEXT, _PROMPT, _ROUNDS = 16, 1024, 128, 7


def main(shapes: list[str]) -> None:
    share = Share(free_memory_bytes(), Cores(usable_cores()))
    steps: dict[tuple[str, str], tuple[Engine, Footprint, Plan]] = {}
    for shape in shapes:
        settings = sized(
            load_settings({"model": shape, "device": "cpu", "max_model_len": _CONTEXT}), _BATCH, _CONTEXT
        )
        with model_folder(shape) as folder:
            engine, model = build_engine(settings, folder, share), footprint_of(folder, settings)
        streams = decode_plan(engine, _BATCH, _CONTEXT)
        prompt = with_bounded_group(engine.limits, [prompt_chunk(engine, "", 0, _PROMPT, streams[0].blocks)])
        plans = {"decode 1": streams[:1], f"decode {_BATCH}": streams, f"prefill {_PROMPT}": prompt}
        steps |= {(name, shape): (engine, model, plan) for name, plan in plans.items()}
    times, limits = defaultdict(list), []
    for _ in range(_ROUNDS):
        limits.append(device_limits(choose_hardware(settings, share), share, torch.bfloat16))
        for key in sorted(steps):
            engine, _, plan = steps[key]
            times[key].append(seconds_per_step(engine, [plan], 0.5, fewest=2))
    bandwidth, rate = map(max, zip(*limits, strict=True))
    rows = []
    for key, taken in times.items():
        _, model, plan = steps[key]
        seconds, (floor, bound) = statistics.median(taken), floor_of(model, plan, bandwidth, rate)
        rows.append((*key, f"{seconds * 1e3:.1f}", f"{floor * 1e3:.1f}", bound, f"{seconds / floor:.2f}"))
    print(f"{bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s")
    print_table(["Step", "Shape", "ms", "Floor, ms", "Bound by", "Time / floor"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["llama-3.2-1b", "qwen3.5-0.8b"])
