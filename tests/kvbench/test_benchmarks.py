import json
import random

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from kvbench.gpu_check import Part, check
from kvbench.live import large_fleet, overload
from kvbench.live.speculation import read_prompts
from kvengine.models.config import read_config
from kvengine.models.loader.tensors import parameters
from kvengine.models.spec import spec_of
from kvengine.plan import GREEDY, Chunk, work_of
from kvplan.costs.chips import read_profile
from kvplan.costs.model import footprint_of
from kvplan.costs.shapes import model_folder
from kvrelay.errors import StartupError
from kvrelay.figures import Figure
from kvrelay.settings import Settings
from tests.support.models import SMOLLM, save_tiny_model
from tests.support.processes import run


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-3-8b", 8_030_261_248),
        ("qwen3-8b", 8_190_735_360),
        ("smollm2-135m", 134_515_008),
        ("smollm2-360m", 361_821_120),
        ("llama-3-70b", 70_553_706_496),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen3.5-0.8b", 752_393_024),
        ("gpt-oss-20b", 20_914_757_184),
    ],
)
def test_shapes_have_the_published_sizes(shape, count):
    with model_folder(shape) as folder:
        assert parameters(spec_of(read_config(folder))) == count


@pytest.mark.parametrize("grammars", [False, True])
def test_the_hosts_step_takes_every_stream_through_its_reply(tiny, grammars):
    pytest.importorskip("triton")
    from kvbench.host_step import Host

    host = Host(tiny, 3, 40, 30, grammars=grammars, temperature=1)
    assert list([host.step() for _ in range(30)][-1]) == ["plan", "launch", "finish", "report"]
    assert (host.state.load().tokens_generated, host.state.load().streams) == (3 * 29, 3)


def test_the_floor_counts_each_weight_and_the_context_once():
    with model_folder("smollm2-135m") as folder:
        model = footprint_of(folder, Settings(model="any"))
    effort = model.effort(work_of([Chunk("", 999, [0], [], (GREEDY,))] * 2))
    assert effort == (2 * 134_515_008, 2 * 2 * 134_515_008, 2 * 1000 * 23_040, 2 * 30 * 4 * 576 * 1000)


@pytest.mark.long
def test_bench_kernels_reports_steps_and_transports_and_saves_a_profile(tmp_path):
    flags = "--device", "cpu", "--batch", 3, "--context", 40, "--threads-per-worker", 1, "--json"
    result = run("bench", "kernels", "tiny", *flags, "--profile", tmp_path / "cpu.json")
    assert read_profile(tmp_path / "cpu.json").cpu_threads == 1
    scores = {figure["name"]: figure["score"] for figure in map(json.loads, result.stdout.splitlines())}
    assert scores.pop("nccl transport") is None
    steps, transports = (
        ["decode 3 x 40", "the same, with top-p", "a prompt of 40 beside 0 streams", "prefill 120"],
        [f"{name} transport" for name in ("grpc", "ipc", "nixl", "gloo")],
    )
    bound = ["grpc bound", "grpc share of its bound"]
    assert list(scores) == ["memory bandwidth", "matrix rate", *steps, "profile", *transports, *bound]
    assert all(score > 0 for score in scores.values())


def test_gpu_check_goes_on_past_failures_and_shows_misses(capsys):
    slow = json.dumps(Figure("decode 1", "9 ms", "", 1.4)._asdict())
    parts = [
        Part("crashes", ["-c", "raise SystemExit('no luck')"], 60),
        Part("hangs", ["-c", "import signal; signal.pause()"], 1),
        Part("measures", ["-c", f"print({slow!r})"], 60),
    ]
    assert not check(parts)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "crashes FAILED no luck",
        "hangs FAILED stopped after 1 s",
        "measures decode 1 9 ms MISSED: at most 1.35 x",
    ]
    assert check(parts[2:])


@pytest.mark.long
def test_bench_router_streams_on_every_api_and_watches_memory():
    result = run("bench", "router", SMOLLM, "--streams", 4, "--seconds", 1, "--requests", 20, "--json")
    scores = {figure["name"]: figure["score"] for figure in map(json.loads, result.stdout.splitlines())}
    apis = [f"{api}, 4 streams" for api in ("HTTP", "Responses", "Messages", "gRPC")]
    assert list(scores)[:6] == [*apis, "not spread", "memory after 4 requests"]
    del scores["not spread"]  # It may be below the clock's resolution.
    assert all(score > 0 for score in scores.values())


