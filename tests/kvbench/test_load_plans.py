"""Workloads, traces and the goodput search, with no server."""

import json
import statistics
from itertools import pairwise

import pytest

from kvbench.load.plan import Options, Plan
from kvplan.rate_search import next_rate
from kvrelay.errors import StartupError
from kvsim.workloads import synthetic
from kvsim.workloads.request import Request, ordinary_tokens
from kvsim.workloads.traces import read_trace, spread_ties

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = (
    f"{HEADER}2024-02-29 23:59:58.5000000,403,50\n"
    "2024-02-29 23:59:59.7500000,1250,5\n2024-03-01 00:00:02.5000000,3,1\n"
)
AZURE_REQUESTS = [Request(0, 0, 403, 50), Request(1, 1.25, 1250, 5), Request(2, 4, 3, 1)]
TOKENS = ordinary_tokens(None)


def mooncake(time=0, length=600, ids=(0, 1), **more):
    row = {"timestamp": time, "input_length": length, "output_length": 9, "hash_ids": ids}
    return json.dumps(row | more) + "\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "trace").write_bytes(text.encode(encoding))
        return path

    return save


def requests_of(**options):
    load = Plan(Options(**options)).load()
    return [load.mix(number, 0) for number in range(load.requests)]


def lengths(requests):
    return [(request.prompt_tokens, request.output_tokens) for request in requests]


def in_common(one, other):
    return next(place for place, token in enumerate(one) if token != other[place])


def times(requests):
    return [request.arrival_seconds for request in requests]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (AZURE, "utf-8"),
        (AZURE.replace("\n", "\r\n"), "utf-8-sig"),
        (AZURE.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("1250", "1.250"), "utf-8"),
        ("".join('"' + line.replace(",", '","') + '"\n' for line in AZURE.splitlines()), "utf-8"),
        ("My trace,,\n\n" + AZURE.replace("\n", ",\n,,\n\n").lower(), "utf-8"),
        (AZURE.replace("1250", '"1,250"').replace("403", "403.0").replace("-", "/"), "utf-8"),
        (AZURE.replace("2024-03-01 00:00:02.5000000", "2024-03-01T01:00:02.5+01:00"), "utf-8"),
        (HEADER + "".join(reversed(AZURE.splitlines(keepends=True))), "utf-8"),
    ],
)
def test_a_trace_that_was_saved_again_reads_as_the_clean_one(saved, text, encoding):
    assert read_trace(saved(text, encoding)) == AZURE_REQUESTS


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HEADER + "59:58.5,4,5", "line 2: TIMESTAMP is '59:58.5'.*format the column"),
        (HEADER + "2024-02-29 23:59,4,5", "line 2: TIMESTAMP"),
        (HEADER + "01/02/2024 23:59:58,4,5", "line 2: TIMESTAMP"),
        (HEADER + "45351.99,4,5", "line 2: TIMESTAMP"),
        (AZURE.replace("1250", "1,250"), r"line 3: 4 cell\(s\), where the header has 3"),
        (AZURE.replace("1250", "1.000"), "line 3: ContextTokens is '1.000'"),
        (AZURE.replace(",50", ",0"), "line 2: GeneratedTokens is '0'"),
        (HEADER, "holds no requests"),
        ("a,b\n1,2", "neither CSV with the columns TIMESTAMP"),
        (mooncake() + "\n" + mooncake()[:30], "line 3: not one JSON object"),
        ('{"timestamp": 0}', "line 1: input_length is missing"),
        (mooncake(time="noon"), "line 1: timestamp is 'noon'"),
        (mooncake(output_length=1.5), "line 1: output_length is 1.5"),
        (mooncake(ids=[1, 2, 3]), "line 1: 3 hash_ids for 600 tokens"),
    ],
)
def test_a_trace_that_cannot_be_trusted_is_refused_with_the_line_and_the_cause(saved, text, complaint):
    with pytest.raises(StartupError, match=complaint):
        read_trace(saved(text))


def test_a_trace_in_a_legacy_encoding_is_refused_with_the_line(saved):
    with pytest.raises(StartupError, match="line 2: this is not UTF-8"):
        read_trace(saved("TIMESTAMP,ContextTokens,GeneratedTokens\nMärz,1,1\n", "cp1252"))


