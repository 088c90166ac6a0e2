"""An answer in sentences and tables, for the terminal and the report alike."""

from collections.abc import Iterator
from typing import NamedTuple

from kvplan.outputs.answer import Json
from kvplan.question import GB


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


Part = str | Table


def headline(answer: Json) -> str:
    """The outcome of a search, for a reader who will go no further."""
    search = answer["search"]
    if not search["tried"] and not search["is_complete"]:
        return "No trial finished in time, so nothing is known of any layout; raise --search-seconds."
    if not search["cheapest"]:
        return f"No layout has met the targets, of {len(search['tried'])} tried."
    best = search["cheapest"][0]
    unit = "CPU worker" if answer["gpus"][0]["cpu_threads"] else "GPU"
    return (
        f"Use {best['gpus']:,} {unit}{'s' * (best['gpus'] != 1)}, at ${best['dollars_per_hour']:,.2f} an "
        f"hour: {best['layout']}, with --placement {best['placement']}."
    )


def question_parts(answer: Json) -> Iterator[Part]:
    tokens = answer["tokens"]
    yield (
        f"{answer['model']} at {round(answer['rate'], 2):,.9g} requests/s, of {tokens['prompt']:,.0f} tokens "
        f"in and {tokens['output']:,.0f} out. 90% of requests must get their first token within "
        f"{answer['ttft_target_ms']:g} ms, and then average {answer['tpot_target_ms']:g} ms a token or less."
    )
    if (cores := answer["router_cores"]) > 1:
        yield f"Routers need about {cores:,} CPU cores for that, with an API process on each."
    for gpu in answer["gpus"]:
        source = "a measured profile" if gpu["is_measured"] else "an estimate from its datasheet"
        yield (
            f"{gpu['name']} is {source}: {gpu['memory_bytes'] / GB:,.0f} GB, and an effective "
            f"{gpu['bandwidth'] / GB:,.0f} GB/s and {gpu['matrix_rate'] / 1e12:,.4g} TFLOP/s, at an assumed "
            f"${gpu['hourly_price']:.2f} an hour."
        )
    yield from answer["notes"]


def roofline_parts(answer: Json, roofline: Json) -> Iterator[Part]:
    memory, best, bounded = roofline["memory"], roofline["best"], roofline["bounded_pool_bytes"]
    of_which = f", of which {bounded / GB:,.1f} is for windows or state" if bounded else ""
    yield (
        f"Roofline of decoding on {roofline['worker']}. Each device has {memory['weights'] / GB:,.1f} GB of "
        f"weights, {memory['overhead'] / GB:.1f} of overhead and {max(0, memory['kv']) / GB:,.1f} for KV"
        f"{of_which}. A sequence of {answer['tokens']['context']:,.0f} tokens takes "
        f"{1e3 * roofline['kv_bytes_per_sequence'] / GB:,.1f} MB, so {roofline['fits']:,} fit, against "
        f"{roofline['fits_unpaged']:,} if each reserved the whole context."
    )
    if best:
        yield (
            f"The largest batch that fits and meets the target is {best['batch']:,}, limited by "
            f"{roofline['limit']}. The knee is at {roofline['knee']:,}: past it, twice the batch gives under "
            "a third more tokens."
        )
    yield Table(
        ["Stored", "Weights, GB", "Fit", "Meet target", "Batch", "Limit", "Step, ms", "Tokens/s per device"],
        [_roofline_row(name, one) for name, one in ({"as given": roofline} | roofline["quantised"]).items()],
    )


def search_parts(answer: Json) -> Iterator[Part]:
    search = answer["search"]
    if not search["tried"]:
        yield headline(answer)
        return
    if cheapest := search["cheapest"]:
        yield f"Simulated: the cheapest layout of each placement, of {len(search['tried'])} tried."
        yield layouts_table(cheapest)
        yield from _verdict(answer)
    else:
        advice = "; raise the target that it misses, or add a faster --gpu" * search["is_complete"]
        yield f"{headline(answer)} This came nearest in simulation{advice}."
        yield layouts_table([max(search["tried"], key=lambda one: one["share_meeting_targets"])])
    yield from search_warnings(answer)


