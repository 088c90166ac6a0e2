"""The load generator against a real cluster, and against scripted servers for what other servers do."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

from kvbench.load import goodput
from kvbench.load.benchmark import Benchmark
from kvbench.load.grpc_server import GrpcServer
from kvbench.load.http_server import HttpServer
from kvbench.load.outcome import Outcome, Targets
from kvbench.load.plan import Load, Options, Plan
from kvbench.load.plot import draw
from kvbench.load.report import report_of, summary_of
from kvbench.load.run import Run
from kvbench.load.sender import Sender
from kvbench.load.table import print_report
from kvctl.cli import command_line
from kvrelay.errors import StartupError
from kvsim.workloads import synthetic
from kvsim.workloads.request import Request
from tests.support.cluster import strict_cluster
from tests.support.models import VOCABULARY
from tests.support.processes import KVRELAY

LAX = Targets(60_000, 60_000)
KEY = "sk-load"


@pytest.fixture(scope="module")
async def cluster(tiny):
    async with strict_cluster(tiny, router={"api_key": [KEY]}) as cluster:
        yield cluster


@pytest.fixture
async def saved(cluster, tmp_path):
    """The report of a short run."""
    flags = f"--address {cluster.address} --api-key {KEY} --input-tokens 4 --output-tokens 2 --requests 2"
    await bench("serve", *flags.split(), "-o", path := tmp_path / "run.json")
    return path


async def bench(*arguments):
    """Returns the exit status."""
    return await asyncio.to_thread(command_line(), ["bench", *map(str, arguments)], standalone_mode=False)


def token(text="a", finish=None, **usage):
    return {"choices": [{"text": text, "finish_reason": finish}], "usage": usage or None}


def total(count):
    return {"choices": [], "usage": {"completion_tokens": count}}


@asynccontextmanager
async def scripted(reply):
    """An HTTP server whose stream is the chunks that `await reply(body)` gives."""

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        if head.startswith("get"):
            kind = "application/json"
            content = json.dumps({"data": [{"id": "other", "meta": {"n_vocab": 100}}]})
        else:
            body = await reader.readexactly(int(head.split("content-length:")[1].split()[0]))
            chunks = await reply(json.loads(body))
            content = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)
            kind, content = "text/event-stream", f": keep-alive\r\n\r\n{content}"
        writer.write(
            f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n{content}".encode()
        )

    async def serve(reader, writer):
        with (
            closing(writer),
            suppress(asyncio.IncompleteReadError, ConnectionError),
        ):  # A trial was cut short.
            await answer(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield HttpServer(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/")


async def obedient(body):
    return [token(finish="length", completion_tokens=body["max_tokens"])]


@pytest.mark.parametrize("api", ["grpc", "http"])
async def test_a_replay_reports_shared_prefixes_and_refusals_and_can_be_plotted(
    cluster, api, tmp_path, capsys
):
    trace, saved, picture = tmp_path / "trace.jsonl", tmp_path / "run.json", tmp_path / "runs.png"
    rows = [(1024, [1, 2]), (1024, [1, 3]), (10_240, [])]
    trace.write_text(
        "\n".join(
            json.dumps({"timestamp": 0, "input_length": length, "output_length": 48, "hash_ids": ids})
            for length, ids in rows
        )
    )
    server = {
        "grpc": ["--address", cluster.address],
        "http": ["--url", cluster.url, "--vocab-size", VOCABULARY],
    }
    flags = f"--concurrency 1 --length-scale 0.125 --ttft-target-ms 60000 --api-key {KEY} --label {api}"
    assert await bench("serve", "--trace", trace, "-o", saved, *server[api], *flags.split()) == 0

    report = json.loads(saved.read_text())
    result = report["result"]
    assert (report["format_version"], report["label"], report["model"]) == (1, api, "tiny")
    assert (result["prompt_tokens"], result["output_tokens"], result["cached_tokens"]) == (256, 12, 64)
    assert result["share_meeting_targets"] == 2 / 3
    cause = {"grpc": "invalid argument", "http": "HTTP 400"}[api]
    assert [row["error"] for row in report["requests"]] == [None, None, cause]
    assert f"1 failed with {cause}, such as: " in capsys.readouterr().out

    [legend] = draw([report]).legends
    assert f"{api} (1 of 3 requests failed" in legend.texts[0].get_text()
    if api == "grpc":
        await bench("plot", saved, saved, "-o", picture)
        assert picture.read_bytes().startswith(b"\x89PNG")


async def test_a_server_that_cannot_be_used_is_one_error_with_advice(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{unused.getsockname()[1]}"
        for flags, advice in [
            (f"--address {nobody}", "is a router listening"),
            (f"--url http://{nobody}", "no connection.*check --url"),
            (f"--url {nobody}", "must look like http://"),
            (f"--address {cluster.address}", "check --api-key"),
            (f"--url {cluster.url}", "check --api-key"),
            (f"--url {cluster.url} --api-key {KEY} --model other", "check --url and --model"),
        ]:
            with pytest.raises(StartupError, match=advice):
                await bench("serve", *flags.split())


async def test_a_trial_stops_once_it_cannot_pass_and_cancels_its_requests(cluster):
    server = GrpcServer(cluster.address, KEY)
    sender = await Sender.connect(server)
    requests = [Request(number, 0 if number < 2 else 3600, 8, 4) for number in range(10)]
    trial = Run(Load.scheduled(requests), Targets(100, 60_000))
    cluster.prefill.steps.hold()
    await trial.send(sender, goodput.can_pass)
    cluster.prefill.steps.release()
    await cluster.clean()
    await server.aclose()
    summary = summary_of(trial)
    assert not goodput.has_passed(trial)
    assert [summary[key] for key in ("sent", "missed", "cancelled", "failed")] == [2, 2, 2, 0]


async def test_a_search_counts_failures_as_misses_and_never_repeats_a_prompt(capsys):
    prompts = []

    async def fails_above_a_rate(body):
        prompts.append(tuple(body["prompt"]))
        is_overloaded = len(body["prompt"]) == 12 and benchmark.runs[-1].rate > 700
        return [{"error": {"message": "full"}}] if is_overloaded else await obedient(body)

    options = Options(input_tokens=12, output_tokens=2, rate=500, requests=10)
    benchmark = Benchmark(Plan(options), LAX, is_search=True)
    async with scripted(fails_above_a_rate) as server:
        await benchmark.measure(server)
    report = report_of(benchmark)
    assert 700 / 1.05 < report["goodput"]["rate"] == report["result"]["rate"] <= 700
    assert not report["goodput"]["is_lower_bound"]
    assert report["goodput"]["trials"][1]["errors"]["error in the stream"]["example"] == "full"
    assert len(set(prompts)) == len(prompts)
    assert max(map(max, prompts)) < 100
    print_report(report)
    assert f"Goodput: {report['goodput']['rate']:.3g} requests/s." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([token(completion_tokens=3), token(finish="length", completion_tokens=4), total(4)], (3, 2)),
        ([token(), token(""), token("\u2028"), token(), token("", "length"), total(4)], (1, 4)),
        ([token(), token("abc", "length"), total(4)], (1, 2)),
        ([token(), token(finish="stop"), total(2)], "wrong length"),
        ([token(), token()], "cut short"),
        (["not a chunk"], "bad reply"),
    ],
)
async def test_the_streams_of_other_servers_are_counted_or_failed_by_cause(chunks, expected):
    outcome = Outcome(Request(0, 0, 1, 4), 0)
    async with scripted(lambda _: asyncio.sleep(0, chunks)) as server:
        await Sender(server, "other", range(9), 60).send([1], outcome, time.monotonic)
    counts = outcome.first_message_tokens, len(outcome.arrivals)
    assert (counts if outcome.is_complete else outcome.failure.cause) == expected


@pytest.mark.parametrize(("concurrency", "together"), [(3, 3), (None, 6)])
async def test_only_a_closed_loop_waits_for_replies(concurrency, together):
    barrier, most = asyncio.Barrier(together), 0

    async def in_groups(body):
        nonlocal most
        await barrier.wait()
        most = max(most, len(run.outcomes) - run.ended)
        return await obedient(body)

    run = Run(Load(synthetic.fixed(4, 2), 6, concurrency=concurrency), LAX)
    async with scripted(in_groups) as server:
        await run.send(Sender(server, "other", range(9), 60))
    assert (most, summary_of(run)["completed"]) == (together, 6)


async def test_a_request_that_is_never_answered_times_out(cluster):
    server = GrpcServer(cluster.address, KEY)
    sender = replace(await Sender.connect(server), timeout=0.05)
    cluster.prefill.steps.hold()
    failure = await sender.warm_up()
    cluster.prefill.steps.release()
    await server.aclose()
    assert failure.cause == "timeout"


def test_the_figures_of_messages_with_several_tokens_and_of_a_late_client():
    run = Run(Load(synthetic.fixed(1, 1), 3), Targets(ttft_ms=1500, tpot_ms=600))
    for request, sent, messages in [
        (Request(0, 0, 10, 5), 0, [(1, 2), (3, 3), (9, 0)]),
        (Request(1, 0, 10, 1), 0, [(2, 1)]),
        (Request(2, 1, 20, 2, is_disturbance=True), 1.5, [(2, 1), (9, 1)]),
    ]:
        run.outcomes.append(outcome := Outcome(request, sent, is_complete=True))
        for message in messages:
            outcome.add_message(*message)
    run.seconds = 10
    summary = summary_of(run)
    assert summary["first_token_ms"] == {"p50": 1000, "p90": 2000, "p99": 2000, "max": 2000}
    assert [outcome.second_token for outcome in run.outcomes] == [0, None, 7]
    assert (summary["gap_ms"]["max"], summary["time_per_token_ms"]["max"]) == (2000, 500)
    assert (summary["prompt_tokens_per_second"], summary["output_tokens_per_second"]) == (4, 0.8)
    assert (summary["tokens_per_message"], summary["share_meeting_targets"]) == (8 / 5, 1 / 3)
    [warning] = summary["warnings"]
    assert "could not keep the schedule: 1 of 3" in warning


def test_ten_slow_requests_in_a_hundred_are_beyond_p90():
    run = Run(Load(synthetic.fixed(1, 1), 100), LAX)
    for number in range(100):
        run.outcomes.append(outcome := Outcome(Request(number, 0, 1, 1), 0, is_complete=True))
        outcome.add_message(0.1 if number < 90 else 5, 1)
    run.seconds = 5
    assert summary_of(run)["first_token_ms"] == {"p50": 100, "p90": 100, "p99": 5000, "max": 5000}


async def test_no_output_replaces_a_file_that_its_command_did_not_write(cluster, tmp_path):
    trace, report = tmp_path / "trace.csv", tmp_path / "run.json"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.680,8,2\n")
    (link := tmp_path / "link.json").symlink_to(trace)
    Figure().savefig(drawing := tmp_path / "drawing.png")
    serve = ["serve", "--address", cluster.address, "--api-key", KEY, "--trace", trace, "-o"]
    for _ in range(2):
        assert await bench(*serve, report) == 0
    for command, victim in [
        (serve, trace),
        (serve, link),
        (["plot", report, "-o"], drawing),
        (["kernels", "tiny", "--no-transports", "--profile"], report),
    ]:
        before = victim.read_bytes()
        with pytest.raises(StartupError, match=f"{victim} is not"):
            await bench(*command, victim)
        assert victim.read_bytes() == before


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
async def test_a_plot_replaces_an_earlier_plot(saved, suffix, monkeypatch):
    monkeypatch.setattr("kvbench.load.plot.draw", lambda reports: Figure())  # Drawing takes seconds.
    for _ in range(2):
        await bench("plot", saved, "-o", saved.with_suffix(f".{suffix}"))


async def test_an_earlier_report_outlives_a_run_in_which_nothing_finished(cluster, saved, capsys):
    before, flags = saved.read_bytes(), f"--api-key {KEY} --input-tokens 9000 --output-tokens 1 --requests 1"
    assert await bench("serve", "--address", cluster.address, *flags.split(), "-o", saved) == 1
    assert saved.read_bytes() == before
    assert f"{saved} is left as it was" in capsys.readouterr().err


async def test_an_earlier_report_outlives_a_write_that_fails(cluster, saved):
    before, flags = saved.read_bytes(), f"--api-key {KEY} --input-tokens 4 --output-tokens 1 --requests 1"
    command = [*KVRELAY, "bench", "serve", "--address", cluster.address, *flags.split(), "-o", saved]
    small_disk = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh"]
    done = await asyncio.to_thread(subprocess.run, [*small_disk, *command], capture_output=True, text=True)
    assert f"cannot write {saved}" in done.stderr
    assert (done.returncode, saved.read_bytes(), [*saved.parent.iterdir()]) == (1, before, [saved])


async def test_plot_refuses_what_it_cannot_draw(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    for content, complaint in [
        ("runs", "is not JSON"),
        ("[]", "is not a report"),
        ('{"format_version": 2}', "has format 2"),
        ('{"format_version": 1}', "is not as"),
    ]:
        path.write_text(content)
        with pytest.raises(StartupError, match=complaint):
            await bench("plot", path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(StartupError, match="`plot` extra"):
        await bench("plot", path)


async def test_an_agent_pauses_after_each_reply_and_then_finds_its_prefix_cached(cluster):
    load = Plan(Options("agents", concurrency=2, requests=6, length_scale=0.1)).load()
    async with aclosing(GrpcServer(cluster.address, KEY)) as server:
        await (run := Run(replace(load, pause_seconds=0.01), LAX)).send(await Sender.connect(server))
    turns = sorted(run.outcomes, key=lambda outcome: outcome.request.number)
    assert len(turns) == 6
    for earlier, later in zip(turns, turns[2:], strict=False):
        assert later.sent > earlier.arrivals[-1]
        assert later.cached_tokens >= 96
