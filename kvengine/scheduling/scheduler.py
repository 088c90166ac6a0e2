"""Plans each step. It handles only integers: no tensor, socket or clock.

Each sequence's count of computed tokens chases its length, under a token budget per step and the pool's
blocks. Prefill, decode and recompute are all that one rule.

A step takes the next token of every interactive *stream*, which is a sequence that is decoding. The decode
policy says how much is then left for prompts, and the prefill policy fills that with their chunks. A step
with no prompt may also verify draft tokens.
"""

from collections import Counter, deque
from collections.abc import Callable, Reversible
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from kvengine.cache.limits import Limits
from kvengine.cache.manager import CacheManager, Hit, Holding
from kvengine.plan import Plan, Sampled
from kvengine.scheduling.lora_slots import LoraSlots
from kvengine.scheduling.token_budget import TokenBudget
from kvengine.sequence import (
    ENDED,
    HANDING_OFF,
    KEPT,
    LOADING,
    PAUSED,
    PREEMPTED,
    RECEIVING,
    RUNNING,
    SHARED,
    WAITING,
    Sequence,
)
from kvengine.speculative.speculator import Speculator
from kvrelay.blocks import blocks_for, blocks_to_admit
from kvrelay.priority_queue import PriorityQueue
from kvrelay.step_time import StepTimes

_LONG_REPLY, _REPLIES_TO_REMEMBER = 256, 16


@dataclass
class Decision:
    plan: Plan = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # Some may be loading.
    given_up: list[Sequence] = field(default_factory=list)
    scored: int = 0  # Prompt tokens that need a row of logits.


# Takes the batch sequences that would share it.
BudgetFor = Callable[[list[Sequence]], TokenBudget]


class Prefilling(Protocol):
    """See `prefill_worker.policy`."""

    def order_of(self, scheduler: "Scheduler", sequence: Sequence) -> int: ...

    def needs_preemption(self, scheduler: "Scheduler") -> bool: ...

    def fill_step(
        self, scheduler: "Scheduler", step: Decision, running: list[Sequence], budget: BudgetFor
    ) -> None: ...


class Decoding(Protocol):
    """See `decode_worker.policy`."""

    def prompt_budget(
        self, scheduler: "Scheduler", streams: list[Sequence], batch: list[Sequence]
    ) -> TokenBudget: ...

    def choose_victim(self, oldest_first: Reversible[Sequence]) -> Sequence: ...

    def gives_up(self, preempted: Sequence) -> bool: ...


