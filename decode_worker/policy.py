"""How a worker looks after its streams. Its role chooses one of the three policies. No I/O."""

import math
from collections.abc import Reversible

from decode_worker.pacing import prompt_seconds
from kvengine.scheduling.scheduler import Scheduler
from kvengine.scheduling.token_budget import TokenBudget
from kvengine.sequence import KEPT, RECEIVING, Sequence


class DecodePolicy:
    """A decode worker's."""

    # Whether steps of batch work keep to the per-token target, so that a new request finds a short one.
    paces_batch_work = True

    def accepts_transfer(self, scheduler: Scheduler, sequence: Sequence) -> bool:
        """Whether to take in another worker's sequence, if there are blocks for it."""
        return True

    def prompt_budget(
        self, scheduler: Scheduler, streams: list[Sequence], batch: list[Sequence]
    ) -> TokenBudget:
        """Under adaptive placement, prompts get a time too. `pacing` says how long."""
        tokens, cost = scheduler.limits.max_step_tokens - len(streams), scheduler.step_times.cost
        arriving = [one for one in scheduler.held.values() if one.status is RECEIVING]
        strictest = min(streams + arriving + batch, key=lambda one: one.per_token_seconds, default=None)
        if strictest is None or strictest.per_token_seconds == math.inf:
            most = self._most_prompt_tokens(scheduler) or tokens
            return TokenBudget(min(tokens, most + sum(one.unscheduled == 1 for one in batch)), math.inf, cost)
        return TokenBudget(tokens, prompt_seconds(scheduler, streams, strictest, tokens), cost)

    def choose_victim(self, oldest_first: Reversible[Sequence]) -> Sequence:
        """The youngest, batch work first. One that is on offer will soon free its blocks anyway."""
        return min(reversed(oldest_first), key=lambda one: (not one.batch, one.outgoing is not KEPT))

    def gives_up(self, preempted: Sequence) -> bool:
        """If so, the router sends it through the prefill pool again, where a recompute stalls nobody."""
        return preempted.received_kv

    def _most_prompt_tokens(self, scheduler: Scheduler) -> int:
        """With no target, prompts may at most double the tokens of handed-over streams. 0 is no limit."""
        return sum(one.received_kv and not one.batch for one in scheduler.running.values())


class SpareTimePolicy(DecodePolicy):
    """A prefill worker's. It decodes too, but prompts are its own kind of work."""

    def accepts_transfer(self, scheduler: Scheduler, sequence: Sequence) -> bool:
        """A stream with no target would stall behind every chunk of the prompts queued here."""
        return scheduler.backlog_tokens == 0 or sequence.per_token_seconds < math.inf

    def gives_up(self, preempted: Sequence) -> bool:
        return False

    def _most_prompt_tokens(self, scheduler: Scheduler) -> int:
        return 0


class ThroughputPolicy(DecodePolicy):
    """A throughput worker's: both phases of batch requests, in the fullest steps that its limits allow."""

    paces_batch_work = False

    def gives_up(self, preempted: Sequence) -> bool:
        return False
