"""The one request path behind both frontends.

`serving` checks a request and tokenises it, once. The dispatcher places each choice, the connections
carry that to workers, and their tokens come back into the `Reply` that the frontend is reading.
"""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import product

from kvrelay.errors import AbortedError, InvalidRequestError, UnavailableError, UnknownModelError
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tracing import Tracing, traceparent_of
from kvrelay.types import ModelInfo
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from router.adapters import Adapters
from router.connections import WorkerConnections
from router.dispatch.demand import PoolDemand, pool_demands
from router.dispatch.dispatcher import Dispatcher, Patience
from router.dispatch.jobs import Job
from router.dispatch.membership import Membership
from router.inputs import processor
from router.inputs.grammar_check import GrammarCheck
from router.lifecycle import Lifecycle
from router.limits import validation
from router.limits.access import Caller
from router.limits.admission import SHUTTING_DOWN, SMALL_BYTES, Admission, Ticket
from router.limits.quotas import Quotas
from router.outputs.choice import adapter_in
from router.outputs.pacer import Pacer
from router.outputs.reply import Reply
from router.outputs.request_log import FINISHED, Entry, RequestLog
from router.shared_numbers import SharedNumbers
from router.telemetry.cluster_metrics import ClusterCollector
from router.telemetry.metrics import Metrics
from router.telemetry.totals import Totals
from router.text.model_text import ModelText
from router.weights import WeightControl

# However short, a completion takes as long to set up as so many bytes take to read.
_BYTES_PER_PROMPT = 512
_NAMES_TO_LIST = 20
_NO_WORKER = "no worker is ready"
# As Python's integers, in the prompt that choices share.
_BYTES_PER_TOKEN = 40
# Steps of this many times a lone stream's are efficient. Nobody reads faster than the least, in seconds.
_STEPS_PER_DEFAULT_TARGET, _LEAST_DEFAULT_TARGET = 5, 0.02