@dataclass
class _Step:
    plan: Plan
    # Blocks that this step may still read or write, of sequences that have since ended.
    to_release: list[Holding] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, limits: Limits, prefill: Prefilling, decode: Decoding, speculator: Speculator | None = None
    ) -> None:
        self.limits, self._prefill, self._decode, self.speculator = limits, prefill, decode, speculator
        self.step_times = StepTimes()
        self.cache = CacheManager(limits, self.step_times)
        self.lora = LoraSlots(limits.lora_slots) if limits.lora_slots else None
        self.waiting: dict[str, Sequence] = {}
        self.running: dict[str, Sequence] = {}  # Oldest first.
        self.held: dict[
            str, Sequence
        ] = {}  # Loading, receiving or paused: they have blocks, but take no steps.
        self.waiting_queues = {batch: PriorityQueue[Sequence]() for batch in (False, True)}
        self.prompt_tokens_computed = self.tokens_generated = self.preemptions = 0
        self.clock = (
            0.0  # The time of all steps so far. While any sequence runs, that keeps pace with real time.
        )
        self.usual_reply = float(_LONG_REPLY)  # The tokens after which recent replies stopped by themselves.
        self._in_flight: deque[_Step] = deque()
        # Running totals, so that no step walks the queue.
        self._waiting_tokens, self._waiting_blocks = Counter[bool](), Counter[bool]()  # By `batch`.
        self._waiting_isolated = 0

    @property
    def active(self) -> int:
        return len(self.running) + len(self.held)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running.values(), *self.waiting.values(), *self.held.values()]

    @property
    def is_stepping(self) -> bool:
        return bool(self._in_flight)

    @property
    def backlog_tokens(self) -> int:
        return self._waiting_tokens.total() + sum(one.unscheduled for one in self.running_prompts)

    @property
    def interactive_backlog_tokens(self) -> int:
        running = sum(one.unscheduled for one in self.running_prompts if not one.batch)
        return self._waiting_tokens[False] + running

    @property
    def running_batch(self) -> list[Sequence]:
        return [one for one in self.running.values() if one.batch and one.isolation is SHARED]

    @property
    def running_prompts(self) -> list[Sequence]:
        """The running sequences of which a step could take up more than one token."""
        running = self.running.values()
        return [one for one in running if len(one.token_ids) - one.scheduled > 1 and one.unscheduled > 1]

    @property
    def spare_blocks(self) -> int:
        return self._admission_budget - self._waiting_blocks.total()

    @property
    def batch_blocks(self) -> int:
        """What `spare_blocks` would gain if batch work made way."""
        return self._waiting_blocks[True] + sum(len(one.blocks) + 1 for one in self.running_batch)

    @property
    def is_isolating(self) -> bool:
        return bool(self._waiting_isolated) or self._runs_isolated

    def add(self, sequence: Sequence) -> None:
        sequence.become(WAITING)
        sequence.uncached = len(sequence) - self.cache.longest_hit(sequence).end * self.limits.block_size
        if sequence.order is None:  # A preempted one keeps its place.
            sequence.order = self._prefill.order_of(self, sequence)
        self.waiting[sequence.key] = sequence
        self.waiting_queues[sequence.batch].add(sequence.key, sequence, sequence.order)
        self._count_waiting(sequence, +1)

    def put_back(self, sequence: Sequence, tokens: int) -> None:
        """Lets so many more tokens of other prompts go first."""
        sequence.order = (sequence.order or 0) + tokens
        if (queue := self.waiting_queues[sequence.batch]).remove(sequence.key):
            queue.add(sequence.key, sequence, sequence.order)

    def admit(self, sequence: Sequence) -> bool:
        """Runs a waiting sequence, or begins to load its prefix, if there is room."""
        if not self.has_place(sequence) or self.blocks_short(sequence) > 0:
            return False
        hit = self.cache.longest_hit(sequence)
        if self.cache.awaits_twin(sequence, len(hit.blocks)) or not self._allocate(sequence, hit):
            return False
        self._take_out(sequence.key)
        if sequence in self.cache.loads:
            sequence.become(LOADING)
            self.held[sequence.key] = sequence
            self._waiting_tokens[sequence.batch] += sequence.uncached
        else:
            sequence.become(RUNNING)
            self.running[sequence.key] = sequence
            if sequence.adapter:
                self._assign_lora_slots()
        return True

    def end_load(self, sequence: Sequence, *, has_failed: bool) -> None:
        """After a failure it waits again, and finds the lost blocks gone from the cache."""
        if has_failed:
            self.add(self._take_out(sequence.key))
            return
        self.cache.finish_load(sequence)
        self._waiting_tokens[sequence.batch] -= sequence.uncached
        sequence.become(RUNNING)
        sequence.scheduled, self.running[sequence.key] = sequence.computed, self.held.pop(sequence.key)

    def has_place(self, sequence: Sequence) -> bool:
        places = self.limits.max_sequences if sequence.isolation is SHARED else 1
        return self.active < places and not self._runs_isolated and self.cache.has_room

    def blocks_short(self, sequence: Sequence, hit: Hit | None = None) -> int:
        """How many more blocks it would take to admit it."""
        cached = hit.blocks if hit else self.cache.cached_blocks(sequence)
        return self.cache.pool.cost(self._blocks_to_admit(sequence), cached) - self._admission_budget

    def reserve(self, sequence: Sequence) -> bool:
        """Holds blocks for KV that will be copied in; `computed` says how much is cached already."""
        if not self._allocate(sequence, self.cache.hit_for_transfer(sequence)):
            return False
        sequence.become(RECEIVING)
        sequence.order = self._prefill.order_of(self, sequence)
        self.held[sequence.key] = sequence
        return True

    def extend_reserved(self, key: str, token_ids: list[int]) -> bool:
        """Makes room for more KV to be copied in, after all that has been."""
        sequence = self.held[key]
        blocks = blocks_for(len(sequence) + len(token_ids), self.limits.block_size)
        needed = max(0, blocks - len(sequence.blocks))
        if needed > self.cache.pool.free:
            return False
        self.cache.grow(sequence, needed)
        sequence.token_ids += token_ids
        return True

    def resume(self, key: str, new_token_ids: list[int]) -> None:
        """Runs a reserved sequence, whose KV has all been written."""
        sequence = self.running[key] = self.held.pop(key)
        sequence.become(RUNNING)
        self.cache.confirm(sequence, len(sequence))
        sequence.scheduled = sequence.computed
        sequence.token_ids += new_token_ids

    def remove(self, key: str) -> None:
        """Does nothing for one that it refused or gave up."""
        if key in self.running or key in self.waiting or key in self.held:
            (sequence := self._take_out(key)).become(ENDED)
            if (reply := len(sequence) - sequence.prompt_length) > 1 and sequence.outgoing is KEPT:
                reply = max(reply, _LONG_REPLY * (len(sequence) == sequence.max_length))
                self.usual_reply += (reply - self.usual_reply) / _REPLIES_TO_REMEMBER

    def schedule(self) -> Decision:
        """Plans a step. One earlier step may still be in flight."""
        assert len(self._in_flight) <= 1, "a chunk can refer only to the step just before it"
        decision = Decision()
        if not (self.cache.can_step and self._grow_running(decision) and self._make_room(decision)):
            return decision
        self._assign_lora_slots()
        streams, others = list[Sequence](), list[Sequence]()
        for one in self.running.values():
            if (left := one.unscheduled) == 1 and not one.batch:
                streams.append(one)
            elif left:
                others.append(one)
        del streams[self.limits.max_step_tokens :]
        decision.plan = [sequence.next_chunk(1) for sequence in streams]
        if others or self.waiting:
            budget_for = partial(self._decode.prompt_budget, self, streams)
            self._prefill.fill_step(self, decision, others, budget_for)
        if self.speculator and decision.plan:
            self._speculate(self.speculator, decision.plan)
        self.cache.prepare(decision.plan, self.running)
        for chunk in decision.plan if self.lora else ():
            chunk.lora_slot = self.running[chunk.key].lora_slot
        if decision.plan:
            self._in_flight.append(_Step(decision.plan))
        if self.cache.tiers.is_on:
            self.cache.tiers.save_ahead()
        return decision

    def apply(self, sampled: Sampled) -> list[tuple[Sequence, list[int]]]:
        """Ends the oldest step in flight, and returns the sequences that gained tokens."""
        step, running, size = self._in_flight.popleft(), self.running, self.limits.block_size
        gains = []
        for chunk, tokens in zip(step.plan, sampled.tokens, strict=True):
            if (sequence := running.get(chunk.key)) is None:
                continue
            known = 1 if chunk.token_ids is None else len(chunk.token_ids) - chunk.num_drafts
            if known > 1 or not tokens or chunk.position < sequence.prompt_length:
                self.prompt_tokens_computed += known
            if sampled.scores:
                sequence.scores += sampled.scores.get(chunk.key, ())
            if chunk.draws:
                sequence.unconfirmed -= 1
            if not tokens or chunk.key in sampled.rejections:
                self.cache.confirm(sequence, sequence.computed + known)
                continue
            if chunk.num_drafts:
                tokens = sequence.take_tokens(chunk, tokens)
            else:
                sequence.token_ids += tokens
            if (computed := len(sequence.token_ids) - 1) // size > sequence.computed // size or known > 1:
                self.cache.confirm(sequence, computed)
            sequence.computed = computed
            self.tokens_generated += len(tokens)
            gains.append((sequence, tokens))
            if self.speculator:
                self.speculator.learn(sequence, chunk, len(tokens) - 1)
            if sequence.finished:
                self.remove(sequence.key)
            elif sequence.outgoing is HANDING_OFF and not sequence.unconfirmed:
                sequence.become(PAUSED)
                self.held[sequence.key] = running.pop(sequence.key)
                if self.lora:
                    self.lora.release(sequence)
        for holding in step.to_release:
            self.cache.release(holding)
        return gains

    def _assign_lora_slots(self) -> None:
        if self.lora:
            self.lora.assign(
                self.running.values(), (one for one in self.held.values() if one.status is not PAUSED)
            )

    def _speculate(self, speculator: Speculator, plan: Plan) -> None:
        """Draft tokens take only spare blocks, and a step has no more rows of logits than a full batch."""
        limits, streams = self.limits, [self.running[chunk.key] for chunk in plan]
        rows = min(limits.max_sequences, limits.max_step_tokens) - len(plan)
        if rows < 1 or any(len(chunk) > 1 or not chunk.draws for chunk in plan):
            return
        spare, room = max(0, self._admission_budget) // len(plan), {}
        for one in streams:
            end = min(one.max_length, (len(one.blocks) + spare) * limits.block_size + 1)
            may_draft = one.outgoing is not HANDING_OFF and one.isolation is SHARED
            room[one] = max(0, end - one.longest) if may_draft else 0
        speculator.extend(plan, room, rows)
        for one in streams:
            if (needed := blocks_for(one.longest - 1, limits.block_size) - len(one.blocks)) > 0:
                self.cache.grow(one, needed)

    def _grow_running(self, decision: Decision) -> bool:
        """Gives each running sequence blocks for its next token. False if that must wait."""
        size = self.limits.block_size
        full = [
            one
            for one in self.running.values()
            if len(one.token_ids) + one.in_doubt >= len(one.blocks) * size
        ]
        for sequence in full:
            ahead = sequence.unscheduled or sequence.lacks_adapter  # It may get that for this step.
            needed = blocks_for(sequence.scheduled + sequence.in_doubt + ahead, size)
            while len(sequence.blocks) < needed and sequence.key in self.running:
                if self.cache.pool.free:
                    self.cache.grow(sequence, 1)
                elif self._in_flight:
                    return False  # A victim's blocks would not be free until that step ends.
                else:
                    self._preempt(decision)
        return True

    def _make_room(self, decision: Decision) -> bool:
        """For the next prompt. False if that must wait."""
        while self._prefill.needs_preemption(self):
            if self._in_flight:
                return False
            self._preempt(decision)
        return True

    def _preempt(self, decision: Decision) -> None:
        victim = self._decode.choose_victim(self.running.values())
        self._take_out(victim.key).become(PREEMPTED)
        self.preemptions += 1
        victim.scores.clear()
        # A peer must never read the next blocks of one that was on offer.
        if victim.outgoing is not KEPT or (
            self._decode.gives_up(victim) and not self.cache.would_load(victim)
        ):
            decision.given_up.append(victim)
        else:
            self.add(victim)

    def _take_out(self, key: str) -> Sequence:
        if key in self.waiting:
            self._count_waiting(sequence := self.waiting.pop(key), -1)
            self.waiting_queues[sequence.batch].remove(key)
        else:
            self._release(sequence := self.running.pop(key) if key in self.running else self.held.pop(key))
            self._waiting_tokens[sequence.batch] -= sequence.uncached * (sequence.status is LOADING)
        return sequence

    @property
    def _runs_isolated(self) -> bool:
        return len(self.running) == 1 and next(iter(self.running.values())).isolation is not SHARED

    @property
    def _admission_budget(self) -> int:
        """Free blocks, less one for each active sequence, so that newcomers seldom cause preemption."""
        return self.cache.pool.free - self.active

    def _blocks_to_admit(self, sequence: Sequence) -> int:
        max_length = len(sequence) if sequence.outgoing is HANDING_OFF else sequence.max_length
        return blocks_to_admit(len(sequence), max_length, self.limits.block_size)

    def _allocate(self, sequence: Sequence, hit: Hit) -> bool:
        if not self.has_place(sequence) or self.blocks_short(sequence, hit) > 0:
            return False
        self.cache.allocate(sequence, self._blocks_to_admit(sequence), hit)
        sequence.scheduled = sequence.computed
        return True

    def _release(self, sequence: Sequence) -> None:
        holding = self.cache.detach(sequence)
        if sequence.scheduled > sequence.computed:
            self._in_flight[-1].to_release.append(holding)
        else:
            self.cache.release(holding)
        if self.lora:
            self.lora.release(sequence)
        if self.speculator:
            self.speculator.proposer.forget(sequence)

    def _count_waiting(self, sequence: Sequence, sign: int) -> None:
        self._waiting_isolated += sign * (sequence.isolation is not SHARED)
        self._waiting_tokens[sequence.batch] += sign * sequence.uncached
        self._waiting_blocks[sequence.batch] += sign * self._blocks_to_admit(sequence)
