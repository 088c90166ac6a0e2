"""How much of a step prompts may take beside streams, under adaptive placement. No I/O."""

import math

from kvengine.scheduling.scheduler import Scheduler
from kvengine.sequence import Sequence

# Of the steps that streams are likely to have left, the share that is counted on.
_SURE_SHARE = 0.55
# Prompts are behind once one might use up this share of its first-token target.
_BEHIND = 0.5
# Streams then average this share of theirs. A step uses, or makes up, a part of what they are off by.
_PER_TOKEN_AIM, _CORRECTION, _MOST_TO_MAKE_UP = 0.95, 1 / 2, 1 / 4


def prompt_seconds(scheduler: Scheduler, streams: list[Sequence], strictest: Sequence, tokens: int) -> float:
    """`tokens` is what the step's token budget leaves."""
    cost, target = scheduler.step_times.cost, strictest.per_token_seconds
    decode = cost.decode_step(len(streams), sum(map(len, streams)))
    backlog = scheduler.interactive_backlog_tokens * cost.token
    if strictest.has_default_targets:
        # Short chunks add no steps, and so cost no throughput, if the streams need those steps anyway.
        return max(cost.efficient_slack(decode, tokens), backlog / _sure_steps(scheduler, streams))
    slack = cost.slack(decode, target, scheduler.step_times.margin)
    if not _are_prompts_behind(scheduler, backlog * (1 + decode / slack)):
        return slack
    if decode > target:
        return 2 * slack
    return max(
        slack / 4, min((_longest_step(one, scheduler.clock) for one in streams), default=math.inf) - decode
    )


def _sure_steps(scheduler: Scheduler, streams: list[Sequence]) -> float:
    usual = scheduler.usual_reply
    left = sum([min(one.max_length - len(one.token_ids), usual) for one in streams])
    return max(1, _SURE_SHARE * (left / len(streams) if streams else usual))


def _are_prompts_behind(scheduler: Scheduler, seconds_for_all: float) -> bool:
    prompts, end = (
        [*scheduler.running_prompts, scheduler.waiting_queues[False].first],
        scheduler.clock + seconds_for_all,
    )
    return any(one and one.first_token_due - end < (1 - _BEHIND) * one.first_token_seconds for one in prompts)


def _longest_step(stream: Sequence, now: float) -> float:
    """That keeps its mean time per token within the target, though not each gap."""
    aim, length = _PER_TOKEN_AIM * stream.per_token_seconds, len(stream.token_ids)
    if aim == math.inf or not stream.reply_began:
        return aim
    began, first_length = stream.reply_began
    return aim + max(_CORRECTION * ((length - first_length) * aim - (now - began)), -_MOST_TO_MAKE_UP * aim)
