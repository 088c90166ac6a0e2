"""The planner's parts. All times are simulated, so no figure depends on the test's machine."""

import json
import re
from dataclasses import asdict, replace
from functools import cache

import pytest

from kvbench.batching.comparison import Mix, compare
from kvbench.batching.policies import POLICIES, next_batch
from kvbench.engine.profiling import fit_rates
from kvengine.cache.sizing import TierBytes
from kvengine.hardware import Share
from kvengine.platform.cores import Cores
from kvplan.candidates import Candidates
from kvplan.costs.chips import find_chip, preset, write_profile
from kvplan.costs.model import footprint_of
from kvplan.costs.rig import Rig, StepLimits, decode_work
from kvplan.costs.roofline import point, roofline
from kvplan.costs.shapes import model_folder
from kvplan.layout import Layout, Pool
from kvplan.outputs import answer, charts, wording
from kvplan.question import Question
from kvplan.samples import search_sample
from kvplan.search import search
from kvplan.traffic import Traffic
from kvplan.trial import Terms, Trial, _Reply
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvrelay.step_time import Work
from kvsim.performance.router_cost import reading_seconds
from kvsim.workloads.request import Request
from kvsim.workloads.synthetic import chat

TERMS = Terms(0.5, 0.025, 25e9)
CHAT = Traffic([chat(0)(number, 0).scaled(length=2) for number in range(400)])


@cache
def footprint(shape, **settings):
    with model_folder(shape) as folder:
        return footprint_of(folder, Settings(model=shape, **settings))


def rig(shape="llama-3-8b", gpu="h100", tp_size=1):
    return Rig(footprint(shape), preset(gpu), tp_size)


def fixed(prompt, reply):
    return Traffic([Request(0, 0, prompt, reply)])


def layout(placement, prefillers, decoders, limits=(256, 2048)):
    return Layout(placement, Pool(rig(), prefillers), Pool(rig(), decoders), StepLimits(*limits))


def question(shape="llama-3-8b", gpus=("h100",), traffic=CHAT, rate=20, terms=TERMS, tp_size=None):
    return Question(footprint(shape), [*map(preset, gpus)], traffic, rate, terms, tp_size)


def test_llama_7b_has_the_memory_that_the_field_quotes():
    found = roofline(rig("llama-2-7b", "a100"), fixed(2047, 2).lengths(), 0.05)
    assert found.memory.weights == 2 * 6_738_415_616
    assert found.kv_bytes_per_sequence == 1 << 30
    assert sum(found.memory) == 80 << 30
    assert (found.fits, found.fits_unpaged, found.limit) == (56, 28, "memory")


@pytest.mark.parametrize(
    ("gpu", "tokens", "target", "limit"),
    [("h100", 1000, 0.01, "bandwidth"), ("h100", 30, 0.03, "compute"), ("l4", 1000, 0.2, "memory")],
)
def test_the_roofline_gives_the_largest_batch_and_what_limits_it(gpu, tokens, target, limit):
    worker, lengths = rig(gpu=gpu), fixed(tokens, 2).lengths()
    found = roofline(worker, lengths, target)
    assert found.limit == limit
    assert found.best.step_ms <= 1e3 * target
    assert (
        found.best.batch == found.fits
        or point(worker, found.best.batch + 1, lengths.context).step_ms > 1e3 * target
    )


def test_a_step_takes_its_bytes_over_the_bandwidth():
    weights, kv = 2 * (8_030_261_248 - 128_256 * 4096), 8 * 1000 * 131_072
    assert point(rig(), 8, 1000).step_ms == pytest.approx(1e3 * (weights + kv) / preset("h100").bandwidth)


def test_experts_are_read_as_tokens_choose_them_and_ranks_may_copy_kv_heads():
    model = footprint("qwen3-30b-a3b")
    one, many = (model.effort(decode_work(batch, 1)).weight_bytes for batch in (1, 500))
    assert (round(one / 2e9), round(many / 2e9)) == (3, 30)
    assert [model.ranks[tp_size].kv_per_token for tp_size in (1, 4, 8)] == [98_304, 24_576, 24_576]


def test_a_sliding_window_bounds_what_attention_reads():
    with model_folder("llama-3-8b") as folder:
        overrides = {"model_type": "mistral", "sliding_window": 100}
        model = footprint_of(folder, Settings(model="any", hf_overrides=overrides))
    assert model.effort(decode_work(4, 5000)) == model.effort(decode_work(4, 100))


