"""A worker's decisions: router commands and step results in, plans and events out. No I/O."""

import math
from array import array
from collections.abc import Hashable
from dataclasses import fields
from typing import Any

from decode_worker.incoming import IncomingSequences
from kvengine.cache.limits import Limits
from kvengine.cache.manager import PEER
from kvengine.cache.tiers import Copy
from kvengine.plan import NO_DRAFTING, Drafting, Plan, Sampled, Score, work_of
from kvengine.sampling.params import Sampling
from kvengine.scheduling.lora_slots import LoraSlots
from kvengine.scheduling.scheduler import Scheduler
from kvengine.sequence import (
    ENDED,
    GATED,
    HANDING_OFF,
    ISOLATED,
    KEPT,
    LOADING,
    OFFERED,
    PAUSED,
    RECEIVING,
    SHARED,
    Adapter,
    Sequence,
)
from kvengine.speculative.speculator import Speculator
from kvrelay.blocks import DEVICE, DISK, HOST, KvGeometry
from kvrelay.v1 import worker_pb2 as pb
from kvtransfer.transfer import Pull
from kvworker.hot_prefixes import hot_prefixes
from kvworker.reports import Reports
from kvworker.roles import DECODE_POLICIES, scheduler_for
from prefill_worker.loading import LoadingSequences

_HOT_PREFIXES = "hot prefixes"  # A key.