def figures_of(*arguments):
    result = run("bench", *arguments, "--json", env={"KVRELAY_DEVICE": "cpu"})
    assert result.returncode == 0, result.stderr
    return {figure["name"]: figure for figure in map(json.loads, result.stdout.splitlines())}


@pytest.mark.long
def test_bench_overload_runs_both_loads(tiny):
    figures = figures_of("overload", tiny, "--prompt-tokens", 16, "--seconds", 0.5, "--rounds", 1)
    assert all(figures[name]["score"] > 0 for name in ("peak rate", "load offered", "completed under it"))
    assert list(figures)[3:] == ["memory growth", "time to a refusal"]


@pytest.mark.long
def test_bench_speculation_compares_each_way_with_none(tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one one one\r\n\r\ntwo two\r\n", "utf-16")
    figures = figures_of("speculation", tiny, prompts, "--max-tokens", 40)
    assert list(figures) == ["none", "ngram"]
    assert figures["none"]["score"] == 1
    assert figures["ngram"]["note"].endswith("the same 80 tokens in all")


def test_prompts_are_spread_over_their_file_and_a_bad_line_is_named(tmp_path):
    lines = [json.dumps({"turns": [f"first {number}", "second"]}) for number in range(6)]
    (path := tmp_path / "questions.jsonl").write_text("\n".join(lines))
    assert read_prompts(path, 2) == ["first 0", "first 3"]
    path.write_text("\n".join([*lines, "{}"]))
    with pytest.raises(StartupError, match="line 7"):
        read_prompts(path, 2)


@pytest.mark.long
def test_perplexity_is_that_of_transformers_on_each_windows_second_half(tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=512)
    text = "".join(random.Random(0).choices("abcdefg ", k=1100))
    (folder / "text").write_text(text)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    windows = torch.tensor(tokens[:1024]).view(2, 512)
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(windows).logits
    loss = torch.nn.functional.cross_entropy(logits[:, 256:-1].flatten(0, 1), windows[:, 257:].flatten())
    figure = figures_of("perplexity", folder, folder / "text", "--kv-cache-dtype", "float32")["perplexity"]
    assert (figure["score"], figure["note"]) == (pytest.approx(loss.exp().item(), 1e-3), "over 510 tokens")


def test_overload_figures_own_up_to_a_load_that_fell_short():
    peak = overload._Tally(seconds=2, completed=20)
    loaded = overload._Tally(4, 200, 36, [0.3, 0.001, 0.002], [100_000_000, 0, 0, 103_000_000])
    figures = overload._figures(peak, loaded)
    assert [figure.score for figure in figures] == [10, 5, 0.9, 3, 0.002]
    assert figures[1].note.startswith("short of 10 x")


@pytest.mark.long
def test_bench_pauses_reports_each_fault_and_that_a_drain_recomputes_nothing(tmp_path):
    figures = figures_of("pauses", save_tiny_model(tmp_path, max_position_embeddings=8192))
    assert list(figures) == [f"longest pause after a {fault}" for fault in ("freeze", "kill", "drain")]
    assert ["recomputing 0 tokens" in figure["note"] for figure in figures.values()] == [False, False, True]
    assert all(figure["score"] > 0 for figure in figures.values())


@pytest.mark.long
def test_the_large_fleet_benchmark_fills_the_queue_and_measures_every_load(tiny, capsys):
    rates = ["--tokens-per-second", "500", "--requests-per-second", "20", "--queued", "20"]
    large_fleet.main(["--model", str(tiny), "--workers", "4", "--routers", "1", "--seconds", "1", *rates])
    rows = [line.split(" | ") for line in capsys.readouterr().err.splitlines() if " | " in line]
    assert [(row[0], int(row[3]) > 0, float(row[-1])) for row in rows] == [
        (f"{unit}, {queue} queue", queue == "full", 1)
        for unit in ("tokens", "requests")
        for queue in ("empty", "full")
    ]
