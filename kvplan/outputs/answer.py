"""A plan's figures, as the JSON that is printed, and that the text and the report are made from."""

from dataclasses import asdict
from typing import Any

from kvplan.costs.chips import POOR_MISFIT
from kvplan.costs.footprint import Footprint
from kvplan.costs.rig import Rig
from kvplan.costs.roofline import roofline
from kvplan.layout import Layout
from kvplan.question import Question
from kvplan.search import Findings, Tried
from kvplan.trial import Result
from kvsim.performance.router_cost import router_cores

Json = dict[str, Any]
FORMAT_VERSION = 1


def question_answer(name: str, question: Question) -> Json:
    lengths, terms, notes = question.lengths, question.terms, []
    if lengths.longest > question.model.max_positions:
        notes.append(
            f"The longest request has {lengths.longest:,} tokens, and the model only "
            f"{question.model.max_positions:,} positions. It is planned as if it had enough; a real cluster "
            "would refuse such requests."
        )
    notes += [
        f"The profile of {chip.name} fits its own steps only within {chip.misfit:.0%}, so trust it little."
        for chip in question.chips
        if chip.misfit > POOR_MISFIT
    ]
    return {
        "format_version": FORMAT_VERSION,
        "model": name,
        "rate": question.rate,
        "ttft_target_ms": 1e3 * terms.ttft_seconds,
        "tpot_target_ms": 1e3 * terms.tpot_seconds,
        "link_gb_per_second": terms.link_bytes_per_second / 1e9,
        "swap_space_gib": terms.tiers.host / (1 << 30),
        "kv_disk_space_gib": terms.tiers.disk / (1 << 30),
        "tokens": {name: getattr(lengths, name) for name in ("prompt", "output", "context", "longest")},
        "router_cores": router_cores(question.rate, lengths.prompt, lengths.output),
        "gpus": [*map(asdict, question.chips)],
        "notes": notes,
        "roofline": [],
        "search": None,
        "check": None,
    }


def roofline_answer(name: str, question: Question, quantised: dict[str, Footprint]) -> Json:
    answer = question_answer(name, question)
    notes, rooflines = answer["notes"], answer["roofline"]
    for chip in question.chips:
        own = [rig for rig in question.rigs if rig.chip is chip]
        rig = next(filter(question.can_decode, own), None) or next(filter(question.fits, own), own[-1])
        if not question.fits(own[0]):
            notes.append(
                f"{question.why_it_does_not_fit(own[0], own[0].roomiest_limits)}.".replace("the", "The", 1)
            )
        elif rig is not own[0]:
            notes.append(
                f"A narrower worker than {rig} misses the target for each token, even with one stream."
            )
        rooflines.append(rooflines_of(question, rig, quantised))
    if question.traffic.shares_prefixes:
        notes.append(
            "To keep its shared prefixes, the search uses only the trace's first requests, from an empty "
            "cache. Confirm the result on all of it with --check."
        )
    return answer


def rooflines_of(question: Question, rig: Rig, quantised: dict[str, Footprint]) -> Json:
    others = {
        flag: _roofline(question, Rig(model, rig.chip, rig.tp_size)) for flag, model in quantised.items()
    }
    return _roofline(question, rig) | {"quantised": others}


def search_answer(question: Question, findings: Findings) -> Json:
    def entry(one: Tried) -> Json:
        goodput = one.goodput and one.goodput * findings.cells
        described = layout_answer(question, one.layout.times(findings.cells), one.result)
        described["output_tokens_per_second"] *= findings.cells
        return described | {
            "goodput": goodput,
            "goodput_is_lower_bound": bool(goodput) and not one.is_goodput_exact,
        }

    return {
        "cells": findings.cells,
        "is_complete": findings.is_complete,
        "cheapest": [*map(entry, findings.winners)],
        "tried": [*map(entry, findings.tried)],
    }


def layout_answer(question: Question, layout: Layout, result: Result) -> Json:
    per_request, lengths = layout.hourly_price / 3600 / question.rate, question.lengths
    return {
        "placement": layout.placement,
        "layout": str(layout),
        "pools": {
            role: {"workers": workers, "gpu": rig.chip.name, "tensor_parallel_size": rig.tp_size}
            for role, (rig, workers) in layout.pools.items()
        },
        **layout.limits._asdict(),
        "gpus": layout.gpus,
        "dollars_per_hour": layout.hourly_price,
        "dollars_per_million_output_tokens": 1e6 * per_request / lengths.output,
        "dollars_per_million_tokens": 1e6 * per_request / (lengths.prompt + lengths.output),
        **asdict(result),
        "first_token_ms": result.first_token_ms and result.first_token_ms._asdict(),
        "time_per_token_ms": result.time_per_token_ms and result.time_per_token_ms._asdict(),
    }


def _roofline(question: Question, rig: Rig) -> Json:
    found = roofline(rig, question.lengths, question.terms.tpot_seconds)
    return {
        "worker": str(rig),
        "gpu": rig.chip.name,
        "tensor_parallel_size": rig.tp_size,
        **vars(found),
        "memory": found.memory._asdict(),
        "best": found.best and found.best._asdict(),
        "curve": [one._asdict() for one in found.curve],
    }
