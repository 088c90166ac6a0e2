"""The flags of `kvrelay plan`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kvbench.load.plan import check_arrival_cv, check_positive
from kvctl.commands.bench import AsForServe
from kvplan.costs.chips import PRESETS, Chip, find_chip
from kvplan.costs.shapes import SHAPES
from kvplan.traffic import LOWEST_RATE, MOST_TO_CHECK, Traffic
from kvrelay.config import load_settings
from kvrelay.errors import StartupError
from kvsim.workloads.request import Request
from kvsim.workloads.traces import read_trace, spread_ties

_INPUT_TOKENS, _OUTPUT_TOKENS = 1024, 256
_MOST_TOKENS, _MOST_RATE = 1 << 22, 1e6


def plan(
    model: Annotated[
        str | None,
        typer.Argument(help=f"A name on the hub, a folder with a config.json, or: {', '.join(SHAPES)}."),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(PRESETS)}, or a profile's file. Repeat it to let the pools differ."),
    ] = None,
    price: Annotated[list[float] | None, typer.Option(help="Dollars an hour, once for each --gpu.")] = None,
    ttft_target_ms: Annotated[
        str | None, typer.Option(help="The longest wait for a first token; 2000.")
    ] = None,
    tpot_target_ms: Annotated[
        str | None, typer.Option(help="The most time per output token; required.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Requests a second; by default those of a trace's busiest minute.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="An Azure CSV or Mooncake JSONL file.")] = None,
    input_tokens: Annotated[
        int | None, typer.Option(min=1, max=_MOST_TOKENS, help=f"In each prompt; {_INPUT_TOKENS}.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, max=_MOST_TOKENS, help=f"In each reply; {_OUTPUT_TOKENS}.")
    ] = None,
    arrival_cv: Annotated[
        float, typer.Option(help="How intervals vary: 0 is even, 1 Poisson, more bursty.")
    ] = 1,
    link_gb_per_second: Annotated[float, typer.Option(help="The speed at which each GPU sends KV.")] = 25,
    tensor_parallel_size: Annotated[int | None, typer.Option(min=1, help="Try only this TP size.")] = None,
    dtype: AsForServe = None,
    quantization: AsForServe = None,
    kv_cache_dtype: AsForServe = None,
    revision: AsForServe = None,
    swap_space: AsForServe = None,
    kv_disk_path: AsForServe = None,
    kv_disk_space: AsForServe = None,
    search_seconds: Annotated[
        float, typer.Option(help="The search's time limit; 0 gives only the roofline.")
    ] = 240,
    check: Annotated[
        Path | None, typer.Option(help="Simulate this config file on the whole load, and do not search.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="With --check and --rate: how long requests come.")
    ] = None,
    output: Annotated[
        Path,
        typer.Option("-o", "--output", help="The folder for the report, the config file and Helm values."),
    ] = Path("kvrelay-plan"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Find the batch size, and the cheapest layout of GPUs, that meets latency targets. It needs no GPU."""
    check_positive(
        rate=rate,
        link_gb_per_second=link_gb_per_second,
        seconds=seconds,
        search_seconds=search_seconds or None,
    )
    check_arrival_cv(arrival_cv)
    if trace and (input_tokens or output_tokens):
        raise StartupError("give --trace, or --input-tokens and --output-tokens, not both")
    if not (LOWEST_RATE <= rate <= _MOST_RATE if rate else trace):
        raise StartupError(
            f"give --rate, from {LOWEST_RATE} to {_MOST_RATE:,.0f} requests a second, or a --trace"
        )
    if seconds and not (check and rate and rate * seconds <= MOST_TO_CHECK):
        raise StartupError(
            f"--seconds needs --check and --rate, and may bring up to {MOST_TO_CHECK:,} requests"
        )
    if not (model or check):
        raise StartupError("no model was given; name one, as in: kvrelay plan llama-3-8b")
    chips = _chips(gpu or [], price or [])
    flags = {
        "dtype": dtype,
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
        "revision": revision,
        "swap_space": swap_space,
        "kv_disk_path": kv_disk_path,
        "kv_disk_space": kv_disk_space,
    }
    targets = {"ttft_target_ms": ttft_target_ms, "tpot_target_ms": tpot_target_ms}
    settings = load_settings(
        {"model": model, "tensor_parallel_size": tensor_parallel_size} | flags | targets, check
    )
    if not settings.tpot_target_ms:
        raise StartupError("give --tpot-target-ms; 33 is 30 tokens a second for each stream")
    fixed = Request(0, 0, input_tokens or _INPUT_TOKENS, output_tokens or _OUTPUT_TOKENS)
    traffic = Traffic(spread_ties(read_trace(trace)) if trace else [fixed], arrival_cv)

    from kvctl.commands.planning import Planning  # Late, since it loads torch.

    planning = Planning(
        settings, chips, traffic, rate, link_gb_per_second, tensor_parallel_size, as_json=as_json
    )
    raise typer.Exit(
        0 if (planning.check(seconds) if check else planning.search(search_seconds, output)) else 1
    )


def _chips(names: list[str], prices: list[float]) -> list[Chip]:
    if not names:
        raise StartupError(
            f"give --gpu: a file from `kvrelay bench kernels --profile`, or one of: {', '.join(PRESETS)}"
        )
    if prices and len(prices) != len(names):
        raise StartupError(
            f"there are {len(prices)} of --price for {len(names)} of --gpu; give one for each, or none"
        )
    chips = [*map(find_chip, names)]
    for index, price in enumerate(prices):
        check_positive(price=price)
        chips[index] = replace(chips[index], hourly_price=price)
    if len({chip.name for chip in chips}) < len(chips):
        raise StartupError("two of --gpu have the same name; a profile's is in its file")
    if len({chip.is_gpu for chip in chips}) > 1:
        raise StartupError("a plan is for GPUs or for CPUs, not both")
    return chips
