"""One use of `kvrelay plan`: it finds the model's config, shows progress, prints and writes the files."""

import importlib.util
import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from kvctl.processes.model_files import locate_config
from kvplan.costs.chips import Chip
from kvplan.costs.footprint import Footprint
from kvplan.costs.model import footprint_of
from kvplan.costs.shapes import HUB_NAMES, SHAPES, model_folder
from kvplan.outputs import answer, deployment, wording
from kvplan.outputs.seal import PLAN_FILE, sealed
from kvplan.question import Question
from kvplan.samples import whole_sample
from kvplan.search import Findings, search
from kvplan.traffic import LOWEST_RATE, Traffic
from kvplan.trial import Terms, Trial, collect_garbage_rarely
from kvrelay.errors import StartupError, explained
from kvrelay.figures import print_table
from kvrelay.outputs import has_content
from kvrelay.resources import usable_cores
from kvrelay.settings import Settings

_LEVERS = (
    {"kv_cache_dtype": "int8"},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"quantization": "int4", "kv_cache_dtype": "int8"},
)
_CONFIG, _VALUES, _REPORT = "kvrelay.yaml", "values.yaml", "report.html"


class Planning:
    def __init__(
        self,
        settings: Settings,
        chips: Sequence[Chip],
        traffic: Traffic,
        rate: float | None,
        link_gb_per_second: float,
        tp_size: int | None,
        *,
        as_json: bool,
    ) -> None:
        shapes = {hub_name: shape for shape, hub_name in HUB_NAMES.items() if not settings.revision}
        shape = shapes.get(settings.model, settings.model)
        if not (shape in SHAPES or "/" in shape or Path(shape).is_dir()):
            raise StartupError(
                f"{shape} is not a folder, a hub name such as Qwen/Qwen3-8B, or one of: {', '.join(SHAPES)}"
            )
        with model_folder(shape) if shape in SHAPES else nullcontext(locate_config(settings)) as folder:
            model = footprint_of(folder, settings)
            levered = {_flags(one): footprint_of(folder, settings.model_copy(update=one)) for one in _LEVERS}
        self._quantised: dict[str, Footprint] = {}  # Those that change anything.
        for flags, one in levered.items():
            if one not in (model, *self._quantised.values()):
                self._quantised[flags] = one
        terms = Terms.of(settings, link_gb_per_second * 1e9)
        self._question = Question(
            model, chips, traffic, rate or max(LOWEST_RATE, traffic.busiest_rate()), terms, tp_size
        )
        self._settings, self._has_rate, self._as_json = settings, bool(rate), as_json
        self._console = Console(stderr=True, markup=False, highlight=False)

    def search(self, seconds: float, folder: Path) -> bool:
        """Returns whether it has found what was asked for."""
        question, findings = self._question, None
        question.refuse_if_hopeless(self._quantised)
        with explained(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        for name in (_CONFIG, _VALUES, _REPORT) if seconds else (_REPORT,):
            PLAN_FILE.check(folder / name)
        found = answer.roofline_answer(self._settings.model, question, self._quantised)
        self._say(wording.question_parts(found))
        for roofline in found["roofline"]:
            self._say(wording.roofline_parts(found, roofline))
        if seconds:
            with self._console.status("simulating"):
                findings = search(
                    question, seconds, usable_cores(), lambda line: self._console.print(f"  {line}")
                )
            for rig in (one.layout.decode.rig for one in findings.winners[:1]):
                if str(rig) not in (one["worker"] for one in found["roofline"]):
                    found["roofline"].append(answer.rooflines_of(question, rig, self._quantised))
                    self._say(wording.roofline_parts(found, found["roofline"][-1]))
            found["search"] = answer.search_answer(question, findings)
            self._say(wording.search_parts(found))
        if self._as_json:
            print(json.dumps(found))
        self._write(folder, found, findings)
        return not findings or bool(findings.winners)

    def check(self, seconds: float | None) -> bool:
        """Returns whether the settings' layout meets the targets."""
        question, requests = self._question, self._question.traffic.requests
        if self._has_rate:
            requests = whole_sample(question, seconds).requests
        else:
            question = replace(question, rate=len(requests) / max(1, requests[-1].arrival_seconds))
        layout = deployment.layout_of(self._settings, question)
        found = answer.question_answer(self._settings.model, question)
        if ignored := deployment.not_simulated(self._settings):
            found["notes"].append(f"The simulation takes the defaults in place of: {', '.join(ignored)}.")
        self._say(wording.question_parts(found))
        collect_garbage_rarely()
        with Progress(
            console=self._console, transient=True, disable=not self._console.is_terminal
        ) as progress:
            bar = progress.add_task("simulating", total=len(requests))
            result = Trial(layout, question.terms, requests).run(
                to_the_end=True, on_progress=lambda ended: progress.update(bar, completed=ended)
            )
        found["check"] = answer.layout_answer(question, layout, result)
        self._say(wording.check_parts(found))
        if self._as_json:
            print(json.dumps(found))
        return result.passed

    def _write(self, folder: Path, found: answer.Json, findings: Findings | None) -> None:
        question, texts = self._question, {}
        if findings and findings.winners:
            layout, name = findings.winners[0].layout.times(findings.cells), self._settings.model
            served = self._settings.model_copy(update={"model": HUB_NAMES.get(name, name)})
            texts[_CONFIG] = deployment.config_file(layout, served)
            texts[_VALUES] = deployment.helm_values(layout, served, found["router_cores"])
        has_nothing_better = findings and not findings.tried and has_content(folder / _REPORT)
        if not importlib.util.find_spec("matplotlib"):
            print("There is no report: it needs matplotlib, from kvrelay's `plot` extra.", file=sys.stderr)
        elif not has_nothing_better:
            from kvplan.outputs.report import report

            texts[_REPORT] = report(found, question, findings)
        for name in texts:  # One may have been edited during the search, and they belong together.
            PLAN_FILE.check(folder / name)
        for name, text in texts.items():
            PLAN_FILE.write(folder / name, sealed(folder / name, text))
            print(f"Wrote {folder / name}", file=sys.stderr)
        if stale := [
            name for name in (_CONFIG, _VALUES, _REPORT) if name not in texts and (folder / name).exists()
        ]:
            print(f"Left from an earlier plan: {', '.join(stale)}", file=sys.stderr)

    def _say(self, parts: Iterable[wording.Part]) -> None:
        if self._as_json:
            return
        for part in parts:
            if isinstance(part, str):
                print(textwrap.fill(part, 110, break_on_hyphens=False))
            else:
                print()
                print_table(*part)
        print(flush=True)


def _flags(settings: dict[str, str]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
