"""`kvrelay bench`. The benchmarks are imported late, since they load torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbench.batching.policies import POLICIES
from kvbench.load.plan import check_positive
from kvctl.commands.bench_serve import plot, serve
from kvplan.costs.chips import PROFILE_FILE
from kvplan.costs.shapes import SHAPES
from kvrelay import SamplingParams
from kvrelay.config import load_settings
from kvrelay.errors import StartupError
from kvrelay.figures import Figure, print_table
from kvrelay.files import read_text
from kvrelay.resources import free_memory_bytes, usable_cores
from kvrelay.settings import Settings

if TYPE_CHECKING:
    from kvengine.hardware import Share

bench = typer.Typer(help="Measure this machine, or a server.", no_args_is_help=True, rich_markup_mode=None)
bench.command()(serve)
bench.command()(plot)

Shape = Annotated[str, typer.Argument(help=f"{', '.join(SHAPES)}, or a folder with a config.json.")]
Model = Annotated[str, typer.Argument(help="A name on the hub, or a folder. KVRELAY_* variables apply.")]
DeviceName = Annotated[str | None, typer.Option(help="auto, cpu or cuda.")]
AsForServe = Annotated[str | None, typer.Option(help="As for serve.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a line of JSON per figure.")]


@bench.command()
def kernels(
    shape: Shape = "smollm2-135m",
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="A decode batch size; may be repeated.")
    ] = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens of context per sequence.")] = 1024,
    device: DeviceName = None,
    dtype: AsForServe = None,
    quantization: AsForServe = None,
    kv_cache_dtype: AsForServe = None,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="As for serve.")] = False,
    threads_per_worker: AsForServe = None,
    transports: Annotated[bool, typer.Option(help="Also measure the KV transports on this host.")] = True,
    profile: Annotated[
        Path | None, typer.Option(help="Time more steps, and save this device for `kvrelay plan --gpu FILE`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time steps with random weights, beside the floor from the device's bandwidth and matrix rate."""
    if profile:
        PROFILE_FILE.check(profile)
    import kvbench.engine.kernels
    import kvbench.engine.profiling
    import kvbench.engine.transports

    settings = _settings(
        model=shape,
        threads_per_worker=threads_per_worker,
        device=device,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        deterministic=deterministic or None,
        max_model_len=context,
    )
    figures = list(kvbench.engine.kernels.measure(settings, _whole_machine(settings), batch or (), context))
    if profile:
        figures.append(
            kvbench.engine.profiling.save_profile(settings, _whole_machine(settings), context, profile)
        )
    _print(figures + (kvbench.engine.transports.measure(settings) if transports else []), as_json)


@bench.command()
def batching(
    shape: Shape = "smollm2-135m",
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="A batch size; may be repeated. 16 by default.")
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Batch sizes 1, 2, 4 and so on to 64.")] = False,
    policy: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(POLICIES)}; may be repeated. All by default.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="Simulate this preset or profile, and do not run the engine.")
    ] = None,
    input_tokens: Annotated[
        int, typer.Option(min=1, help="Prompts have from a tenth of this to this.")
    ] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="The same for replies.")] = 64,
    trace: Annotated[Path | None, typer.Option(help="Take the lengths from this trace instead.")] = None,
    length_scale: Annotated[float, typer.Option(help="Multiply the lengths by this.")] = 1,
    requests: Annotated[int | None, typer.Option(min=1, max=100_000, help="6 batches by default.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Poisson arrivals a second; by default all at once.")
    ] = None,
    window_ms: Annotated[
        float, typer.Option(help="How long dynamic and bucketed wait to fill a batch.")
    ] = 50,
    as_json: AsJson = False,
) -> None:
    """Compare static, dynamic, length-bucketed and continuous batching on one engine, real or simulated."""
    check_positive(rate=rate, length_scale=length_scale, window_ms=window_ms)
    if unknown := set(policy or ()) - set(POLICIES):
        raise StartupError(f"no policy is called {unknown.pop()!r}; there are {', '.join(POLICIES)}")
    if sweep and batch:
        raise StartupError("give --batch or --sweep, not both")
    from kvbench.batching.comparison import HEADINGS, Mix, cells_of, compare

    mix = Mix(trace, input_tokens, output_tokens, length_scale, requests, rate)
    settings, sizes = _settings(model=shape), batch or ([1 << power for power in range(7)] if sweep else [16])
    rows = compare(settings, gpu or _whole_machine(settings), mix, sizes, policy or POLICIES, window_ms / 1e3)
    if as_json:
        print("\n".join(json.dumps(row._asdict()) for row in rows))
    else:
        print_table(HEADINGS, map(cells_of, rows))
        print(f"Simulated on {gpu}." if gpu else "Measured on this machine, with random weights.")


