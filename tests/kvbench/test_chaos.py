import pytest

from kvbench.chaos.run import run_chaos
from kvbench.chaos.schedule import seeded_faults
from kvbench.chaos.workload import SORTS, Output, difference, seeded_requests
from tests.support.processes import program


@pytest.mark.long
def test_one_fault_of_each_kind_changes_no_output(tmp_path):
    program("redis-server")
    levers = ["--quantization", "int4", "--kv-cache-dtype", "int8", "--decode-speculative", "ngram"]
    report = run_chaos(tmp_path, requests=100, faults=5, seed=0, worker_flags=levers)
    assert not report.problems, str(report)
    assert (report.identical, len(report.faults)) == (100, 5)
    assert report.distinct_outputs > 90
    assert report.distinct_token_ids > 200
    assert min(report.in_flight) > 0
    assert report.failovers > 0


def test_the_seed_alone_decides_and_covers_every_sort():
    assert seeded_requests(100, 0) == seeded_requests(100, 0) != seeded_requests(100, 1)
    assert seeded_faults(50, 0) == seeded_faults(50, 0) != seeded_faults(50, 1)
    assert {request.sort for request in seeded_requests(100, 0)} == set(SORTS)
    assert len({(fault.kind, fault.target) for fault in seeded_faults(50, 0)}) == 12
    assert [fault.kind for fault in seeded_faults(7, 0, tp_size=2)[5:]] == ["kill a rank", "freeze a rank"]


def test_any_change_in_an_output_is_a_difference():
    expected = {0: Output([1, 2], "ab", [], ["stop"])}
    assert difference(expected, {0: Output([1, 2], "ab", [], ["stop"])}) is None
    assert "token_ids[1:]" in difference(expected, {0: Output([1], "ab", [], ["stop"])})
    assert "text[2:]" in difference(expected, {0: Output([1, 2], "abb", [], ["stop"])})
    assert "finish_reasons" in difference(expected, {0: Output([1, 2], "ab", [], ["length"])})
    assert "choices" in difference(expected, {})
