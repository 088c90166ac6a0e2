"""One request's output: the parts of all its choices, in the order that they become ready."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import Protocol, TypeVar

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.types import Completion, TokenLogprob, Usage
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay.vocabulary import Vocabulary
from router.dispatch.jobs import Job, SharedWeights
from router.dispatch.prefix import Prefix
from router.inputs.processor import ReadyPrompt
from router.limits.access import Caller
from router.limits.admission import SMALL_BYTES, Ticket
from router.limits.validation import MAX_EXPANDED_BYTES
from router.outputs.choice import Choice, Unread, fingerprint_of
from router.outputs.pacer import Pacer
from router.telemetry.metrics import Metrics
from router.text.model_text import ModelText

Shaped = TypeVar("Shaped")
# More tokens' log-probabilities than this take milliseconds to convert.
_MANY_LOGPROBS = 64
# As Python's objects, with its text.
_BYTES_PER_UNSENT_TOKEN = 100


class Outlet(Protocol):
    """Takes a stream's parts without waking its task, which in an HTTP server costs more than the part."""

    def is_clear(self) -> bool: ...

    def write(self, part: Completion) -> None: ...


class Reply:
    def __init__(
        self,
        prompts: list[ReadyPrompt],
        n: int,
        caller: Caller,
        ticket: Ticket,
        text: ModelText,
        metrics: Metrics,
        pacer: Pacer,
        adapter_id: str = "",
    ) -> None:
        self.id, self.caller, self.n, self._text = uuid.uuid4().hex, caller, n, text
        self.error: KvrelayError | None = None
        self._pacer, self._ready = pacer, dict[Choice, None]()
        self._waiter: asyncio.Future[None] | None = None
        self._is_streamed, self._is_due = True, False
        self._outlet: Outlet | None = None
        self._begun = set[Choice]()
        self.choices = [
            Choice(index, prompts[index // n], caller, text, metrics, self._announce, adapter_id)
            for index in range(len(prompts) * n)
        ]
        for first in self.choices[::n] if prompts[0].options.return_token_ids else ():
            first.tell_prompt_token_ids()
        self._running = set(self.choices)
        self.on_error: Callable[[], object] = lambda: None
        self.echo_bytes = n * sum(prompt.echo_bytes for prompt in prompts)
        self._ticket, self._bytes_per_score = ticket, prompts[0].bytes_per_score
        self._unsent_tokens = self._counted_bytes = 0
        self._described: tuple[ReadyPrompt, list[TokenLogprob]] | None = None  # The last to be echoed.

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self.n]
        return Usage(
            sum(len(choice.prompt.token_ids) for choice in firsts),
            sum(choice.generated for choice in self.choices),
            sum(choice.cached_tokens for choice in firsts),
        )

    @property
    def weights_id(self) -> str | None:
        """Of all its choices, once one has begun."""
        return next((one.origin.weights_id for one in self.choices if one.origin), None)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def fingerprint(self) -> str | None:
        return fingerprint_of(self.choices)

    @property
    def is_handed_over(self) -> bool:
        """Whether it is a stream, and the frontend has had every choice's last part."""
        return self._is_streamed and all(one.finish_reason and not one.has_news for one in self.choices)

    def close(self) -> None:
        """Breaks the cycles, so that its memory is free when its ticket says so, not at some collection."""
        self.on_error, self._outlet = lambda: None, None
        for choice in self.choices:
            choice.announce = lambda *_: None

    def resume(self, delivered: Iterable[pb.Delivered]) -> None:
        for one in delivered:
            self._ticket.stop_if_closed()
            if not 0 <= one.index < len(self.choices) or self.choices[one.index].delivered is not None:
                raise InvalidRequestError(
                    f"resume: index {one.index} is repeated, or not one of the request's"
                )
            self.choices[one.index].resume(one)
        self._running = {choice for choice in self.choices if not choice.finish_reason}
        self._ready = {choice: None for choice in self.choices if choice.has_news}

    def jobs(self, shared: worker_pb2.SequenceSpec, vocab_size: int) -> Iterator[Job]:
        """Of a prompt's choices that have not begun, the first computes the prompt and its scores."""
        prefixes = {one.prompt: Prefix(one.prompt.token_ids, shared.cache_salt) for one in self.choices}
        caller, leaders = self.caller, dict[ReadyPrompt, str]()
        begun_on = self.weights_id
        weights = SharedWeights(begun_on, is_final=bool(begun_on)) if len(self.choices) > 1 else None
        for index, choice in enumerate(self.choices):
            if choice.finish_reason:
                continue
            prompt, job_id, is_new = choice.prompt, f"{self.id}.{index}", choice.delivered is None
            leader = leaders.setdefault(prompt, job_id) if is_new else job_id
            sequence = worker_pb2.SequenceSpec(
                token_ids=prompt.token_ids + (choice.delivered or []),
                prompt_length=len(prompt.token_ids),
                sampling=prompt.sampling,
                choice=index % self.n,
                score_prompt=is_new and leader == job_id and prompt.offsets is not None,
            )
            sequence.MergeFrom(shared)
            follows = None if leader == job_id else leader
            yield Job(
                job_id,
                sequence,
                choice,
                vocab_size,
                choice.origin,
                follows,
                caller.tenant,
                prefixes[prompt],
                weights,
            )

    async def wait_for_end(self) -> None:
        """Then `parts` gives each choice as one part, in order."""
        self._is_streamed = False
        for choice in self.choices:
            choice.hold_calls()
        while self._running and not self.error:
            await self._next_turn(is_due=False)
        if self.error:
            raise self.error
        self._ready = dict.fromkeys(self.choices)

    async def parts(
        self, shape: Callable[[Completion], Shaped], outlet: Outlet | None = None
    ) -> AsyncIterator[Shaped]:
        """If one choice fails, it gives what came before and then raises.

        `shape` runs on another thread if a part would hold up the event loop. While the caller waits for the
        next part, those that have no log-probabilities and neither begin nor end a choice go to `outlet`.
        """
        self._outlet = None if self._bytes_per_score else outlet
        while self._ready or (self._running and not self.error):
            await self._next_turn(is_due=bool(self._ready))
            ready, self._ready = self._ready, {}
            for choice in ready:
                if not choice.has_news:
                    continue
                counted, unread, prompt = choice.announced, choice.take_unread(), choice.prompt
                is_first = choice.delivered is None and choice not in self._begun
                echoed = prompt if prompt.offsets and is_first else None
                self._begun.add(choice)
                scored = len(unread.scores) + (len(prompt.token_ids) if echoed else 0)
                if scored > _MANY_LOGPROBS:
                    yield await self._ticket.run(partial(self._shape, shape, unread, echoed), is_large=True)
                else:
                    yield self._shape(shape, unread, echoed) if scored else shape(unread.part)
                if self._is_streamed:
                    self._count_unsent(-counted)
                    if unread.part.finish_reason:
                        self._ticket.release_one()
        if self.error:
            raise self.error

    def _announce(self, choice: Choice, new_tokens: int) -> None:
        self._ready[choice] = None
        self._count_unsent(new_tokens)
        if choice.finish_reason or choice.error:
            self._running.discard(choice)
            if choice.error:
                self._fail(choice.error)
            elif not self._running:
                self._ticket.start_read_clock()
        if self._waiter and not self._is_due and (self._is_streamed or self.error or not self._running):
            self._is_due = True
            self._pacer.add(self._take_turn)

    def _take_turn(self) -> None:
        waiter, outlet, self._is_due = self._waiter, self._outlet, False
        if not waiter or waiter.done():  # Its task has been cancelled.
            return
        try:
            while outlet and self._ready and not self.error and outlet.is_clear():
                if (choice := next(iter(self._ready))).finish_reason or choice not in self._begun:
                    break
                del self._ready[choice]
                self._count_unsent(-choice.announced)
                outlet.write(choice.take_unread().part)
        except Exception as error:
            self._waiter = None
            waiter.set_exception(error)
            return
        if self._ready or self.error or not self._running:
            self._waiter = None
            waiter.set_result(None)

    def _fail(self, error: KvrelayError) -> None:
        if not self.error:
            self.error = error
            self._ticket.start_read_clock()
            self.on_error()

    def _count_unsent(self, tokens: int) -> None:
        """The ticket hears of it only in steps, since this runs for every token."""
        self._unsent_tokens += tokens
        size = self._unsent_tokens * (_BYTES_PER_UNSENT_TOKEN + self._bytes_per_score)
        if abs(size - self._counted_bytes) < SMALL_BYTES:
            return
        self._counted_bytes = size
        try:
            if self._unsent_tokens * self._bytes_per_score > MAX_EXPANDED_BYTES:
                limit = f"{MAX_EXPANDED_BYTES >> 20} MiB"
                raise InvalidRequestError(f"logprobs: those that are not yet sent pass the limit of {limit}")
            self._ticket.hold_unsent(self.echo_bytes + size)
        except KvrelayError as error:
            self._fail(error)

    def _next_turn(self, *, is_due: bool) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        if is_due:
            self._is_due = True
            self._pacer.add(self._take_turn)
        return self._waiter

    def _shape(
        self, shape: Callable[[Completion], Shaped], unread: Unread, echoed: ReadyPrompt | None
    ) -> Shaped:
        part, vocabulary = unread.part, self._text.vocabulary
        for token_id, (score, offset) in zip(part.token_ids, unread.scores, strict=False):
            self._ticket.stop_if_closed()
            part.logprobs.append(
                _logprob_of(token_id, worker_pb2.Score.FromString(score), offset, vocabulary)
            )
        if echoed:
            part.prompt_logprobs = self._prompt_logprobs(echoed)
        return shape(part)

    def _prompt_logprobs(self, prompt: ReadyPrompt) -> list[TokenLogprob]:
        if not self._described or self._described[0] is not prompt:
            vocabulary, (first, *others) = self._text.vocabulary, prompt.token_ids
            described = [TokenLogprob(first, vocabulary.piece(first), None)]
            for entry in zip(others, prompt.scores, (prompt.offsets or [])[1:], strict=True):
                self._ticket.stop_if_closed()
                described.append(_logprob_of(*entry, vocabulary))
            self._described = prompt, described
        return self._described[1]


def _logprob_of(
    token_id: int, score: worker_pb2.Score, text_offset: int, vocabulary: Vocabulary
) -> TokenLogprob:
    pairs = zip(score.top_ids, score.top_logprobs, strict=True)
    top = tuple(TokenLogprob(other, vocabulary.piece(other), logprob) for other, logprob in pairs)
    return TokenLogprob(token_id, vocabulary.piece(token_id), score.logprob, top, text_offset, score.rank)
