"""`make gpu-check`: the GPU tests and benchmarks, each in a process of its own, and one table.

`--rehearse` runs the same parts on the CPU with a tiny model, to check the check. Its figures mean nothing.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvplan.costs.shapes import model_folder
from kvrelay.figures import Figure, print_table

_TOTAL_SECONDS = 560
_SHAPE = "llama-3.1-8b"
# One for each other kind of cache. A rehearsal takes the tiny shape of that kind.
_SHAPES_BY_CACHE = {"hybrid": "qwen3.5-9b", "windowed": "gpt-oss-20b", "latent": "moonlight-16b-a3b"}
_MODULES = (
    "anyio fastapi filelock google.protobuf grpc grpc_health grpc_reflection httpx httpx_sse "
    "hypothesis llguidance opentelemetry orjson prometheus_client psutil pydantic_settings pytest "
    "pythonjsonlogger redis torch transformers triton typer uvicorn uvloop xdist xxhash yaml"
)
# By the start of a figure's name. Step times are scored against their floor.
Targets = Mapping[str, tuple[str, Callable[[float], bool]]]
_TARGETS: Targets = {
    "decode": ("at most 1.35 x", lambda score: score <= 1.35),
    "prefill": ("60% of the matrix rate", lambda score: score <= 1 / 0.6),
    "second token, ipc": ("under +5%", lambda score: score < 0.05),
    "int8 weights, 1 x": ("at least 1.5 x", lambda score: score >= 1.5),
    "int4 weights, 1 x": ("at least 2 x", lambda score: score >= 2),
    "log-probabilities": ("under 0.1", lambda score: score < 0.1),
    "fp8 weights, 1 x": ("at least 1.5 x", lambda score: score >= 1.5),
    "transformers": ("at least 2 x", lambda score: score >= 2),
}
_OTHER_CACHE_TARGETS: Targets = {"decode": ("at most 1.4 x", lambda score: score <= 1.4)}


class Part(NamedTuple):
    name: str
    arguments: list[str]  # For Python.
    seconds: int
    environment: dict[str, str] | None = None
    targets: Targets = _TARGETS


def parts(rehearse: bool, gpus: int = 0, model: Path | None = None) -> list[Part]:
    """The most valuable first. A real `model` gives the benchmarks their shape, and adds a part."""
    shape, device = _shape_and_device(rehearse, model)
    bench, options = ["-m", "kvctl", "bench"], ["--device", device, "--json"]

    def steps_of(name: str) -> list[str]:
        return [*bench, "kernels", name, *options, "--no-transports"]

    kernels, two_batches = steps_of(shape), ["--batch", "1", "--batch", "32"]
    experts = [*steps_of("qwen3-30b-a3b"), *two_batches]
    other_caches = [
        Part(
            f"{kind} steps",
            [*steps_of(f"tiny-{kind}" if rehearse else name), *two_batches],
            150,
            targets=_OTHER_CACHE_TARGETS,
        )
        for kind, name in _SHAPES_BY_CACHE.items()
    ]
    long = [*kernels, "--batch", "1", "--context", str(min(_positions(shape), 1024 if rehearse else 32768))]
    own = [
        "-m",
        "kvbench.gpu_check",
        *["--rehearse"] * rehearse,
        *["--model", str(model)] * bool(model),
        "--part",
    ]
    # Compiling for other GPUs, and waiting out frozen peers, are left to CI, which lacks NCCL and GPU memory.
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tiers = [*pytest, "-m", "long", "-k", "triton", "tests/kvworker/tiers"]
    lora = [*pytest, "-m", "long or not long", "-k", "triton or graph", "tests/kvengine/models/test_lora.py"]
    training = [*pytest, "-m", "long or not long", "-k", "triton"]
    training += ["tests/kvworker/test_weight_updates.py", "tests/kvworker/test_logprobs_modes.py"]
    tests = [
        *pytest,
        "-n",
        "2" if rehearse else "8",
        "-k",
        "not test_compile and (nccl or nixl or not frozen)",
    ]
    tests += (
        ["tests/kvtransfer/test_transfer.py"]
        if rehearse
        else ["tests/kvengine/backends/gpu", "tests/kvtransfer/test_transports.py"]
    )
    # NCCL accepts two ranks on one GPU if they seem to be on two hosts. It then uses sockets.
    two_hosts = {"NCCL_HOSTID": "receiver", "NCCL_IB_DISABLE": "1"}
    return [
        Part("tests", tests, 240, two_hosts),
        *[Part("real weights", [*own, "accuracy"], 240)] * bool(model),
        Part("steps", kernels, 180),
        *other_caches,
        Part("fp8 steps", [*kernels, "--quantization", "fp8"], 180),
        Part("int4 steps", [*kernels, "--quantization", "int4"], 180),
        *[Part("experts", experts, 150, targets={})] * (not rehearse),
        Part("long context", long, 90),
        Part("deterministic steps", [*kernels, "--deterministic"], 150, targets={}),
        Part("deterministic long context", [*long, "--deterministic"], 90, targets={}),
        Part("split cluster", [*own, "hand-off"], 150),
        *[Part("tiers", tiers, 90)] * (not rehearse),
        *[Part("LoRA", lora, 180), Part("training", training, 180)] * (not rehearse),
        *[Part("fp8 experts", [*experts, "--quantization", "fp8"], 150, targets={})] * (not rehearse),
        Part("transports", [*bench, "transports", shape, *options], 90, two_hosts),
        Part("quantised steps", [*own, "quantised"], 240),
        Part("throughput", [*own, "throughput"], 150),
        *[Part("tensor parallel", [*own, "tensor-parallel"], 150)] * (gpus > 1),
    ]


def _shape_and_device(rehearse: bool, model: Path | None) -> tuple[str, str]:
    return str(model or ("tiny" if rehearse else _SHAPE)), "cpu" if rehearse else "cuda"


def _positions(shape: str) -> int:
    from kvengine.models.config import read_config

    with model_folder(shape) as folder:
        return int(read_config(folder).max_position_embeddings)


def run_part(part: Part, seconds: float) -> tuple[list[str], str | None]:
    """Returns what it printed, and why it failed if it did."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"} | (part.environment or {})
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            stdout=out,
            stderr=errors,
            env=environment,
            start_new_session=True,
        )
        try:
            status: int | None = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        errors.seek(0)
        printed, complaints = out.read().splitlines(), errors.read().splitlines()
    if status == 0:
        return printed, None
    print("\n".join([*printed[-150:], *complaints[-40:]]), file=sys.stderr)
    last = (
        (complaints or printed or [""]) if "pytest" not in part.arguments else (printed or complaints or [""])
    )
    return printed, f"stopped after {seconds:.0f} s" if status is None else last[-1]