class Router:
    def __init__(self, settings: Settings, text: ModelText, numbers: SharedNumbers | None = None) -> None:
        """`numbers` are shared with the router's other API processes, if it has any."""
        self.numbers = numbers = numbers or SharedNumbers()
        self.lifecycle = Lifecycle(numbers)
        self.model_name, self.text = settings.public_name, text
        self.model_names = [*dict.fromkeys([self.model_name, *settings.model_aliases])]
        self._caches_prefixes = settings.enable_prefix_caching
        patience = Patience(settings.max_queue_seconds, settings.worker_wait_seconds)
        self._dispatcher = dispatcher = Dispatcher(settings.placement, patience, time.monotonic())
        self.admission = Admission(
            settings.max_queued_requests,
            lambda: len(dispatcher.jobs) - len(dispatcher.waiting),
            Quotas(settings.tenant_limit, numbers),
            numbers,
        )
        membership = Membership(text.tokenizer_id, allows_dummy_weights=settings.load_format == "dummy")
        self._pacer = Pacer()
        self.connections = WorkerConnections(dispatcher, Network(settings), membership, self._pacer.note_lag)
        self.adapters = Adapters(settings, self.model_names, self.connections, dispatcher.workers)
        self.weights = WeightControl(settings, self.connections, dispatcher.workers)
        self._logprobs_mode = settings.logprobs_mode.replace("raw_logprobs", "")
        self.totals = Totals(numbers, dispatcher, self._own_demand)
        of_cluster = ClusterCollector(self.model_name, dispatcher, self.totals, self.adapters.names_of)
        self.metrics = Metrics(self.model_name, numbers, of_cluster)
        self.request_log = RequestLog(self.metrics)
        self.grammar_check = GrammarCheck(text.folder)
        self._tracing = Tracing("router", settings.otlp_traces_endpoint)
        self._last_info: ModelInfo | None = None
        self._had_worker_at = -math.inf
        self._per_token_ms = settings.tpot_target_ms
        self._targets = worker_pb2.Targets(
            first_token_seconds=settings.first_token_seconds,
            are_defaults=not (settings.ttft_target_ms or settings.tpot_target_ms),
        )
        self._set_per_token_target()

    @property
    def worker_count(self) -> int:
        return self._dispatcher.workers.open_count

    @property
    def why_unready(self) -> str | None:
        return SHUTTING_DOWN if self.lifecycle.is_closed else None if self.worker_count else self._why_none

    @property
    def why_refusing(self) -> str | None:
        """Unlike `why_unready`, it bridges a short time without workers, in which requests wait."""
        is_bridging = time.monotonic() - self._had_worker_at < self._dispatcher.patience.for_a_worker
        return None if is_bridging and not self.lifecycle.is_closed else self.why_unready

    @property
    def _why_none(self) -> str:
        has_fault = any(worker.load.fault for worker in self._dispatcher.workers.samples)
        return _NO_WORKER + ": they cannot get the latest weights; see their logs" * has_fault

    def tick(self) -> None:
        if self.lifecycle.expects_no_workers:
            self._dispatcher.patience = replace(self._dispatcher.patience, for_a_worker=0)
        self._dispatcher.tick(time.monotonic())
        self.admission.tick()
        self.adapters.tick()
        self.lifecycle.tick(self.worker_count)
        if self.numbers.processes > 1:
            self.totals.publish()
        self.connections.flush()
        if self.worker_count:
            self.model_info()
            self._set_per_token_target()
            self._had_worker_at = time.monotonic()

    def give_up(self) -> None:
        self._dispatcher.fail_all(UnavailableError(SHUTTING_DOWN))
        self.connections.flush()

    @asynccontextmanager
    async def serving(
        self, request: processor.GenerateRequest, caller: Caller, ticket: Ticket, entry: Entry
    ) -> AsyncIterator[Reply]:
        """Leaving the block, however that happens, cancels what has not ended."""
        entry.request_id = caller.request_id  # A body may have given another than the headers did.
        entry.span = self._tracing.start("generate", caller.traceparent, request_id=caller.request_id)
        ticket.resize(1, size := request.ByteSize())
        reply, jobs = await self._accept(request, caller, ticket, traceparent_of(entry.span))
        entry.reply, usage = reply, reply.usage
        size += _BYTES_PER_TOKEN * (usage.prompt_tokens + usage.completion_tokens)
        undelivered = sum(not choice.finish_reason or choice.has_news for choice in reply.choices)
        ticket.resize(max(1, undelivered), size + sum(job.sequence.ByteSize() for job in jobs))
        ticket.expect_reply(reply.echo_bytes)
        if request.priority > 0:
            ticket.check_batch(resumes=usage.completion_tokens > 0)
        # Workers compute the tokens that a stream resumes after as they do a prompt.
        ticket.spend(usage.prompt_tokens + sum(job.length - job.sequence.prompt_length for job in jobs))
        # The reader may be stuck, and the other choices should not go on for it.
        reply.on_error = partial(asyncio.get_running_loop().call_soon, self._cancel, jobs)
        try:
            self._dispatcher.submit(jobs)
            self.connections.flush()
            self.admission.recount_queue()
            if not jobs:
                ticket.start_read_clock()
            yield reply
            entry.outcome = entry.outcome or FINISHED
        finally:
            self._cancel(jobs)
            reply.close()
            spared = sum(choice.cached_delivered for choice in reply.choices)
            ticket.spend(reply.usage.completion_tokens - usage.completion_tokens - spared)
            if reply.is_handed_over:  # Many clients leave as soon as they have the last token.
                entry.outcome = entry.outcome or FINISHED

    async def drain_worker(self, worker_id: str) -> None:
        if not (worker := await self.connections.drain(worker_id)):
            known = ", ".join(sorted(self._dispatcher.workers.by_id)) or "none"
            raise InvalidRequestError(f"worker_id: there is no {worker_id[:100]!r}; the workers are: {known}")
        if not worker.load.draining:
            raise AbortedError(f"the link to {worker_id} was lost before it began to drain")
        has_destination = worker.info.weights_id in self._dispatcher.ready_weights
        # Its own count covers the streams of other routers too.
        if not has_destination and (worker.sequences or self._dispatcher.waiting.stranded):
            raise AbortedError(
                f"{worker_id} has left, but no other worker can run the requests that remain; "
                "they fail unless one joins in time"
            )

    def reset_prefix_cache(self) -> None:
        self.connections.reset_prefix_caches()

    async def tokenize(self, prompt: pb.Prompt, ticket: Ticket) -> list[int]:
        ticket.expect_reply(ticket.size)
        work = partial(processor.tokenize, prompt, self.text)
        return await ticket.run(work, is_large=ticket.size > SMALL_BYTES)

    async def describe_tokens(
        self, prompt: pb.Prompt, ticket: Ticket, *, strs: bool, offsets: bool
    ) -> dict[str, object]:
        """As `tokenize`, and perhaps each token's name in the vocabulary and its place in the text."""
        ticket.expect_reply(ticket.size)
        tokenizer = self.text.tokenizer

        def describe() -> dict[str, object]:
            more: dict[str, object] = {}
            if offsets:
                token_ids, more["token_offsets"] = processor.tokenize_with_offsets(prompt, self.text)
            else:
                token_ids = processor.tokenize(prompt, self.text)
            if strs:
                more["token_strs"] = [*map(tokenizer.id_to_token, token_ids)] if tokenizer else []
            return {"tokens": token_ids, "count": len(token_ids)} | more

        return await ticket.run(describe, is_large=ticket.size > SMALL_BYTES)

    async def detokenize(self, token_ids: Sequence[int], ticket: Ticket) -> str:
        validation.check_count("tokens", token_ids, processor.MAX_TOKENIZED, "tokens")
        ticket.expect_reply(ticket.size)
        model = self.model_info()

        def decode() -> str:
            validation.check_token_ids("tokens", token_ids, model)
            return self.text.decode(list(token_ids))

        return await ticket.run(decode, is_large=ticket.size > SMALL_BYTES)

    def check_model(self, name: str | None, caller: Caller, adapter_id: str = "") -> str:
        """Returns the name that its replies have. An adapter that the key may not use seems not to exist."""
        if not name or name in self.model_names:
            return self.model_name
        if self.adapters.has(name, caller, adapter_id):
            return name
        names = [self.model_name, *self.adapters.names(caller)]
        more = f" and {len(names) - _NAMES_TO_LIST} more in /v1/models" * (len(names) > _NAMES_TO_LIST)
        listed = f"{', '.join(map(repr, names[:_NAMES_TO_LIST]))}{more} {'are' if names[1:] else 'is'}"
        raise UnknownModelError(f"model: {name[:100]!r} is not served here; {listed}")

    def model_info(self) -> ModelInfo:
        """Limits are the least of any worker's, so that a request can run wherever it lands.

        While there is no worker the last limits stand, so that requests can wait for one.
        """
        if workers := [worker.info for worker in self._dispatcher.workers.samples if worker.is_open]:
            self._last_info = ModelInfo(
                name=self.model_name,
                max_model_len=min(worker.max_sequence_tokens for worker in workers),
                vocab_size=min(worker.vocab_size for worker in workers),
                eos_token_ids=self.text.eos_token_ids,
                has_chat_template=self.text.chat.exists,
            )
        if not self._last_info:
            raise UnavailableError(_NO_WORKER)
        return self._last_info

    def status(self) -> pb.GetStatusResponse:
        dispatcher, counts = self._dispatcher, self.totals.counts()
        workers = sorted(
            dispatcher.workers,
            key=lambda worker: (worker.is_for_batch, worker.info.role != "prefill", worker.info.pid),
        )
        return pb.GetStatusResponse(
            placement=dispatcher.placement,
            requests=counts["requests"],
            queued=counts["queued"],
            failovers=counts["failovers"],
            tpot_target_ms=self._targets.per_token_seconds * 1e3,
            migrations=counts["migrations"],
            is_sleeping=self.weights.is_sleeping,
            workers=[worker.status() for worker in workers],
        )

    async def _accept(
        self, request: processor.GenerateRequest, caller: Caller, ticket: Ticket, traceparent: str
    ) -> tuple[Reply, list[Job]]:
        if self.weights.is_sleeping and not getattr(request, "resume", None):
            raise UnavailableError("the cluster is asleep, until an admin calls wake_up")
        adapter = await self._adapter_for(request, caller)
        model, block_sizes = self.model_info(), self._dispatcher.workers.block_sizes
        salt = request.cache_salt if self._caches_prefixes else uuid.uuid4().hex
        shared = worker_pb2.SequenceSpec(
            # A tenant's name has no space or slash.
            cache_salt=f"{f'{adapter.id}/' if adapter else ''}{caller.tenant} {salt}",
            adapter=adapter,
            request_id=caller.request_id,
            traceparent=traceparent,
            batch=request.priority > 0,
            targets=self._targets if self._dispatcher.placement == "adaptive" else None,
        )
        if request.sampling.HasField("logprobs") or request.sampling.HasField("prompt_logprobs"):
            shared.sampling.logprobs_mode = self._logprobs_mode

        def read() -> tuple[Reply, list[Job]]:
            prompts, n = processor.read_request(
                request, self.text, model, caller.tenant, ticket.stop_if_closed
            )
            reply = Reply(prompts, n, caller, ticket, self.text, self.metrics, self._pacer, shared.adapter.id)
            if isinstance(request, pb.GenerateStreamRequest) and request.resume:
                validation.check_resume(request, model)
                reply.resume(request.resume)
            jobs = list(reply.jobs(shared, model.vocab_size))
            for job, size in product(jobs, block_sizes):
                ticket.stop_if_closed()
                job.prefix.hashes(size)  # Here, so that a long prompt is not hashed on the event loop.
            return reply, jobs

        size = (ticket.size + _BYTES_PER_PROMPT * len(request.prompts)) * max(1, request.sampling.n)
        is_large = request.sampling.echo or size > SMALL_BYTES
        reply, jobs = await ticket.run(read, is_large=is_large)
        for grammar in {choice.prompt.grammar for choice in reply.choices if choice.prompt.grammar}:
            if fault := await self.grammar_check.fault_in(grammar.text, ticket.grammar_turns):
                raise InvalidRequestError(f"{grammar.field}: {fault}")
        return reply, jobs

    async def _adapter_for(
        self, request: processor.GenerateRequest, caller: Caller
    ) -> worker_pb2.Adapter | None:
        """A stream that resumes stays on the version that it began on."""
        resumed = request.resume if isinstance(request, pb.GenerateStreamRequest) else []
        begun_on = {adapter_in(one.origin) for one in resumed if one.origin}
        name = self.check_model(request.model, caller, version := max(begun_on, default=""))
        adapter = None if name == self.model_name else await self.adapters.find(name, version)
        if begun_on - {adapter.id if adapter else ""}:
            raise InvalidRequestError("resume: the reply began on another model")
        return adapter

    def _own_demand(self) -> dict[str, PoolDemand]:
        dispatcher, others = self._dispatcher, self.connections.others_by_role
        return pool_demands(
            dispatcher.placement, dispatcher.workers, dispatcher.waiting.queued, self._targets, others
        )

    def _cancel(self, jobs: list[Job]) -> None:
        self._dispatcher.cancel([job.id for job in jobs])
        self.connections.flush()

    def _set_per_token_target(self) -> None:
        lone_step = self._dispatcher.workers.lone_step_seconds
        default = max(_LEAST_DEFAULT_TARGET, _STEPS_PER_DEFAULT_TARGET * lone_step)
        self._targets.per_token_seconds = self._per_token_ms / 1e3 if self._per_token_ms else default
