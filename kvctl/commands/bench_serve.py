"""The flags of `kvrelay bench serve` and `kvrelay bench plot`."""

import asyncio
import importlib.util
import json
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kvbench.load.benchmark import Benchmark
from kvbench.load.grpc_server import GrpcServer
from kvbench.load.outcome import Targets
from kvbench.load.plan import WORKLOADS, Options, Plan, check_positive
from kvbench.load.report import REPORT_FILE, Json, report_of
from kvbench.load.server import Server
from kvbench.load.table import print_report
from kvctl.commands.client import Address, ApiKey, CaCerts, Tls
from kvctl.commands.client_key import key_for_router, key_for_url
from kvrelay.calls import DEFAULT_ADDRESS
from kvrelay.errors import StartupError
from kvrelay.outputs import has_content


def serve(
    workload: Annotated[str | None, typer.Argument(help=f"{', '.join(WORKLOADS)}; chat by default.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Replay this Azure CSV or Mooncake JSONL file.")] = None,
    input_tokens: Annotated[int | None, typer.Option(help="In each prompt of a fixed mix.")] = None,
    output_tokens: Annotated[int | None, typer.Option(help="In each reply of a fixed mix.")] = None,
    period: Annotated[float | None, typer.Option(help="Seconds between shifting's changes; 60.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Keep this many requests in flight.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Requests a second, whatever the server does; --goodput starts here.")
    ] = None,
    arrival_cv: Annotated[
        float | None,
        typer.Option(help="How intervals vary: 0 is even, 1 Poisson (the default), more bursty."),
    ] = None,
    requests: Annotated[int | None, typer.Option(help="Send this many; of a trace, the first.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Send for this long.")] = None,
    length_scale: Annotated[float, typer.Option(help="Multiply prompt and reply lengths by this.")] = 1,
    time_scale: Annotated[float | None, typer.Option(help="Multiply a trace's times by this.")] = None,
    spread_ties: Annotated[bool, typer.Option(help="Spread a trace's equal times over one tick.")] = True,
    seed: Annotated[int, typer.Option(help="For lengths and arrivals; prompts are new in every run.")] = 0,
    ttft_target_ms: Annotated[float | None, typer.Option(help="The longest wait for a first token.")] = None,
    tpot_target_ms: Annotated[float | None, typer.Option(help="The most time per output token.")] = None,
    goodput: Annotated[
        bool, typer.Option("--goodput", help="Find the highest rate at which 90% meet both targets.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    url: Annotated[
        str | None, typer.Option(help="Use this OpenAI-compatible HTTP server instead of --address.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="With --url, if it lists no model or several.")] = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="If the server does not say, and it is below 30,000.")
    ] = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_certs: CaCerts = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a request has failed.")] = 600,
    label: Annotated[str | None, typer.Option(help="The run's name in reports and plots.")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Save the report as JSON.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON instead of tables.")] = False,
) -> None:
    """Load a running kvrelay, or any OpenAI-compatible server, and report latency and throughput."""
    check_positive(ttft_target_ms=ttft_target_ms, tpot_target_ms=tpot_target_ms, timeout=timeout)
    if goodput and not (ttft_target_ms and tpot_target_ms):
        raise StartupError("--goodput needs --ttft-target-ms and --tpot-target-ms")
    if vocab_size is not None and vocab_size < 2:
        raise StartupError("--vocab-size: must be at least 2")
    if model and url is None:
        raise StartupError("--model needs --url; over gRPC, the router says which model it serves")
    if url and (tls or ca_certs) and not url.strip().lower().startswith("https:"):
        raise StartupError("--url: must begin with https:// for --tls or --ca-certs")
    if output:
        REPORT_FILE.check(output)
    options = Options(
        workload=workload,
        trace=trace,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        period=period,
        concurrency=concurrency,
        rate=1 if goodput and rate is None else rate,
        arrival_cv=arrival_cv,
        requests=requests,
        seconds=seconds,
        length_scale=length_scale,
        time_scale=time_scale,
        spread_ties=spread_ties,
        seed=seed,
    )
    benchmark = Benchmark(Plan(options), Targets(ttft_target_ms, tpot_target_ms), is_search=goodput)

    def server() -> Server:
        if url is None:
            return GrpcServer(address, key_for_router(api_key), ca_certs or tls)
        # Late, so that the other commands start without httpx.
        from kvbench.load.http_server import HttpServer

        return HttpServer(url, model, key_for_url(api_key, url), ca_certs)

    async def measure() -> None:
        await benchmark.measure(server(), vocab_size, timeout)

    _allow_many_connections()
    with suppress(KeyboardInterrupt):
        asyncio.run(measure())
    raise typer.Exit(_report(benchmark, label, output, as_json) if benchmark.runs else 130)


def plot(
    reports: Annotated[list[Path], typer.Argument(help="Files saved by `kvrelay bench serve -o`.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="A .png, .svg or .pdf.")] = Path("runs.png"),
) -> None:
    """Draw several runs of `kvrelay bench serve` side by side."""
    if not importlib.util.find_spec("matplotlib"):
        raise StartupError("plots need matplotlib; install kvrelay with its `plot` extra")
    import kvbench.load.plot

    kvbench.load.plot.plot(reports, output)
    print(f"wrote {output}")


def _report(benchmark: Benchmark, label: str | None, output: Path | None, as_json: bool) -> int:
    """Returns the exit status."""
    report = report_of(benchmark, label)
    try:
        if as_json:
            print(json.dumps(report))
        else:
            print_report(report)
    finally:  # A closed pipe must not cost the run its file.
        if output:
            _save(report, benchmark, output)
    if report["interrupted"]:
        return 130
    return 0 if (report["goodput"]["rate"] if report["goodput"] else report["result"]["completed"]) else 1


def _save(report: Json, benchmark: Benchmark, output: Path) -> None:
    if has_content(output) and not any(one.is_complete for run in benchmark.runs for one in run.outcomes):
        print(f"no request completed, so {output} is left as it was", file=sys.stderr)
    else:
        REPORT_FILE.write(output, f"{json.dumps(report)}\n".encode())


def _allow_many_connections() -> None:
    """HTTP needs one for each stream, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # Some systems refuse an unlimited number.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
