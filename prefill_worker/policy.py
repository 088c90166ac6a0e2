"""Chunked prefill: which prompts a step takes, and how much of each. No I/O.

Prompts share what the streams leave of a step's token budget. One that does not fit is cut, and goes on
in the next step. Batch sequences get the steps in which no interactive prompt waits.
"""

import math

from kvengine.scheduling.scheduler import BudgetFor, Decision, Scheduler
from kvengine.scheduling.token_budget import TokenBudget
from kvengine.sequence import LOADING, SHARED, Sequence

# Batch work goes first in one step of this many, if it would otherwise have none.
_STEPS_PER_BATCH_TURN = 8
# A prompt that will miss its first-token target lets others go first, for this many targets' worth of work.
_LATE_TARGETS = 2
_STREAMS_STRETCH = 1.3  # The least by which streams usually slow a prompt.


class PrefillPolicy:
    def __init__(self) -> None:
        self._steps_without_batch = 0

    def order_of(self, scheduler: Scheduler, sequence: Sequence) -> int:
        """The count of prompt tokens at which it would be done if it went at once.

        So a short prompt passes a long one, but only until others have had that one's length.
        """
        return scheduler.prompt_tokens_computed + sequence.uncached

    def needs_preemption(self, scheduler: Scheduler) -> bool:
        """Whether batch work keeps the next interactive prompt out, and preempting it would help."""
        if (head := scheduler.waiting_queues[False].first) is None or not (batch := scheduler.running_batch):
            return False
        short, lacks_place = scheduler.blocks_short(head), scheduler.active >= scheduler.limits.max_sequences
        # The oldest keeps its place, or interactive load could starve batch work for good.
        is_futile = short > sum(len(one.blocks) + 1 for one in batch) or (lacks_place and len(batch) == 1)
        return head.isolation is SHARED and not is_futile and (short > 0 or lacks_place)

    def fill_step(
        self, scheduler: Scheduler, step: Decision, running: list[Sequence], budget: BudgetFor
    ) -> None:
        """`running` are those that have tokens to compute, apart from the interactive streams."""
        for one in (*running, scheduler.waiting_queues[False].first):
            if one and one.first_token_due < math.inf and not (one.is_late or one.has_default_targets):
                _put_back_if_late(scheduler, one)
        batch = [one for one in running if one.batch]
        is_batch_turn = self._steps_without_batch >= _STEPS_PER_BATCH_TURN - 1
        has_batch = batch or scheduler.waiting_queues[True]
        self._steps_without_batch = self._steps_without_batch + 1 if has_batch else 0
        for is_batch in (is_batch_turn, not is_batch_turn):
            own, planned = batch if is_batch else [one for one in running if not one.batch], len(step.plan)
            _chunk_prompts(scheduler, step, own, is_batch, budget(batch if is_batch else []))
            if len(step.plan) > planned:
                self._steps_without_batch *= not is_batch
                return


def _put_back_if_late(scheduler: Scheduler, prompt: Sequence) -> None:
    """One that will miss its target anyway should not make others miss theirs."""
    cost, left = scheduler.step_times.cost, prompt.unscheduled if prompt.blocks else prompt.uncached
    if (
        left > 1
        and cost.token
        and scheduler.clock + _STREAMS_STRETCH * cost.chunk(len(prompt) - left, left) > prompt.first_token_due
    ):
        prompt.is_late = True
        scheduler.put_back(prompt, round(_LATE_TARGETS * prompt.first_token_seconds / cost.token))


def _chunk_prompts(
    scheduler: Scheduler, step: Decision, running: list[Sequence], is_batch: bool, budget: TokenBudget
) -> None:
    """Takes running and waiting sequences in one order, and admits the latter while there is room."""
    left, queue, has_room = sorted(running, key=_order)[::-1], scheduler.waiting_queues[is_batch], True
    while budget and (left or (has_room and queue)):
        sequence = queue.first if has_room else None
        if sequence is None or (left and _order(left[-1]) <= _order(sequence)):
            sequence = left.pop()
        elif has_room := scheduler.admit(sequence):
            step.admitted.append(sequence)
            if sequence.status is LOADING:
                continue
        else:
            continue
        start, scored = sequence.scheduled, list[int]()
        count = budget.take(start, sequence.unscheduled)
        if sequence.scores_prompt and start + 1 < sequence.prompt_length:
            # Logits are large, so a step has no more rows for scores than for draws.
            count = min(count, scheduler.limits.max_sequences - step.scored)
            scored = sequence.token_ids[start + 1 : start + 1 + count]
            step.scored += len(scored)
        if count:
            step.plan.append(chunk := sequence.next_chunk(count))
            chunk.scored = scored


def _order(sequence: Sequence) -> tuple[bool, int]:
    """Single tokens go before prompts."""
    return sequence.unscheduled > 1 or not sequence.blocks, sequence.order or 0