def test_a_fit_finds_the_rates_of_steps_that_it_has_not_seen():
    truth = rig(gpu="l40s")
    works = [decode_work(batch, context) for batch in (1, 8, 64, 256) for context in (64, 2048)]
    works += [Work.of([(position, count)]) for position in (0, 4096) for count in (64, 2048)]
    rates = fit_rates(truth.model, {work: truth.step_seconds(work) for work in works})
    fitted, unseen = Rig(truth.model, replace(truth.chip, **rates)), Work.of([(700, 1)] * 20 + [(900, 300)])
    assert fitted.step_seconds(unseen) == pytest.approx(truth.step_seconds(unseen), rel=0.03)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_back_as_it_was_measured(tmp_path, encoding):
    write_profile(path := tmp_path / "mine.json", chip := replace(preset("l4"), is_measured=True), {})
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert find_chip(str(path)) == chip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a profile"),
        ({"format_version": 2, "chip": {}}, "has format 2; this kvrelay reads 1"),
        ({"format_version": 1, "chip": {"name": "mine"}}, "chip.memory_bytes: Field required"),
        ({"format_version": 1, "chip": asdict(preset("l4")) | {"bandwidth": 0}}, "chip.bandwidth"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "mine.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(StartupError, match=message):
        find_chip(str(path))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (
            {"shape": "llama-3-70b", "tp_size": 1, "terms": Terms(2, 0.026, 25e9)},
            "141.1 GB for weights.* --tensor-parallel-size 4, or --quantization int4, or --gpu b200$",
        ),
        (
            {"gpus": ["l4"], "tp_size": 1},
            r"on l4, a lone stream's step takes 63.\d ms.* --tensor-parallel-size 4",
        ),
        ({"terms": Terms(0.5, 0.0001, 1e9)}, "no batch meets --tpot-target-ms 0.1.* raise the target"),
        ({"traffic": fixed(500_000, 2)}, "no layout meets --ttft-target-ms 500.* a prompt of 500,000 tokens"),
        ({"tp_size": 3}, "these would work: 1, 2, 4, 8"),
    ],
)
def test_a_hopeless_question_gets_the_reason_and_the_nearest_that_works(asked, message):
    smaller = {"--quantization int4": footprint(asked.get("shape", "llama-3-8b"), quantization="int4")}
    with pytest.raises(StartupError, match=message):
        question(**asked).refuse_if_hopeless(smaller)


@pytest.mark.parametrize("cluster", [("colocated", 0, 1), ("strict", 1, 1)])
def test_fast_forwarding_changes_no_requests_times(cluster):
    requests = CHAT.at_rate(8, 60)
    skipped, stepped = (
        Trial(layout(*cluster), TERMS, requests, fast_forwards=one).run() for one in (True, False)
    )
    for name in ("first_token_ms", "time_per_token_ms", "seconds"):
        assert getattr(skipped, name) == pytest.approx(getattr(stepped, name), rel=1e-4)


def test_long_replies_take_the_same_times_in_few_more_reports_than_short_ones(monkeypatch):
    def run(reply, **options):
        reports.clear()
        result = Trial(layout("colocated", 0, 1), TERMS, fixed(16, reply).at_rate(5, 3), **options).run()
        return result, len(reports)

    reports, push = [], _Reply.push
    monkeypatch.setattr(_Reply, "push", lambda *arguments: reports.append(1) or push(*arguments))
    assert run(30_000)[1] < 2 * run(500)[1]
    (skipped, _), (stepped, _) = run(2000), run(2000, fast_forwards=False)
    assert skipped.time_per_token_ms == pytest.approx(stepped.time_per_token_ms, rel=1e-4)


def test_a_lone_request_takes_the_sum_of_its_steps():
    worker, result = rig(), Trial(layout("colocated", 0, 1), TERMS, fixed(1000, 101).requests).run()
    first = reading_seconds(1000) + worker.step_seconds(Work.of([(0, 1000)]))
    assert result.first_token_ms.p50 == pytest.approx(1e3 * first, abs=1)
    assert result.time_per_token_ms.p50 == pytest.approx(
        1e3 * worker.step_seconds(decode_work(1, 1050)), rel=0.01
    )


def test_transfers_share_a_slow_link():
    requests = fixed(2000, 20).at_rate(10, 100)  # 2.6 GB of KV a second.
    trials = [
        Trial(layout("strict", 1, 1), TERMS._replace(link_bytes_per_second=one), requests)
        for one in (25e9, 2e9)
    ]
    assert [one.run().passed for one in trials] == [True, False]


def test_a_traces_prefixes_are_shared_within_one_pass_of_it_only():
    trace = Traffic([Request(number, 0, 1024, 2, (7, 100 + number), 512) for number in range(2)])
    result = Trial(layout("colocated", 0, 1), TERMS, trace.at_rate(0.5, 4)).run()
    assert result.cached_share == pytest.approx(0.25, abs=0.01)
    assert trace.lengths().uncached == 768


@pytest.mark.parametrize("tiers", [TierBytes(host=64 << 30), TierBytes(16 << 30, 200 << 30)])
def test_tiers_keep_the_prefixes_that_the_gpu_cannot(tiers):
    turns = [Request(number, 4 * number, 30_001, 2, (number % 16,), 30_000) for number in range(32)]
    shares = [
        Trial(layout("adaptive", 0, 1), Terms(60, 1, 25e9, one), turns, 16).run().cached_share
        for one in (TierBytes(), tiers)
    ]
    assert shares[0] < 0.1 < 0.9 < shares[1]


