"""The one request path behind both front doors.

`serving` checks a request and tokenises it, once. The dispatcher places each choice, the links
carry that to workers, and their tokens come back into the `Reply` that the front door is reading.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import asdict

from opentelemetry.trace import Span, StatusCode

from kvrelay.errors import InvalidRequestError, KvrelayError, UnavailableError, UnknownModelError
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tracing import Tracing, traceparent_of
from kvrelay.types import ModelInfo
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay.vocabulary import GrammarError
from router import intake, validation
from router.access import Caller
from router.dispatcher import NO_WORKER, Dispatcher, Job
from router.grammars import Grammar
from router.links import Links
from router.metrics import Metrics
from router.pacer import Pacer
from router.reply import Reply
from router.text import ModelText

log = logging.getLogger(__name__)


class Router:
    def __init__(self, settings: Settings, text: ModelText) -> None:
        self.model_name, self._text = settings.public_name, text
        self._dispatcher = Dispatcher(settings.placement, settings.max_queued_requests)
        self.links = Links(self._dispatcher, Network(settings))
        self.metrics = Metrics(self.model_name, self._dispatcher)
        self._pacer = Pacer()
        self._tracing = Tracing("router", settings.otlp_traces_endpoint)

    @property
    def worker_count(self) -> int:
        return len(self._dispatcher.workers)

    @asynccontextmanager
    async def serving(self, request: intake.GenerateRequest, caller: Caller) -> AsyncIterator[Reply]:
        """Leaving the block, however that happens, cancels what has not ended."""
        span = self._tracing.start("generate", caller.traceparent, request_id=caller.request_id)
        reply, jobs, outcome = None, [], "cancelled"
        try:
            reply = await self._accept(request, caller)
            jobs = list(_jobs(reply, request.cache_salt, traceparent_of(span)))
            self._dispatcher.submit(jobs)
            self.links.flush()
            yield reply
        except KvrelayError as error:
            outcome = error.code
            raise
        finally:
            self._dispatcher.cancel([job.id for job in jobs])
            self.links.flush()
            self._record(caller, reply, outcome, span)

    async def tokenize(self, prompt: pb.Prompt) -> list[int]:
        return await asyncio.to_thread(intake.tokenize, prompt, self._text)

    async def detokenize(self, token_ids: list[int]) -> str:
        validation.check_count("tokens", token_ids, intake.MAX_TOKENIZED, "tokens")
        validation.check_token_ids("tokens", token_ids, self.model_info())
        return await asyncio.to_thread(self._text.decode, token_ids)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise UnknownModelError(f"model: {name[:100]!r} is not served here; {self.model_name!r} is")

    def model_info(self) -> ModelInfo:
        """Limits are the least of any worker's, so that a request can run wherever it lands."""
        if not (workers := [worker.info for worker in self._dispatcher.workers]):
            raise UnavailableError(NO_WORKER)
        return ModelInfo(
            name=self.model_name,
            max_model_len=min(worker.max_sequence_tokens for worker in workers),
            vocab_size=min(worker.vocab_size for worker in workers),
            eos_token_ids=self._text.eos_token_ids,
            has_chat_template=self._text.chat.exists,
        )

    def status(self) -> pb.GetStatusResponse:
        dispatcher = self._dispatcher
        workers = sorted(
            dispatcher.workers, key=lambda worker: (worker.info.role != "prefill", worker.info.pid)
        )
        return pb.GetStatusResponse(
            placement=dispatcher.placement,
            requests=len(dispatcher.requests),
            queued=dispatcher.queued,
            workers=[worker.status() for worker in workers],
        )

    async def _accept(self, request: intake.GenerateRequest, caller: Caller) -> Reply:
        self.check_model(request.model)
        prompts, n = await asyncio.to_thread(intake.read_request, request, self._text, self.model_info())
        for grammar in {prompt.grammar for prompt in prompts if prompt.grammar}:
            await self._check_grammar(grammar)
        return Reply(prompts, n, caller, self._text, self.metrics, self._pacer)

    async def _check_grammar(self, grammar: Grammar) -> None:
        vocabulary = self._text.vocabulary
        try:
            await asyncio.wrap_future(vocabulary.compilers.submit(vocabulary.matcher, grammar.text))
        except GrammarError as error:
            raise InvalidRequestError(f"{grammar.field}: {error}") from None

    def _record(self, caller: Caller, reply: Reply | None, outcome: str, span: Span) -> None:
        """An error's own text is left out, since it may quote the request."""
        facts: dict[str, str | int | float] = {"request_id": caller.request_id, "tenant": caller.tenant}
        if reply:
            facts |= asdict(reply.usage)
            if all(choice.finish_reason for choice in reply.choices):
                outcome = "finished"
                facts |= asdict(reply.choices[0].timeline.timings())
        if outcome != "finished":
            self.metrics.failed(outcome)
            span.set_status(StatusCode.ERROR, outcome)
        seconds, counts = time.monotonic() - caller.arrived, ""
        if reply:
            counts = ": {prompt_tokens} tokens in, {completion_tokens} out".format(**facts)
        log.info("%s after %.2f s%s", outcome, seconds, counts, extra=facts | {"outcome": outcome})
        span.set_attributes(facts)
        span.end()


def _jobs(reply: Reply, cache_salt: str, traceparent: str) -> Iterator[Job]:
    caller = reply.caller
    for index, choice in enumerate(reply.choices):
        prompt, number = choice.prompt, index % reply.n
        sequence = worker_pb2.SequenceSpec(
            token_ids=prompt.token_ids,
            prompt_length=len(prompt.token_ids),
            sampling=prompt.sampling,
            choice=number,
            cache_salt=f"{caller.tenant} {cache_salt}",  # A tenant's name has no space.
            score_prompt=number == 0 and prompt.offsets is not None,
            request_id=caller.request_id,
            traceparent=traceparent,
        )
        yield Job(f"{reply.id}.{index}", sequence, choice, f"{reply.id}.{index - number}" if number else None)
