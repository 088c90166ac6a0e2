"""The one request path behind both front doors.

`serving` checks a request and tokenises it, once. The dispatcher places each choice, the links
carry that to workers, and their tokens come back into the `Reply` that the front door is reading.
"""

import asyncio
import math
import statistics
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

from opentelemetry.trace import INVALID_SPAN

from kvrelay.errors import (
    AbortedError,
    InvalidRequestError,
    KvrelayError,
    UnavailableError,
    UnknownModelError,
)
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tracing import Tracing, traceparent_of
from kvrelay.types import ModelInfo
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from router import intake, validation
from router.access import Caller
from router.admission import SHUTTING_DOWN, Admission, Ticket
from router.demand import PoolDemand, pool_demands
from router.dispatcher import Dispatcher, Patience
from router.jobs import Job
from router.journal import record_end
from router.links import Links
from router.metrics import Metrics
from router.pacer import Pacer
from router.quotas import Quotas
from router.reply import Reply
from router.screening import Screening
from router.text import ModelText

_NO_WORKER = "no worker is ready"
# For a client to read the rest of a reply that has ended.
READ_SECONDS = 60
# As Python's integers, in the prompt that choices share.
_BYTES_PER_TOKEN = 40
# Steps of this many times a lone stream's are efficient. Nobody reads faster than the least, in seconds.
_STEPS_PER_DEFAULT_TARGET, _LEAST_DEFAULT_TARGET = 5, 0.02