def test_candidates_cover_widths_unlike_pools_and_large_fleets():
    candidates = Candidates(question("llama-3-70b", ("h100", "h200"), rate=2000, terms=Terms(2, 0.05, 25e9)))
    layouts = candidates.by_price()
    assert candidates.cells > 1
    assert [one.hourly_price for one in layouts] == sorted(one.hourly_price for one in layouts)
    assert all(candidates.ceiling(one) >= candidates.rate for one in layouts)
    pairs = {tuple((pool.rig.chip.name, pool.rig.tp_size) for pool in one.pools.values()) for one in layouts}
    assert (("h100", 2), ("h200", 2)) in pairs
    assert len({one.limits for one in layouts if one.placement == "colocated"}) > 2


def test_a_sample_that_is_cut_short_does_not_pass_a_growing_queue():
    asked = question(traffic=fixed(256, 2), rate=200, terms=Terms(10, 1, 25e9))
    sample, one = search_sample(asked, 200), layout("colocated", 0, 1)
    assert Trial(one, asked.terms, sample.requests).run().seconds > 1.1 * len(sample.requests) / 200
    assert not Trial(one, asked.terms, *sample).run().passed


def test_a_failed_layout_has_its_reason_and_no_figures_that_seem_to_pass():
    def row(asked):
        one = layout("colocated", 0, 1)
        result = Trial(one, asked.terms, *search_sample(asked, asked.rate)).run()
        table = wording.layouts_table([answer.layout_answer(asked, one, result)])
        return dict(zip(table.headings, *table.rows, strict=True))

    queued = row(question(traffic=fixed(256, 2), rate=200, terms=Terms(10, 1, 25e9)))
    assert re.fullmatch(r"failed: of \S+ requests, \S+ had no first token within 750 ms", queued["Outcome"])
    assert queued["First token p90"] == queued["Per token p90"] == queued["$/M out"] == ""
    slow = row(question(traffic=fixed(16, 20), terms=Terms(1, 0.001, 25e9)))
    assert re.fullmatch(r"failed: of (\d+) requests, \1 took too long per token", slow["Outcome"])


def test_the_chart_marks_a_goodput_that_is_only_a_lower_bound():
    entry = {"placement": "strict", "dollars_per_hour": 6, "layout": "two", "goodput": 24}
    [axes] = charts.goodputs([entry | {"goodput_is_lower_bound": one} for one in (True, False)], 24).axes
    assert [text.get_text() for text in axes.texts] == ["≥ 24", "24"]


def test_a_trials_p90_is_a_time_that_90_percent_keep():
    requests = [Request(number, number / 10, 16 if number else 2000, 1) for number in range(10)]
    times = Trial(layout("colocated", 0, 1), TERMS, requests).run().first_token_ms
    assert times.p50 == pytest.approx(times.p90, rel=0.01)
    assert times.p99 > 2 * times.p90


def test_a_search_that_runs_out_of_time_says_so():
    findings = search(question(), 0.001, 1, print)
    assert (findings.winners, findings.is_complete) == ([], False)


def test_each_baseline_starts_its_batch_when_it_should():
    lengths = {0: 100, 0.01: 200, 1: 105, 2: 100}
    left = [Request(number, time, prompt, 1) for number, (time, prompt) in enumerate(lengths.items())]

    def first(policy, now=0):
        start, batch = next_batch(policy, left, 3, now, 0.05)
        return start, [one.number for one in batch]

    assert first("static") == (1, [0, 1, 2])
    assert first("dynamic") == (0.05, [0, 1])
    assert first("bucketed") == (0.05, [0])
    assert first("bucketed", now=5) == (5, [0, 2, 3])


def test_continuous_batching_wastes_least_and_bucketing_pads_little():
    mix = Mix(None, 512, 256, 1, 400, None)
    static, _, bucketed, continuous = compare(Settings(model="llama-2-7b"), "a100", mix, [16], POLICIES, 0.05)
    assert continuous.padding == 0 < bucketed.padding < 0.1 < 0.35 < static.padding
    assert continuous.idle_slots < 0.05 < 0.35 < static.idle_slots
    assert continuous.tokens_per_second > 1.5 * static.tokens_per_second


def test_the_real_engine_and_the_simulator_form_the_same_batches():
    settings, mix = (
        Settings(model="tiny", device="cpu", max_num_batched_tokens=2048),
        Mix(None, 40, 12, 1, 12, None),
    )
    real, simulated = (
        [(row.padding, row.idle_slots) for row in compare(settings, hardware, mix, [1, 4], POLICIES, 0.05)]
        for hardware in (Share(4 << 30, Cores(1)), "h100")
    )
    assert real == simulated
    assert real[:4] == [(0, 0)] * 4
