"""One request's output: tokens go in as workers report them, and parts come out for the client.

Stopping is decided as tokens go in, so a slow reader delays nobody. It gets fewer, longer parts.
"""

import asyncio
from collections.abc import AsyncIterator

from tokenizers import Tokenizer

from kvrelay.errors import KvrelayError
from kvrelay.types import Completion, FinishReason, SamplingParams, Usage
from router.detokenize import Detokenizer, StopStrings


class Reply:
    def __init__(
        self, request_id: str, tokenizer: Tokenizer | None, prompt: list[int], params: SamplingParams
    ) -> None:
        self.id, self._params, self._prompt_tokens = request_id, params, len(prompt)
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._stops = StopStrings(params.stop_strings)
        self._generated = self._cached_tokens = 0
        self._finish_reason: FinishReason | None = None
        self._error: KvrelayError | None = None
        self._unread_text: list[str] = []
        self._unread_ids: list[int] = []
        self._news = asyncio.Event()

    def push(self, token_ids: list[int], cached_tokens: int) -> bool:
        self._cached_tokens = cached_tokens
        for token_id in token_ids:
            if not self._finish_reason:
                self._add(token_id)
        self._news.set()
        return self._finish_reason is not None

    def fail(self, error: KvrelayError) -> None:
        self._error = error
        self._news.set()

    async def parts(self) -> AsyncIterator[Completion]:
        while await self._news.wait():
            self._news.clear()
            if self._unread_ids:
                part = self._take_unread()
                yield part
                if part.finish_reason:
                    return
            if self._error and not self._unread_ids:
                raise self._error

    async def whole(self) -> Completion:
        parts = [part async for part in self.parts()]
        text, token_ids = "".join(part.text for part in parts), [i for part in parts for i in part.token_ids]
        return Completion(text, token_ids, parts[-1].finish_reason, parts[-1].usage, parts[-1].seed)

    def _add(self, token_id: int) -> None:
        self._generated += 1
        self._unread_ids.append(token_id)
        is_stop_token = token_id in self._params.stop_token_ids
        is_last = is_stop_token or self._generated == self._params.max_tokens
        if self._detokenizer:
            text = "" if is_stop_token else self._detokenizer.add(token_id)
            self._unread_text.append(self._stops.add(text + self._detokenizer.flush() if is_last else text))
        if is_last or self._stops.found:
            self._unread_text.append(self._stops.flush())
            self._finish_reason = "stop" if is_stop_token or self._stops.found else "length"

    def _take_unread(self) -> Completion:
        text, token_ids = "".join(self._unread_text), self._unread_ids
        self._unread_text, self._unread_ids = [], []
        if not self._finish_reason:
            return Completion(text, token_ids)
        usage = Usage(self._prompt_tokens, self._generated, self._cached_tokens)
        return Completion(text, token_ids, self._finish_reason, usage, self._params.seed)
