"""One completion: tokens go in as workers report them, and what the client has not read piles up.

Stopping is decided as tokens go in, so a slow reader delays nobody. It gets fewer, longer parts. Tokens that
cannot end the completion become text only when they are read, since several at once cost much less.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.types import Completion, FinishReason, ToolCall, Usage
from kvrelay.v1 import inference_pb2
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.jobs import MIXED, Origin
from router.inputs.processor import ReadyPrompt
from router.limits.access import Caller
from router.outputs.repetition import STOP_REASON, RepetitionDetector
from router.telemetry.metrics import Metrics
from router.telemetry.timeline import Timeline
from router.text.detokenize import Detokenizer, StopStrings, UnspacedDetokenizer
from router.text.markup import MarkupParser
from router.text.model_text import ModelText

_MOST_DEFERRED = 32


class Unread(NamedTuple):
    part: Completion  # Without its log-probabilities, which would take twenty times the room as objects.
    scores: list[tuple[bytes, int]]  # For each token, a serialised `Score` and its offset in the text.


class Choice:
    # All that most tokens touch. Among hundreds of streams, each further object is a miss in the CPU's cache.
    __slots__ = (
        "__dict__",
        "_deferrable",
        "_deferred",
        "_last_token_at",
        "_metrics",
        "_stop_ids",
        "announced",
    )

    def __init__(
        self,
        index: int,
        prompt: ReadyPrompt,
        caller: Caller,
        text: ModelText,
        metrics: Metrics,
        announce: Callable[["Choice", int], None],
        adapter_id: str = "",
    ) -> None:
        """`announce` is told of the first news, and of much more, with the number of new tokens."""
        self.prompt, self.timeline = prompt, Timeline(caller.arrived)
        self._added = self.cached_tokens = 0
        self._deferred: list[int] = []
        self._deferrable, self._last_token_at = 0, 0.0
        self.reasoning_tokens = 0  # Those generated up to the last that gave some thinking.
        self.cached_delivered = 0  # Of the tokens that it was resumed after.
        self.announced = 0  # Of the unread tokens.
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: KvrelayError | None = None
        self._request_id, self._text, self._metrics, self.announce = (
            caller.request_id,
            text,
            metrics,
            announce,
        )
        self.origin: Origin | None = None
        self.adapter_id = adapter_id
        self._origin_suffix = (adapter_id and f"/adapter={adapter_id}") + prompt.seeds.origin_suffix
        self.delivered: list[int] | None = None  # The tokens that it was resumed after.
        self._options = options = prompt.options
        self._detokenizer, self._stop_ids = (
            _detokenizer_for(prompt, text),
            _shared(frozenset(prompt.sampling.stop_token_ids)),
        )
        self._stops = (
            StopStrings(options.stop, keeps_stop=options.include_stop_str_in_output) if options.stop else None
        )
        self._repetition = (
            RepetitionDetector(options.pattern_sizes, options.min_count) if options.pattern_sizes else None
        )
        self._parser = MarkupParser(prompt.markup) if prompt.markup.is_possible else None
        self._unread = Completion(index=index, seed=prompt.sampling.seed, prompt_text=prompt.text)
        self._offset = len(prompt.echo)
        # The unread text, in pieces: adding to one long string would copy it for every token.
        self._texts: list[str] = [prompt.echo] if prompt.echo else []
        self._thoughts: list[str] = []
        self._scores: list[tuple[bytes, int]] = []
        self._max_tokens = prompt.max_tokens
        self._min_tokens, self._is_scored = prompt.sampling.min_tokens, prompt.sampling.HasField("logprobs")

    @property
    def generated(self) -> int:
        return self._added + len(self._deferred)

    @property
    def usage(self) -> Usage:
        return Usage(len(self.prompt.token_ids), self.generated, self.cached_tokens)

    def resume(self, delivered: inference_pb2.Delivered) -> None:
        """Goes through what the client has, which brings text, stop strings and parser to where they were."""
        origin = delivered.origin.removesuffix(self._origin_suffix)
        weights_id, _, numerics_id = origin.partition("/")
        self.origin = Origin(weights_id, numerics_id) if delivered.origin else None
        self.delivered = list(delivered.token_ids)
        if not self.prompt.max_tokens:
            self._finish("length")
        for token_id in self.delivered:
            if self.finish_reason:
                raise InvalidRequestError(f"resume: completion {delivered.index} has tokens after its end")
            self._add(token_id)
        sent = self.take_unread().part
        had = delivered.text_length if delivered.HasField("text_length") else len(sent.text)
        if had != len(sent.text):
            if not 0 <= had < len(sent.text):
                raise InvalidRequestError(
                    f"resume: text_length is {had}, but the tokens give {len(sent.text)}"
                )
            if self.finish_reason:
                self._finish(self.finish_reason)
            self._texts = [sent.text[had:]]

    @property
    def has_news(self) -> bool:
        unread = self._unread
        return bool(
            self._deferred
            or unread.token_ids
            or unread.finish_reason
            or (self._texts and self.delivered is not None)
        )

    def tell_prompt_token_ids(self) -> None:
        self._unread.prompt_token_ids = self.prompt.token_ids

    def hold_calls(self) -> None:
        if self._parser:
            self._parser.hold_calls()

    def admitted(self, cached_tokens: int) -> None:
        if not self.timeline.admitted:
            self.timeline.admitted = time.monotonic()
            self.cached_tokens = min(cached_tokens, len(self.prompt.token_ids))
            self.cached_delivered = min(cached_tokens - self.cached_tokens, len(self.delivered or ()))

    def set_origin(self, origin: Origin) -> None:
        self.origin, self._unread.origin = origin, "/".join(origin) + self._origin_suffix

    def kv_arrived(self) -> None:
        """Only the hand-off counts, and the second token waits for that. A later transfer is a migration."""
        if not (self.timeline.kv_arrived or self.timeline.second_token):
            self.timeline.kv_arrived = time.monotonic()

    def push(self, token_ids: list[int], report: pb.Event.Tokens) -> bool:
        now, count, deferred = time.monotonic(), len(token_ids), self._deferred
        gap, self._last_token_at = now - self._last_token_at, now
        if len(deferred) + count <= self._deferrable and self._stop_ids.isdisjoint(token_ids):
            self._metrics.next_tokens(count, gap)
            deferred += token_ids
            if not self.announced:
                self.announced = count
                self.announce(self, count)
            return False
        timeline = self.timeline
        timeline.last_token = now
        if timeline.first_token:
            if not timeline.second_token:
                timeline.second_token = now
                self._metrics.second_token(timeline)
            self._metrics.next_tokens(count, gap)
        else:
            timeline.first_token = now
            self.prompt.scores += report.prompt_scores
            self._metrics.first_token(timeline, self.usage)
            if not self._max_tokens:
                self._finish("length")
        self._add_deferred()
        if self._is_scored and report.scores:
            for token_id, score in zip(token_ids, report.scores, strict=False):
                if not self.finish_reason:
                    self._scores.append((score.SerializeToString(), self._offset))
                    self._add(token_id)
        else:
            for token_id in token_ids:
                if not self.finish_reason:
                    self._add(token_id)
        self._count_deferrable()
        unannounced = len(self._unread.token_ids) - self.announced
        if self.finish_reason:
            new_tokens = self.generated - len(self.delivered or ())
            self._metrics.finished(self.finish_reason, timeline, self.usage, new_tokens)
        self.announced += unannounced
        self.announce(self, unannounced)
        return self.finish_reason is not None

    def reject(self, reason: str) -> None:
        grammar = self.prompt.grammar  # Without one, only bad words can leave no token to pick.
        self.fail(InvalidRequestError(f"{grammar.field if grammar else 'bad_words'}: {reason}"))

    def fail(self, error: KvrelayError) -> None:
        self.error = error
        self.announce(self, 0)

    def take_unread(self) -> Unread:
        if self._deferred:
            self._add_deferred()
            self._count_deferrable()
        part, self._unread = self._unread, Completion(index=self._unread.index)
        part.text, part.reasoning, self.announced = "".join(self._texts), "".join(self._thoughts), 0
        if len(part.tool_calls) > 1:
            part.tool_calls = [_joined([*run]) for _, run in groupby(part.tool_calls, lambda one: one.index)]
        scores, self._texts, self._thoughts, self._scores = self._scores, [], [], []
        return Unread(part, scores)

    def _count_deferrable(self) -> None:
        needs_each = self._stops or self._repetition or self._is_scored or not self.timeline.second_token
        self._deferrable = 0 if needs_each else min(_MOST_DEFERRED, self._max_tokens - self._added - 1)

    def _add_deferred(self) -> None:
        for token_id in self._deferred:
            self._add(token_id)
        self._deferred.clear()

    def _add(self, token_id: int) -> None:
        self._added += 1
        self._unread.token_ids.append(token_id)
        is_stop_token, is_repeating = token_id in self._stop_ids, False
        is_last = is_stop_token or self._added == self._max_tokens
        if self._repetition and not is_last:
            is_last = is_repeating = self._repetition.add(token_id) and self._added >= self._min_tokens
        text = ""
        if self._detokenizer:
            if not is_stop_token or self._options.include_stop_str_in_output:
                text = self._detokenizer.add(token_id)
            if is_last:
                text += self._detokenizer.flush()
        if (
            self._parser
            and (marker := self._text.special_markers.get(token_id))
            and not text.endswith(marker)
        ):
            text += marker
        self._offset += len(text)
        if self._stops and self._added > self._min_tokens:
            text = self._until_stop(self._stops, text, is_last)
            is_last = is_last or self.stop_reason is not None
        elif self._parser:
            text = self._answer_in(self._parser, text, is_last)
        if text:
            self._texts.append(text)
        if not is_last:
            return
        if self.stop_reason is None and token_id in self._options.stop_token_ids:
            self.stop_reason = token_id
        if is_stop_token or self.stop_reason is not None:
            self._finish("tool_calls" if self._parser and self._parser.calls else "stop")
        else:
            self.stop_reason = STOP_REASON if is_repeating else None
            self._finish("repetition" if is_repeating else "length")

    def _answer_in(self, parser: MarkupParser, text: str, is_last: bool) -> str:
        """The thinking and the calls in `text` go straight to what is unread."""
        parser.add(text, unread := self._unread, is_last=is_last)
        if unread.reasoning:
            self.reasoning_tokens = self._added
            if self._options.include_reasoning:
                self._thoughts.append(unread.reasoning)
        answer, unread.text, unread.reasoning = unread.text, "", ""
        return answer

    def _until_stop(self, stops: StopStrings, text: str, is_last: bool) -> str:
        """Only the answer is searched, so no stop string cuts the thinking or a call."""
        if parser := self._parser:
            answer = ""
            # By characters, or a token that completes a stop string could also begin a call.
            for count, character in enumerate(text or [""], 1):
                calls = len(self._unread.tool_calls)
                if more := self._answer_in(parser, character, is_last and count >= len(text)):
                    answer += stops.add(more)
                if stops.found:
                    break
                if len(self._unread.tool_calls) > calls:  # What was held back comes before the call.
                    answer += stops.flush()
        else:
            answer = stops.add(text)
        self.stop_reason = stops.found
        return answer + stops.flush() if is_last else answer

    def _finish(self, reason: FinishReason) -> None:
        part = self._unread
        self.finish_reason = part.finish_reason = reason
        part.usage, part.seed, part.stop_reason = self.usage, self.prompt.sampling.seed, self.stop_reason
        part.timings, part.request_id = self.timeline.timings(), self._request_id
        part.system_fingerprint = fingerprint_of([self]) or ""
        part.numerics_changed = self.origin is not None and self.origin.numerics_id == MIXED


def fingerprint_of(choices: list[Choice]) -> str | None:
    """The ids of the weights, the numerics and any adapter. None until one has begun."""
    if not (origins := {one.origin for one in choices if one.origin}):
        return None
    weights_id, numerics_id = origins.pop()
    return "-".join(filter(None, [weights_id, MIXED if origins else numerics_id, choices[0].adapter_id]))


def adapter_in(origin: str) -> str:
    """The id of the adapter that a client's `origin` names, if any."""
    return origin.partition("/adapter=")[2].partition("/")[0]


@lru_cache(16)
def _shared(stop_ids: frozenset[int]) -> frozenset[int]:
    """Most requests have the same."""
    return stop_ids


def _joined(parts: list[ToolCall]) -> ToolCall:
    return replace(parts[0], arguments="".join(one.arguments for one in parts))


def _detokenizer_for(prompt: ReadyPrompt, text: ModelText) -> Detokenizer | None:
    options = prompt.options
    if text.tokenizer is None:
        return None
    if options.skip_special_tokens or options.spaces_between_special_tokens:
        return Detokenizer(text.tokenizer, prompt.token_ids, skip_special_tokens=options.skip_special_tokens)
    return UnspacedDetokenizer(text.tokenizer, prompt.token_ids)
