"""`kvrelay plan`, as a user runs it."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import yaml
from typer.testing import CliRunner

from kvctl.cli import command_line
from kvrelay.config import load_settings
from kvrelay.errors import StartupError
from tests.deploy.helm import IMAGE, rendered

LOAD = "--input-tokens", 2000, "--output-tokens", 8, "--rate", 24
TARGETS = "--ttft-target-ms", 300, "--tpot-target-ms", 20
FILES = "kvrelay.yaml", "values.yaml", "report.html"


def plan(*arguments):
    return CliRunner().invoke(command_line(), ["plan", *map(str, arguments)], catch_exceptions=False)


def tags_of(path):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(path.read_text())
    return tags


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    result = plan("llama-3-8b", "--gpu", "H100", "--price", 2.5, *LOAD, *TARGETS, "-o", folder, "--json")
    assert result.exit_code == 0, result.stderr
    assert "passed" in result.stderr
    return json.loads(result.stdout), folder


def test_it_finds_the_cheapest_layout_of_each_placement_and_its_cost(planned):
    search = planned[0]["search"]
    best = search["cheapest"][0]
    assert {one["placement"] for one in search["cheapest"]} == {"adaptive", "strict", "colocated"}
    assert all(one["goodput"] >= 24 and one["share_meeting_targets"] >= 0.9 for one in search["cheapest"])
    assert best["gpus"] == min(one["gpus"] for one in search["tried"] if one["passed"]) == 2
    assert best["dollars_per_million_output_tokens"] == pytest.approx(2 * 2.5 / (24 * 8 * 3600) * 1e6)


def test_the_config_file_loads_and_holds_until_the_rate_doubles(planned):
    answer, folder = planned
    best, settings = answer["search"]["cheapest"][0], load_settings({}, config := folder / "kvrelay.yaml")
    assert (settings.placement, settings.max_num_seqs, settings.tpot_target_ms) == (
        best["placement"],
        best["max_num_seqs"],
        20,
    )
    assert "it meets the targets" in plan("--check", config, "--gpu", "h100", *LOAD).output
    (tight := folder / "tight.yaml").write_text(config.read_text() + "num-kv-blocks: 9\n")
    assert (
        "in place of: num-kv-blocks" in plan("--check", tight, "--gpu", "h100", *LOAD, "--seconds", 1).output
    )
    doubled = plan("--check", config, "--gpu", "h100", *LOAD[:-1], 48, "--json")
    assert (doubled.exit_code, json.loads(doubled.stdout)["check"]["passed"]) == (1, False)


def test_the_chart_takes_the_helm_values(planned):
    answer, folder = planned
    objects = rendered(IMAGE | {"model.revision": "0" * 40}, "--values", folder / "values.yaml")
    for role, pool in answer["search"]["cheapest"][0]["pools"].items():
        assert objects["Deployment", f"kvrelay-{role}"]["spec"]["replicas"] == pool["workers"]
    values = yaml.safe_load((folder / "values.yaml").read_text())
    assert values["model"]["name"].startswith("meta-llama/")
    router = values["router"]
    assert router["replicas"] * router["settings"]["api-server-count"] >= answer["router_cores"] >= 1


def test_the_report_has_its_four_pictures_inside_it(planned):
    sources = [
        attributes["src"] for _, attributes in tags_of(planned[1] / "report.html") if "src" in attributes
    ]
    assert [source.partition(",")[0] for source in sources] == ["data:image/svg+xml;base64"] * 4


def test_the_report_begins_with_the_gpus_and_their_cost(planned):
    first = re.search("<p>(.*)</p>", (planned[1] / "report.html").read_text())[1]
    assert first.startswith("Use 2 GPUs, at $5.00 an hour: ")


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_was_edited_is_not_replaced(planned, tmp_path, name):
    folder = shutil.copytree(planned[1], tmp_path / "plan")
    with (folder / name).open("a") as file:
        file.write("api-key-file: keys.txt\n")
    before = [(folder / one).read_bytes() for one in FILES]
    with pytest.raises(StartupError, match=f"{name} is not an unedited file"):
        plan("llama-3-8b", "--gpu", "h100", *LOAD, *TARGETS, "--search-seconds", 0.001, "-o", folder)
    assert [(folder / one).read_bytes() for one in FILES] == before


def test_a_search_in_which_no_trial_finished_says_so_and_keeps_the_earlier_plan(planned, tmp_path):
    folder = shutil.copytree(planned[1], tmp_path / "plan")
    result = plan("llama-3-8b", "--gpu", "h100", *LOAD, *TARGETS, "--search-seconds", 0.001, "-o", folder)
    assert result.exit_code == 1
    assert "No trial finished in time" in result.output
    assert "met the targets" not in result.output
    assert all((folder / name).read_bytes() == (planned[1] / name).read_bytes() for name in FILES)


def test_a_folder_and_a_trace_are_enough_and_a_name_stays_text(tiny, planned, tmp_path):
    (folder := tmp_path / "<script>$x$").mkdir()
    (folder / "config.json").write_bytes((tiny / "config.json").read_bytes())
    rows = [f"2023-11-16 18:15:{second:02}.000,9000,5" for second in range(11)]
    (trace := tmp_path / "trace.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    shutil.copy(planned[1] / "report.html", tmp_path)  # Unedited, so it is replaced.
    result = plan(folder, "--gpu", "l4", "--trace", trace, *TARGETS, "--search-seconds", 0, "-o", tmp_path)
    text = " ".join(result.output.split())
    assert "at 1.1 requests/s, of 9,000 tokens in and 5 out" in text
    assert "a real cluster would refuse such requests" in text
    assert "&lt;script&gt;" in (tmp_path / "report.html").read_text()
    assert "script" not in dict(tags_of(tmp_path / "report.html"))
    assert not (tmp_path / "kvrelay.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "llama-3-8b --gpu h9000 --rate 1",
            "h9000 is neither .* l4, l40s, a100-40gb, a100, h100, h200, b200",
        ),
        ("llama-3-8b --rate 1", "give --gpu"),
        ("llama-3-8b --gpu h100", "give --rate"),
        ("llama-3-8b --gpu h100 --rate nan", "--rate: must be above 0"),
        ("llama-3-8b --gpu h100 --rate 1", "give --tpot-target-ms"),
        ("llama-3-8b --gpu h100 --gpu l4 --price 2 --rate 1", "give one for each"),
        ("llama-3-8b --gpu h100 --rate 0.0001", "from 0.05 to"),
        ("llama-3-8b --gpu h100 --rate 1 --tpot-target-ms 30 --dtype float32", "no rates for float32"),
        ("llama-3-8b --gpu h100 --rate 1 --tpot-target-ms 30 --tensor-parallel-size 16", "work: 1, 2, 4, 8$"),
        ("llama-9 --gpu h100 --rate 1 --tpot-target-ms 30", "one of: .*llama-2-7b, llama-3-8b"),
    ],
)
def test_bad_input_is_refused_with_the_cause(arguments, message):
    with pytest.raises(StartupError, match=message):
        plan(*arguments.split())