class Router:
    def __init__(self, settings: Settings, text: ModelText) -> None:
        self.model_name, self._text = settings.public_name, text
        patience = Patience(settings.max_queue_seconds, settings.worker_wait_seconds)
        self._dispatcher = dispatcher = Dispatcher(settings.placement, patience, time.monotonic())
        self.admission = Admission(
            settings.max_queued_requests, lambda: len(dispatcher.jobs) - len(dispatcher.waiting)
        )
        self.quotas = Quotas(settings.tenant_limit)
        self.links = Links(dispatcher, Network(settings))
        self.metrics = Metrics(self.model_name, dispatcher, self.demand)
        self.screening, self._pacer = Screening(text.folder), Pacer()
        self._tracing = Tracing("router", settings.otlp_traces_endpoint)
        self._last_info: ModelInfo | None = None
        self._had_worker_at = -math.inf
        self._per_token_ms = settings.tpot_target_ms
        self._targets = worker_pb2.Targets(first_token_seconds=settings.ttft_target_ms / 1e3)
        self._set_per_token_target()

    @property
    def worker_count(self) -> int:
        return sum(not worker.load.draining for worker in self._dispatcher.workers)

    @property
    def why_unready(self) -> str | None:
        return SHUTTING_DOWN if self.admission.is_closed else None if self.worker_count else _NO_WORKER

    @property
    def why_refusing(self) -> str | None:
        """Unlike `why_unready`, it bridges a short time without workers, in which requests wait."""
        is_bridging = time.monotonic() - self._had_worker_at < self._dispatcher.patience.for_a_worker
        return None if is_bridging and not self.admission.is_closed else self.why_unready

    def demand(self) -> dict[str, PoolDemand]:
        dispatcher = self._dispatcher
        return pool_demands(
            dispatcher.placement, dispatcher.workers, dispatcher.waiting.in_line, self._targets
        )

    def tick(self) -> None:
        self._dispatcher.tick(time.monotonic())
        self.links.flush()
        if self.worker_count:
            self.model_info()
            self._set_per_token_target()
            self._had_worker_at = time.monotonic()

    def give_up(self) -> None:
        self._dispatcher.fail_all(UnavailableError(SHUTTING_DOWN))
        self.links.flush()

    def expect_no_workers(self) -> None:
        """From now on, what no worker can run fails without waiting for one."""
        self._dispatcher.patience = replace(self._dispatcher.patience, for_a_worker=0)

    @contextmanager
    def admitting(self, caller: Caller, *, resumes: bool = False) -> Iterator[Ticket]:
        """Enter it before reading a request, and leave it when all of the reply has been sent."""
        with ExitStack() as stack:
            try:
                ticket = stack.enter_context(self.admission.ticket(resumes=resumes))
                self.quotas.begin(caller.tenant, time.monotonic(), resumes=resumes)
                stack.callback(lambda: self.quotas.end(caller.tenant, time.monotonic()))
            except KvrelayError as error:
                record_end(caller, None, error.code, INVALID_SPAN, self.metrics)
                raise
            yield ticket

    @asynccontextmanager
    async def serving(
        self, request: intake.GenerateRequest, caller: Caller, ticket: Ticket
    ) -> AsyncIterator[Reply]:
        """Leaving the block, however that happens, cancels what has not ended.

        It raises `TimeoutError` if the client does not read the end of the reply.
        """
        span = self._tracing.start("generate", caller.traceparent, request_id=caller.request_id)
        reply, jobs, outcome, delivered = None, list[Job](), "cancelled", 0
        try:
            ticket.resize(1, size := request.ByteSize())
            reply, jobs = await self._accept(request, caller, traceparent_of(span))
            delivered = reply.usage.completion_tokens
            size += _BYTES_PER_TOKEN * reply.usage.prompt_tokens + sum(
                job.sequence.ByteSize() for job in jobs
            )
            undelivered = sum(not choice.finish_reason or choice.has_news for choice in reply.choices)
            ticket.resize(max(1, undelivered), size)
            if request.priority > 0:
                self.admission.check_batch(ticket, resumes=delivered > 0)
            self.quotas.spend(caller.tenant, reply.usage.prompt_tokens, time.monotonic())
            reply.on_choice_delivered = ticket.release_one
            self._dispatcher.submit(jobs)
            self.links.flush()
            async with asyncio.timeout(None) as reading:
                reply.on_end = partial(_start_clock, reading)
                yield reply
        except KvrelayError as error:
            outcome = error.code
            raise
        finally:
            self._dispatcher.cancel([job.id for job in jobs])
            self.links.flush()
            if reply:
                self.quotas.spend(caller.tenant, reply.usage.completion_tokens - delivered, time.monotonic())
            record_end(caller, reply, outcome, span, self.metrics)

    async def drain_worker(self, worker_id: str) -> None:
        workers = self._dispatcher.workers
        if not (worker := next((worker for worker in workers if worker.info.id == worker_id), None)):
            known = ", ".join(sorted(worker.info.id for worker in workers)) or "none"
            raise InvalidRequestError(f"worker_id: there is no {worker_id[:100]!r}; the workers are: {known}")
        worker.outbox.append(worker_pb2.Command(drain=worker_pb2.Command.Drain()))
        self.links.flush()
        await self.links.wait_until_gone(worker)
        if not worker.load.draining:
            raise AbortedError(f"the link to {worker_id} was lost before it began to drain")
        has_heir = worker.info.weights_id in self._dispatcher.ready_weights
        # Its own count covers the streams of other routers too.
        if not has_heir and (worker.sequences or self._dispatcher.waiting.stranded):
            raise AbortedError(
                f"{worker_id} has left, but no other worker can run the requests that remain; "
                "they fail unless one joins in time"
            )

    async def tokenize(self, prompt: pb.Prompt) -> list[int]:
        return await asyncio.to_thread(intake.tokenize, prompt, self._text)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        validation.check_count("tokens", token_ids, intake.MAX_TOKENIZED, "tokens")
        validation.check_token_ids("tokens", token_ids, self.model_info())
        return await asyncio.to_thread(self._text.decode, list(token_ids))

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise UnknownModelError(f"model: {name[:100]!r} is not served here; {self.model_name!r} is")

    def model_info(self) -> ModelInfo:
        """Limits are the least of any worker's, so that a request can run wherever it lands.

        While there is no worker the last limits stand, so that requests can wait for one.
        """
        if workers := [worker.info for worker in self._dispatcher.workers if not worker.load.draining]:
            self._last_info = ModelInfo(
                name=self.model_name,
                max_model_len=min(worker.max_sequence_tokens for worker in workers),
                vocab_size=min(worker.vocab_size for worker in workers),
                eos_token_ids=self._text.eos_token_ids,
                has_chat_template=self._text.chat.exists,
            )
        if not self._last_info:
            raise UnavailableError(_NO_WORKER)
        return self._last_info

    def status(self) -> pb.GetStatusResponse:
        dispatcher = self._dispatcher
        workers = sorted(
            dispatcher.workers,
            key=lambda worker: (worker.is_for_batch, worker.info.role != "prefill", worker.info.pid),
        )
        return pb.GetStatusResponse(
            placement=dispatcher.placement,
            requests=len(dispatcher.jobs),
            queued=len(dispatcher.waiting),
            failovers=dispatcher.totals["failovers"],
            tpot_target_ms=self._targets.per_token_seconds * 1e3,
            migrations=dispatcher.totals["migrations"],
            workers=[worker.status() for worker in workers],
        )

    async def _accept(
        self, request: intake.GenerateRequest, caller: Caller, traceparent: str
    ) -> tuple[Reply, list[Job]]:
        self.check_model(request.model)
        model, block_sizes = self.model_info(), self._dispatcher.workers.block_sizes
        shared = worker_pb2.SequenceSpec(
            cache_salt=f"{caller.tenant} {request.cache_salt}",  # A tenant's name has no space.
            request_id=caller.request_id,
            traceparent=traceparent,
            batch=request.priority > 0,
            targets=self._targets if self._dispatcher.placement == "adaptive" else None,
        )

        def read() -> tuple[Reply, list[Job]]:
            prompts, n = intake.read_request(request, self._text, model)
            reply = Reply(prompts, n, caller, self._text, self.metrics, self._pacer)
            if isinstance(request, pb.GenerateStreamRequest) and request.resume:
                validation.check_resume(request, model)
                reply.resume(request.resume)
            jobs = list(reply.jobs(shared, model.vocab_size))
            for job, size in product(jobs, block_sizes):
                job.prefix.names(size)  # Here, so that a long prompt is not hashed on the event loop.
            return reply, jobs

        reply, jobs = await asyncio.to_thread(read)
        for grammar in {choice.prompt.grammar for choice in reply.choices if choice.prompt.grammar}:
            if fault := await self.screening.fault_in(grammar.text):
                raise InvalidRequestError(f"{grammar.field}: {fault}")
        return reply, jobs

    def _set_per_token_target(self) -> None:
        lone_steps = [worker.lone_step_seconds for worker in self._dispatcher.workers] or [0]
        default = max(_LEAST_DEFAULT_TARGET, _STEPS_PER_DEFAULT_TARGET * statistics.median(lone_steps))
        self._targets.per_token_seconds = self._per_token_ms / 1e3 if self._per_token_ms else default


def _start_clock(reading: asyncio.Timeout) -> None:
    if reading.when() is None:
        reading.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