class WorkerState:
    def __init__(
        self,
        role: str,
        limits: Limits,
        geometries: list[KvGeometry],
        kv_id: str,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler, self._policy = scheduler_for(role, limits, speculator), DECODE_POLICIES[role]
        self.receiver, self.kv_id = IncomingSequences(self.scheduler, geometries, kv_id, self._report), kv_id
        self.loader = LoadingSequences(self.scheduler, geometries, kv_id, self._report)
        self.reports, self.tiers = Reports(), self.scheduler.cache.tiers
        self.tiers.on_change = self.reports.kv_events.note_block
        self._pulls: list[Pull] = []
        self.draining = False
        self.unprepared: list[Sequence] = []  # They take no token until they have their logits processor.
        self.kv_bytes_sent = 0
        self._prompt_seconds = self._decode_seconds = 0.0
        self._router_of: dict[str, Hashable] = {}

    def forget_router(self, router: Hashable) -> None:
        for key in [key for key, owner in self._router_of.items() if owner == router]:
            self._forget(key)

    def drain(self) -> None:
        if not self.draining and (router := self.reports.taker_of_hot_prefixes):
            self._offer_hot_prefixes(router)
        self.draining = True
        self.reports.owe_news_to_all()

    def handle(self, router: Hashable, command: pb.Command) -> Pull | None:
        """A command may name a sequence that has already ended here."""
        key, running = command.key, self.scheduler.running.get(command.key)
        match command.WhichOneof("kind"):
            case "submit":
                self._router_of[key] = router
                self._submit(key, command.submit)
            case "receive":
                self._router_of[key] = router
                return self._receive(key, command.receive)
            case "prefetch":
                self._router_of[key] = router
                return self._prefetch(key, command.prefetch)
            case "resume" if key in self.receiver.incoming:
                return self.receiver.hand_over(key, list(command.resume.token_ids))
            case "resume" if running and running.isolation is GATED:
                running.become(ISOLATED)
            case "offer" if running:
                running.become(OFFERED)
                self._report(pb.Event(key=key, admitted=pb.Event.Admitted()))
            case "offer" if self.holds(key):  # It has been preempted.
                self._drop(key)
            case "pause" if running:
                running.become(HANDING_OFF)
            case "release" if self.holds(key):
                self._forget(key)
            case "reset_prefix_cache":
                self.tiers.forget_cache()
                self.reports.owe_news_to_all()
            case "drain":
                self.drain()
        return None

    @property
    def is_drained(self) -> bool:
        return self.draining and not self._router_of and self.tiers.is_flushed

    @property
    def is_idle(self) -> bool:
        lora = self.scheduler.lora
        return not (self._router_of or self.scheduler.is_stepping or (lora and lora.is_loading))

    def forget_kv(self, kv_id: str) -> None:
        """It must be idle. Later KV has that id."""
        self.kv_id = self.receiver.kv_id = self.loader.kv_id = kv_id
        self.tiers.forget_cache()
        self.scheduler.cache.recent.clear()

    def holds(self, key: str) -> bool:
        return key in self._router_of

    def reject(self, key: str, reason: str) -> None:
        if self.holds(key):
            self._report(pb.Event(key=key, rejected=pb.Event.Rejected(reason=reason)))

    def load(self) -> pb.WorkerLoad:
        scheduler, tiers, reused = self.scheduler, self.tiers, self.scheduler.cache.tokens_reused
        load = pb.WorkerLoad(
            running=scheduler.active,
            waiting=len(scheduler.waiting),
            kv_blocks_used=scheduler.cache.pool.used,
            kv_blocks_spare=scheduler.spare_blocks,
            batch_blocks=scheduler.batch_blocks,
            backlog_tokens=scheduler.backlog_tokens,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            prompt_tokens_cached=reused[DEVICE],
            prompt_tokens_from_host=reused[HOST],
            prompt_tokens_from_disk=reused[DISK],
            prompt_tokens_from_peer=reused[PEER],
            prompt_tokens_received=self.receiver.tokens_received,
            tokens_generated=scheduler.tokens_generated,
            kv_bytes_sent=self.kv_bytes_sent,
            kv_bytes_received=self.receiver.bytes_received + self.loader.bytes_received,
            draining=self.draining,
            isolating=scheduler.is_isolating,
            preemptions=scheduler.preemptions,
            step_cost=scheduler.step_times.cost,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=self._decode_seconds,
        )
        if tiers.is_on:
            load.kv_blocks_swapped_out, load.kv_blocks_swapped_in = tiers.blocks_out, tiers.blocks_in
            _, load.host_blocks_cached, load.disk_blocks_cached = (pool.cached for pool in tiers.pools(0))
            load.host_block_seconds, load.disk_block_seconds = (
                tiers.block_seconds(0, one) for one in (HOST, DISK)
            )
        if bounded := scheduler.cache.bounded:
            load.bounded_blocks_used = bounded.pool.used
        if speculator := scheduler.speculator:
            load.tokens_guessed, load.guesses_accepted = speculator.num_drafts, speculator.accepted
            load.drafts_verified = speculator.rounds
        load.MergeFrom(_count_by_kind(scheduler))
        if scheduler.lora:
            load.MergeFrom(_list_adapters(scheduler, scheduler.lora))
        return load

    def plan_step(self) -> Plan:
        decision = self.scheduler.schedule()
        for sequence in decision.given_up:
            self._drop(sequence.key)
        self._pulls += filter(None, map(self.loader.advance, decision.admitted))
        if self.draining:
            self.tiers.flush()
        return decision.plan

    def finish_copy(self, copy: Copy, count: int, seconds: float) -> None:
        for sequence in self.scheduler.cache.finish_copy(copy, count, seconds):
            go_on = self.receiver.blocks_saved if sequence.status is RECEIVING else self.loader.advance
            self._pulls += filter(None, [go_on(sequence)])
        if self.is_drained:
            self.reports.owe_news_to_all()

    def drop_users_of(self, adapter: Adapter, fault: str) -> None:
        """Their routers try other workers. Those that have it in a slot go on."""
        for sequence in self.scheduler.sequences:
            if sequence.adapter == adapter and sequence.lacks_adapter and sequence.status is not PAUSED:
                self._report(pb.Event(key=sequence.key, dropped=pb.Event.Dropped(adapter_fault=fault)))

    def take_pulls(self) -> list[Pull]:
        """Those that no command gave at once."""
        pulls, self._pulls = self._pulls, []
        return pulls

    def time_step(
        self, plan: Plan, seconds: float, boost: float = 1, drafting: Drafting = NO_DRAFTING
    ) -> None:
        times, work = self.scheduler.step_times, work_of(plan)
        only_decodes = work.tokens == work.sequences  # A draft token counts as both.
        if (speculator := self.scheduler.speculator) and only_decodes:
            speculator.observe(work, seconds, drafting)
        if work.sequences == len(plan) and not drafting.work.steps:  # Routers plan for plain steps.
            times.observe(work, seconds, boost)
        if only_decodes:
            decode = seconds
        else:
            singles = [one for one in plan if len(one) == 1]
            decode = min(seconds, times.cost.seconds(work_of(singles))) if singles else 0
        self.scheduler.clock += seconds
        self._decode_seconds += decode
        self._prompt_seconds += seconds - decode

    def finish_step(self, sampled: Sampled) -> None:
        for sequence, token_ids in self.scheduler.apply(sampled):
            self._report_tokens(sequence, token_ids)
        for key, reason in sampled.rejections.items():
            self.reject(key, reason)

    def _new(self, key: str, spec: pb.SequenceSpec, **traits: Any) -> Sequence:
        params = _unpack_sampling(spec.sampling)
        if spec.HasField("adapter"):
            traits["adapter"] = adapter_of(spec.adapter)
        sequence = Sequence(
            key, list(spec.token_ids), spec.prompt_length, params, spec.choice, spec.cache_salt, **traits
        )
        sequence.batch = spec.batch
        if spec.HasField("targets") and (self._policy.paces_batch_work or not spec.batch):
            sequence.first_token_seconds = spec.targets.first_token_seconds
            sequence.per_token_seconds = spec.targets.per_token_seconds
            sequence.has_default_targets = spec.targets.are_defaults
        if params.needs_processor:
            self.unprepared.append(sequence)
        return sequence

    def _submit(self, key: str, order: pb.Command.Submit) -> None:
        # Each router keeps within the worker's limit, but together they may not.
        if self.draining or len(self.scheduler.waiting) >= 2 * self.scheduler.limits.max_sequences:
            self._drop(key)
            return
        outgoing, isolation = HANDING_OFF if order.hand_off else KEPT, GATED if order.alone else SHARED
        sequence = self._new(key, order.sequence, outgoing=outgoing, isolation=isolation)
        sequence.scores_prompt = order.sequence.score_prompt
        if len(sequence) == sequence.prompt_length and not sequence.batch:  # Or it has had its first token.
            sequence.first_token_due = (
                self.scheduler.clock + sequence.first_token_seconds - order.waited_seconds
            )
        if order.HasField("peer_prefix"):
            self.loader.expect(sequence, order.peer_prefix)
        self.scheduler.add(sequence)
        self._report(pb.Event(key=key, accepted=pb.Event.Accepted()))

    def _receive(self, key: str, order: pb.Command.Receive) -> Pull | None:
        scheduler, sequence = self.scheduler, self._new(key, order.sequence, received_kv=True)
        is_open = not (self.draining or scheduler.is_isolating)
        if not (
            is_open and self._policy.accepts_transfer(scheduler, sequence) and scheduler.reserve(sequence)
        ):
            self._drop(key)
            return None
        self._report(pb.Event(key=key, accepted=pb.Event.Accepted()))
        return self.receiver.begin(sequence, order)

    def _prefetch(self, key: str, order: pb.Command.Prefetch) -> Pull | None:
        scheduler, hashes = self.scheduler, list(order.prefix.block_hashes)
        length = len(hashes) * scheduler.limits.block_size + 1
        sequence = Sequence(key, [0] * length, length, Sampling(max_tokens=0, seed=0), block_hashes=hashes)
        if not (self.draining or scheduler.is_isolating or scheduler.waiting):
            self.loader.expect(sequence, order.peer_prefix, is_prefetch=True)
            scheduler.add(sequence)
            if scheduler.admit(sequence):
                return self.loader.advance(sequence)
        self._drop(key)
        return None

    def _offer_hot_prefixes(self, router: Hashable) -> None:
        if prefixes := hot_prefixes(self.scheduler.cache):
            self._router_of[_HOT_PREFIXES] = router
            self._report(pb.Event(key=_HOT_PREFIXES, hot_prefixes=pb.Event.HotPrefixes(prefixes=prefixes)))

    def _drop(self, key: str) -> None:
        self._report(pb.Event(key=key, dropped=pb.Event.Dropped()))

    def _forget(self, key: str) -> None:
        self._disown(key)
        self.receiver.incoming.pop(key, None)
        self.loader.forget(key)
        self.scheduler.remove(key)

    def _disown(self, key: str) -> None:
        self.reports.owe_news(self._router_of.pop(key))
        if self.is_drained:
            self.reports.owe_news_to_all()

    def _report(self, event: pb.Event) -> None:
        """A sequence that is dropped or rejected ends here with that."""
        self.reports.outbox(router := self._router_of[event.key]).events.append(event)
        self.reports.owe_news(router)
        if event.WhichOneof("kind") in ("dropped", "rejected"):
            self._forget(event.key)

    def _report_tokens(self, sequence: Sequence, token_ids: list[int]) -> None:
        """They are its last."""
        event = self.reports.outbox(router := self._router_of[sequence.key]).events.add()
        event.key, tokens = sequence.key, event.tokens
        tokens.position = position = len(sequence.token_ids) - len(token_ids)
        for token in token_ids:  # Faster than `extend`, for so few.
            tokens.token_ids.append(token)
        if sequence.status is PAUSED:
            tokens.paused = True
        if sequence.reply_began is None:
            sequence.reply_began, sequence.first_token_due = (self.scheduler.clock, len(sequence)), math.inf
        if position == sequence.prompt_length or sequence.status is PAUSED:
            self.reports.owe_news(router)
        if scores := sequence.scores:
            in_prompt = sequence.prompt_length - 1 if sequence.scores_prompt else 0
            tokens.prompt_scores.extend(_pack_scores(scores[:in_prompt]))
            tokens.scores.extend(_pack_scores(scores[in_prompt : in_prompt + len(token_ids)]))
            sequence.scores, sequence.scores_prompt = [], False
        if sequence.status is ENDED:
            self._disown(sequence.key)


def _count_by_kind(scheduler: Scheduler) -> pb.WorkerLoad:
    everyone = scheduler.sequences
    lengths = [
        len(one.token_ids)
        for one in everyone
        if not (one.batch or one.outgoing is HANDING_OFF) and one.params.max_tokens > 1
    ]
    prompts = [(one.batch, one.uncached) for one in scheduler.waiting.values()]
    prompts += [(one.batch, one.uncached) for one in scheduler.cache.loads if one.status is LOADING]
    prompts += [(one.batch, one.unscheduled) for one in scheduler.running_prompts]
    return pb.WorkerLoad(
        streams=len(lengths),
        stream_tokens=sum(lengths),
        prompts=sum(not is_batch for is_batch, _ in prompts),
        batch_sequences=len([one for one in everyone if one.batch]),
        batch_backlog_tokens=sum(left for is_batch, left in prompts if is_batch),
    )


def _list_adapters(scheduler: Scheduler, slots: LoraSlots) -> pb.WorkerLoad:
    wanted = {
        (one.adapter.id, one.lacks_adapter)
        for one in scheduler.sequences
        if one.adapter and one.status is not PAUSED
    }
    return pb.WorkerLoad(
        adapters_loaded=[one.id for one in slots.adapters],
        adapters_running=sorted(name for name, waits in wanted if not waits),
        adapters_waiting=sorted(name for name, waits in wanted if waits),
    )


def adapter_of(message: pb.Adapter) -> Adapter:
    return Adapter(message.id, message.path, message.revision)


def _unpack_sampling(message: pb.Sampling) -> Sampling:
    values = {field.name: getattr(message, field.name) for field in fields(Sampling)}
    values["stop_token_ids"], values["logit_bias"] = tuple(message.stop_token_ids), dict(message.logit_bias)
    values["allowed_token_ids"] = array("i", message.allowed_token_ids)  # It may be most of the vocabulary.
    values["bad_words"] = tuple(tuple(word.token_ids) for word in message.bad_words)
    values["logprob_token_ids"] = tuple(message.logprob_token_ids)
    for name in ("logprobs", "prompt_logprobs"):
        if not message.HasField(name):
            values[name] = None
    return Sampling(**values)


def _pack_scores(scores: list[Score]) -> list[pb.Score]:
    return [pb.Score(**score._asdict()) for score in scores]