@bench.command()
def perplexity(
    model: Model,
    text: Annotated[Path, typer.Argument(help="A text file.")],
    quantization: AsForServe = None,
    kv_cache_dtype: AsForServe = None,
    windows: Annotated[int, typer.Option(min=1, help="The most windows of 512 tokens to read.")] = 80,
    as_json: AsJson = False,
) -> None:
    """Measure perplexity on a text, to see what quantisation costs."""
    settings = _settings(model=model, quantization=quantization, kv_cache_dtype=kv_cache_dtype)
    if not (words := read_text(text).replace("\r\n", "\n")).strip():
        raise StartupError(f"{text} holds no text")

    import kvbench.engine.perplexity
    from kvctl.processes.model_files import locate_model

    _print(
        kvbench.engine.perplexity.measure(
            settings, _whole_machine(settings), locate_model(settings), words, windows
        ),
        as_json,
    )


@bench.command()
def speculation(
    model: Model,
    file: Annotated[Path, typer.Argument(help="A prompt on each line, or MT-Bench's .jsonl.")],
    speculative: Annotated[
        list[str] | None, typer.Option(help="ngram (the default) or a draft model; may be repeated.")
    ] = None,
    instruction: Annotated[str, typer.Option(help="Goes before each prompt.")] = "",
    prompts: Annotated[int, typer.Option(min=1, help="The most prompts to use.")] = 16,
    concurrency: Annotated[int, typer.Option(min=1, max=128, help="Prompts that are sent together.")] = 1,
    max_tokens: Annotated[int, typer.Option(min=2, help="In each reply.")] = 128,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    as_json: AsJson = False,
) -> None:
    """Compare tokens/s with and without speculation, and check that the tokens are the same."""
    import kvbench.live.speculation

    texts = [
        f"{instruction}\n\n{one}".lstrip() for one in kvbench.live.speculation.read_prompts(file, prompts)
    ]
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=0)
    _print(
        kvbench.live.speculation.measure(model, speculative or ["ngram"], texts, concurrency, params), as_json
    )


@bench.command()
def transports(
    shape: Shape = "smollm2-135m",
    host: Annotated[
        str | None, typer.Option(help="An address of this host that the other can reach.")
    ] = None,
    listen: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Be the source, on this port, until Ctrl-C.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(help="Pull from this HOST:PORT, not from a local process.")
    ] = None,
    kv_transport: Annotated[str | None, typer.Option(help="Measure only this one.")] = None,
    device: DeviceName = None,
    as_json: AsJson = False,
) -> None:
    """Measure GB/s from pool to pool, on this host or between two."""
    if source and listen is not None:
        raise StartupError("give --listen on one host and --source on the other, not both")
    if host in ("0.0.0.0", "::"):
        raise StartupError(f"--host {host}: the other end connects to this address, so give a real one")
    import kvbench.engine.transports

    settings = _settings(model=shape, host=host, port=listen, device=device, kv_transport=kv_transport)
    if listen is not None:
        kvbench.engine.transports.run_source(settings)
        return
    figures = kvbench.engine.transports.measure(settings, source)
    if all(figure.score is None for figure in figures):
        raise StartupError(figures[0].note)
    _print(figures, as_json)


@bench.command()
def router(
    model: Annotated[str, typer.Argument(help="Only its tokenizer and chat template are used.")],
    streams: Annotated[int, typer.Option(min=2, max=4000, help="Streams at once.")] = 768,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to time each API.")] = 8,
    requests: Annotated[
        int, typer.Option(min=1, help="Short requests over which to watch memory.")
    ] = 100_000,
    as_json: AsJson = False,
) -> None:
    """Measure a router on one core, against stand-in workers."""
    import uvloop

    import kvbench.live.router_load
    import kvbench.live.streaming
    from kvctl.processes.model_files import locate_model

    settings = _settings(model=model, load_format="dummy", port=0, grpc_port=0)
    folder = locate_model(settings, weights=False)
    figures = uvloop.run(kvbench.live.streaming.measure(settings, folder, streams, seconds))
    _print(
        figures + uvloop.run(kvbench.live.router_load.measure(settings, folder, streams, requests)), as_json
    )


@bench.command()
def pauses(model: Model, as_json: AsJson = False) -> None:
    """Time the pause in a stream whose worker is killed, frozen or drained."""
    import kvbench.live.pauses

    _print(kvbench.live.pauses.measure(model), as_json)


@bench.command()
def overload(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In each request; replies have about 16.")] = 128,
    seconds: Annotated[float, typer.Option(min=0.1, help="The length of each measurement.")] = 25,
    rounds: Annotated[int, typer.Option(min=1, help="How often to measure each of the two.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Compare what a cluster completes at ten times its capacity with its peak."""
    import kvbench.live.overload

    _print(kvbench.live.overload.measure(model, prompt_tokens, seconds, rounds), as_json)


def _settings(**flags: Any) -> Settings:
    return load_settings(flags)


def _whole_machine(settings: Settings) -> "Share":
    from kvengine.hardware import Share
    from kvengine.platform.cores import Cores

    return Share(free_memory_bytes(), Cores(settings.threads_per_worker or usable_cores()))


def _print(figures: Iterable[Figure], as_json: bool) -> None:
    if as_json:
        print("\n".join(json.dumps(figure._asdict()) for figure in figures))
    else:
        print_table(["Figure", "Measured", ""], (figure[:3] for figure in figures))