def search_warnings(answer: Json) -> Iterator[str]:
    search = answer["search"]
    if search["tried"] and search["cells"] > 1:
        yield f"It was planned as {search['cells']:,} equal cells of whole workers, so fewer may do."
    if search["tried"] and not search["is_complete"]:
        yield "Time ran out before every placement had a layout; raise --search-seconds."


def goodput_of(layout: Json) -> str:
    return f"{'≥ ' * layout['goodput_is_lower_bound']}{round(layout['goodput'], 2):,.5g}"


def check_parts(answer: Json) -> Iterator[Part]:
    check = answer["check"]
    yield (
        f"Simulated: it {'meets' if check['passed'] else 'misses'} the targets. It served "
        f"{check['requests']:,} request(s) in {check['seconds']:,.0f} s, at "
        f"{check['output_tokens_per_second']:,.0f} output tokens/s, and found {check['cached_share']:.0%} of "
        "prompt tokens cached."
    )
    yield layouts_table([check])


def layouts_table(layouts: list[Json]) -> Table:
    headings = "Placement|Workers|Batch|Step tokens|Met|First token p90|Per token p90|Goodput|$/hour|$/M out"
    table = Table(headings.split("|"), [*map(_layout_row, layouts)])
    if not all(one["passed"] for one in layouts):
        table.headings.append("Outcome")
        for row, one in zip(table.rows, layouts, strict=True):
            row.append(_outcome(one))
    return table


def _outcome(layout: Json) -> str:
    reasons = {
        f"had no first token within {layout['first_token_limit_ms']:,.5g} ms": layout["late_first_tokens"],
        "took too long per token": layout["slow_replies"],
    }
    missed = " and ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    return "passed" if layout["passed"] else f"failed: of {layout['requests']:,} requests, {missed}"


def _verdict(answer: Json) -> Iterator[str]:
    cheapest = answer["search"]["cheapest"]
    best = cheapest[0]
    rivals = [one for one in cheapest[1:] if one["dollars_per_hour"] == best["dollars_per_hour"]]
    is_settled = not any(one["goodput_is_lower_bound"] for one in rivals)
    if best["gpus"] == max(pool["tensor_parallel_size"] for pool in best["pools"].values()):
        verdict = "One worker is enough, so there is nothing to split"
    elif best["placement"] == "colocated":
        verdict = "Colocated serving wins: splitting the phases does not pay here"
    else:
        verdict = f"{best['placement'].capitalize()} placement wins"
    tied = " and ".join(one["placement"] for one in rivals).capitalize()
    if not is_settled:
        yield f"{tied} would cost the same as {best['placement']}; time ran out before goodput could decide."
    else:
        yield f"{verdict}. {tied} would cost the same, with no more goodput." if rivals else f"{verdict}."
    yield (
        f"{headline(answer)} At this rate, a million output tokens "
        f"cost ${best['dollars_per_million_output_tokens']:.3g}, or a million tokens in and out "
        f"${best['dollars_per_million_tokens']:.3g}."
    )


def _roofline_row(name: str, roofline: Json) -> list[str]:
    best = roofline["best"]
    return [
        name,
        f"{roofline['memory']['weights'] / GB:,.1f}",
        f"{roofline['fits']:,}",
        f"{roofline['meets_target']:,}",
        f"{best['batch']:,}" if best else "none",
        roofline["limit"],
        f"{best['step_ms']:.1f}" if best else "",
        f"{best['tokens_per_second_per_gpu']:,.0f}" if best else "",
    ]


def _layout_row(one: Json) -> list[str]:
    first, later = one["first_token_ms"], one["time_per_token_ms"]
    if one["is_stopped_early"]:  # Only its quickest requests had ended, and their times would seem to pass.
        first = later = None
    share = min(one["share_meeting_targets"], 1 if one["passed"] else 0.899)  # Never rounded up to a pass.
    return [
        one["placement"],
        one["layout"],
        str(one["max_num_seqs"]),
        str(one["max_num_batched_tokens"]),
        f"{share:.1%}",
        f"{first['p90']:,.0f} ms" if first else "",
        f"{later['p90']:.1f} ms" if later else "",
        f"{goodput_of(one)}/s" if one.get("goodput") else "",
        f"{one['dollars_per_hour']:,.2f}",
        f"{one['dollars_per_million_output_tokens']:.3g}" if one["passed"] else "",
    ]