def rows_of(part: Part, printed: list[str], failure: str | None) -> Iterator[tuple[str, ...]]:
    figures = [Figure(**json.loads(line)) for line in printed if line.startswith('{"name"')]
    for figure in figures:
        verdict = ""
        for start, (target, is_met) in part.targets.items():
            if figure.score is not None and figure.name.startswith(start):
                verdict = f"{'met' if is_met(figure.score) else 'MISSED'}: {target}"
        yield part.name, figure.name, figure.value, verdict, figure.note
    if failure is not None:
        yield part.name, "", "FAILED", "", failure
    elif not figures:
        yield part.name, "", "passed", "", printed[-1] if printed else ""


def check(all_parts: list[Part], total_seconds: float = _TOTAL_SECONDS) -> bool:
    """Whether every part ran to its end. A missed target is shown, but is no failure."""
    deadline, rows, passed = time.monotonic() + total_seconds, list[tuple[str, ...]](), True
    stretch = max(1, total_seconds / _TOTAL_SECONDS)
    for part in all_parts:
        if deadline - time.monotonic() < 5:
            rows.append((part.name, "", "NOT RUN", "", "out of time; run it with --only"))
            passed = False
            continue
        print(f"Running: {part.name}", file=sys.stderr, flush=True)
        printed, failure = run_part(part, min(part.seconds * stretch, deadline - time.monotonic()))
        rows += rows_of(part, printed, failure)
        passed &= failure is None
    print_table(["Part", "Figure", "Measured", "Target", ""], rows)
    return passed


def _run_own_part(name: str, rehearse: bool, model: Path | None) -> None:
    import psutil
    import torch

    from kvbench.engine import kernels
    from kvbench.live import accuracy, cluster
    from kvengine.hardware import Share
    from kvengine.platform.cores import Cores
    from kvrelay.settings import Settings

    shape, device = _shape_and_device(rehearse, model)
    with model_folder(shape) as folder:
        if name == "accuracy":
            figures = accuracy.in_each_format(folder, device)
        elif name == "hand-off":
            figures = cluster.hand_off(folder, device, 256 if rehearse else 4096)
        elif name == "quantised":
            settings = Settings.model_validate({"model": shape, "device": device, "max_model_len": 1024})
            share = Share(psutil.virtual_memory().available, Cores(1))
            figures = kernels.quantised(settings, share, 4 if rehearse else 128, 1024)
        elif name == "tensor-parallel":
            figures = cluster.by_tp_size(folder, device, 2 if rehearse else torch.cuda.device_count())
        else:
            figures = cluster.throughput(folder, device, *((4, 16, 8) if rehearse else (128, 256, 128)))
        for figure in figures:
            print(json.dumps(figure._asdict()))


def _is_missing(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is None
    except ModuleNotFoundError:  # Its parent package is missing.
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument(
        "--only", action="append", metavar="PART", help="run only this part, and give it all the time"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="a real model, in place of random weights"
    )
    parser.add_argument(
        "--seconds", type=int, default=_TOTAL_SECONDS, help="the time for all the parts together"
    )
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model and not (options.model / "config.json").is_file():
        sys.exit(f"error: --model takes a folder with a config.json, which {options.model} is not")
    if options.part:
        _run_own_part(options.part, options.rehearse, options.model)
        return
    if missing := [module for module in _MODULES.split() if _is_missing(module)]:
        sys.exit(f"error: {sys.executable} lacks these modules: {', '.join(missing)}")
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"error: torch {torch.__version__} sees 0 GPUs; ARGS=--rehearse runs the parts on the CPU")
    chosen = parts(options.rehearse, torch.cuda.device_count(), options.model)
    if options.only:
        if unknown := set(options.only) - {part.name for part in chosen}:
            sys.exit(
                f"error: no part {unknown.pop()!r}; there are: {', '.join(part.name for part in chosen)}"
            )
        chosen = [part._replace(seconds=options.seconds) for part in chosen if part.name in options.only]
    sys.exit(0 if check(chosen, options.seconds) else 1)


if __name__ == "__main__":
    main()
