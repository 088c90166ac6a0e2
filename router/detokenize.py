"""Turns a reply's tokens into text as they come, and cuts it at a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_MAX_CONTEXT_TOKENS = 8
_REPLACEMENT = "\ufffd"


class Detokenizer:
    _context: list[int]
    _pending: list[int]
    _stream: DecodeStream

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start_after(prompt)

    def add(self, token_id: int) -> str:
        """The text that this token completes."""
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:  # Untyped. A stray byte made the decoder change text that was already sent.
            text = self.flush()
            self._start_after(self._pending)
        if text is None:
            return ""
        self._context += self._pending
        del self._context[:-_MAX_CONTEXT_TOKENS]
        self._pending.clear()
        return str(text)

    def flush(self) -> str:
        """What is left when the reply ends in mid-character."""
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)

    def _start_after(self, token_ids: Sequence[int]) -> None:
        """Some tokenizers drop a leading space unless text comes before it, so show them the last
        whole characters. Broken ones would be held back, and then come out as part of the reply.
        """
        tail = list(token_ids[-_MAX_CONTEXT_TOKENS:])
        runs = (tail[start:end] for end in range(len(tail), 0, -1) for start in reversed(range(end)))
        whole = (run for run in runs if (text := self._decode(run)) and _REPLACEMENT not in text)
        self._context = next(whole, [])
        self._pending = []
        self._stream = DecodeStream(self._context, skip_special_tokens=True)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))


class StopStrings:
    """Holds back text that might be the start of a stop string, so that no part of one is sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops, self._held = stops, ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        safe = next((i for i in range(len(text)) if self._begins_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held

    def _begins_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