@pytest.mark.parametrize(("scale", "shared"), [(1, 1024), (0.1, 102), (2.5, 2560)])
def test_equal_blocks_have_equal_tokens_at_any_scale_until_the_salt_changes(saved, scale, shared):
    trace = saved(mooncake(0, 1500, [7, 8, 9]) + mooncake(1, 1300, [7, 8, 10]), "utf-16")
    requests = requests_of(trace=trace, length_scale=scale)
    prompts = [request.prompt(TOKENS, "one") for request in requests]
    assert [*map(len, prompts)] == [1500 * scale, 1300 * scale]
    assert in_common(*prompts) == shared
    assert in_common(prompts[0], requests[0].prompt(TOKENS, "another")) == 0


def test_equal_times_are_spread_over_a_tick_and_not_over_a_pause():
    requests = [Request(0, time, 1, 1) for time in (0, 0, 0, 3, 3, 60, 63, 63)]
    assert times(spread_ties(requests)) == [0, 1, 2, 3, 4.5, 60, 63, 64.5]
    assert times(spread_ties(requests[:2])) == [0, 0]


def test_a_trace_is_cut_scaled_and_retimed(saved):
    trace = saved(AZURE)
    assert times(requests_of(trace=trace, time_scale=0.5)) == [0, 0.625, 2]
    assert times(requests_of(trace=trace, time_scale=2, seconds=3)) == [0, 2.5]
    assert times(requests_of(trace=trace, rate=10, arrival_cv=0)) == pytest.approx([0, 0.1, 0.2])
    closed = requests_of(trace=trace, requests=2, length_scale=0.25, concurrency=16)
    assert (lengths(closed), times(closed)) == ([(100, 12), (312, 2)], [0, 0])
    with pytest.raises(StartupError, match="holds only 3"):
        requests_of(trace=trace, requests=4)


def test_the_built_in_workloads():
    assert lengths(requests_of(workload="solo")) == [(64, 128)] * 3
    assert lengths(requests_of(workload="decode", concurrency=40)) == [(32, 128)] * 40
    assert lengths(requests_of(input_tokens=5, output_tokens=1, rate=2, seconds=3)) == [(5, 1)] * 6
    assert times(requests_of(workload="stall")) == [0, 0, 0, 0, 2, 3, 4]
    shifting = Plan(Options("shifting", period=10)).load()
    assert lengths(shifting.mix(0, time) for time in (9, 11, 21)) == [(512, 16), (32, 256), (512, 16)]
    assert requests_of() == requests_of(workload="chat") != requests_of(seed=1)
    means = map(statistics.mean, zip(*lengths(requests_of(requests=3000)), strict=True))
    assert [*means] == pytest.approx([1155 / 4, 211 / 4], rel=0.1)


@pytest.mark.parametrize("variation", [0, 1, 3])
def test_arrivals_have_the_rate_and_the_variation_that_were_asked_for(variation):
    intervals = [b - a for a, b in pairwise(synthetic.arrival_times(10_000, 4, variation))]
    assert statistics.fmean(intervals) == pytest.approx(1 / 4, rel=0.01)
    assert 4 * statistics.stdev(intervals) == pytest.approx(variation, abs=0.15)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (Options("chta"), "no workload is called 'chta'; there are solo"),
        (Options(rate=float("nan")), "--rate: must be above 0"),
        (Options(rate=1, concurrency=1), "not both"),
        (Options(output_tokens=4), "needs both"),
        (Options("solo", input_tokens=4, output_tokens=4), "solo has its own lengths"),
        (Options(arrival_cv=2), "needs --rate"),
        (Options("stall", rate=2), "its own seven arrivals"),
        (Options(time_scale=2), "--time-scale is only for"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(options, complaint):
    with pytest.raises(StartupError, match=complaint):
        Plan(options)


@pytest.mark.parametrize(("limit", "found"), [(0.3, 0.3), (1, 1), (37, 37), (0.01, 0), (1e9, 1024)])
def test_the_search_ends_within_five_percent_or_at_the_end_of_its_range(limit, found):
    verdicts = {}
    while rate := next_rate(1, verdicts):
        verdicts[rate] = rate <= limit
    assert found / 1.05 <= max((rate for rate in verdicts if verdicts[rate]), default=0) <= found
    assert len(verdicts) <= 11


def test_an_agents_prompt_goes_on_from_its_last_until_its_task_ends():
    load = Plan(Options("agents", concurrency=3, length_scale=0.5)).load()
    prompts = [load.mix(number, 0).prompt(range(9999)) for number in range(3 * 17)]
    goes_on = [later[: len(one)] == one for one, later in zip(prompts, prompts[3:], strict=False)]
    assert all(goes_on[: 3 * 7])
    assert not all(goes_on)
    assert prompts[0][:256] == prompts[2][:256] != prompts[1][:256]
    assert prompts[0][256:] != prompts[2][256:]
