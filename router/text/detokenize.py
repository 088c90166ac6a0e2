"""Turns a reply's tokens into text as they come, and cuts it at a stop string."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream, Metaspace
from tokenizers.decoders import Sequence as Decoders

_MAX_CONTEXT_TOKENS = 8
# Each new token decodes all those that are held back again.
_MAX_PENDING_TOKENS = 16
_MAX_CHARACTER_BYTES = 4
_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x..>")
_SENTENCEPIECE_STEPS = ["Replace", "ByteFallback", "Fuse", "Strip"]


class Detokenizer:
    """Each token takes a bounded time, whatever came before it.

    After whole characters, most tokens always give the same text. That is then decoded only once.
    """

    _context: list[int]
    _pending: list[int]
    _given: int  # How many characters of the pending tokens' text have been returned already.
    _stream: DecodeStream | None  # None if it has missed some of the context.

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._skipped_ids = _special_ids(tokenizer) if skip_special_tokens else frozenset()
        self._known, self._follows_text = _known_texts(tokenizer, skip_special_tokens), False
        self._start_after(prompt)

    def add(self, token_id: int) -> str:
        """The text that this token completes."""
        if self._follows_text and self._known and (known := self._known.get(token_id)):
            self._context, self._stream = [self._context[-1], token_id], None
            return known
        if token_id in self._skipped_ids or (token := self._tokenizer.id_to_token(token_id)) is None:
            return ""
        stream = self._stream or self._start_after(self._context)
        followed_text, self._follows_text = self._follows_text, False
        self._pending.append(token_id)
        try:
            text = stream.step(self._tokenizer, token_id)
            self._follows_text = _REPLACEMENT not in (text or _REPLACEMENT) and not _BYTE_TOKEN.fullmatch(
                token
            )
        except Exception:  # Untyped. A stray byte made the decoder change text that was already sent.
            text = self.flush()
            self._start_after(self._pending)
        if text is None:
            return self._give_up_waiting() if len(self._pending) >= _MAX_PENDING_TOKENS else ""
        if followed_text and self._follows_text and self._known is not None:
            self._known[token_id] = text
        self._context += self._pending
        del self._context[:-_MAX_CONTEXT_TOKENS]
        self._pending.clear()
        given, self._given = self._given, 0
        return str(text[given:])

    def flush(self) -> str:
        """What is left when the reply ends in mid-character."""
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        text = after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)
        return text[self._given :]

    def _give_up_waiting(self) -> str:
        """In a run of broken characters, later bytes can mend only the last."""
        text, tail = self.flush(), self._pending[-_MAX_CHARACTER_BYTES:]
        if not text.endswith(_REPLACEMENT):
            self._start_after(self._context + self._pending)
            return text
        self._context, self._pending, self._given = [], tail, len(self._decode(tail)) - 1
        self._stream = DecodeStream(tail, skip_special_tokens=self._skips)
        return text[:-1]

    def _start_after(self, token_ids: Sequence[int]) -> DecodeStream:
        """Some tokenizers drop a leading space unless text comes before it, so show them the last
        whole characters. Broken ones would be held back, and then come out as part of the reply.
        """
        tail = list(token_ids[-_MAX_CONTEXT_TOKENS:])
        runs = (tail[start:end] for end in range(len(tail), 0, -1) for start in reversed(range(end)))
        whole = (run for run in runs if (text := self._decode(run)) and _REPLACEMENT not in text)
        self._context = next(whole, [])
        self._pending, self._given = [], 0
        self._stream = DecodeStream(self._context, skip_special_tokens=self._skips)
        return self._stream

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=self._skips))


class UnspacedDetokenizer(Detokenizer):
    """Keeps special tokens, but not the space that some decoders put between two of them."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        super().__init__(tokenizer, prompt, skip_special_tokens=False)
        self._special_ids, self._follows_special = _special_ids(tokenizer), False

    def add(self, token_id: int) -> str:
        text, is_special = super().add(token_id), token_id in self._special_ids
        is_between, self._follows_special = is_special and self._follows_special, is_special
        return str(self._tokenizer.id_to_token(token_id)) if is_between else text


@lru_cache(4)
def _special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special)


@lru_cache(8)
def _known_texts(tokenizer: Tokenizer, skips_special_tokens: bool) -> dict[int, str] | None:
    """Shared by all replies. None if the decoder may look at a token's neighbours."""
    if not isinstance(decoder := tokenizer.decoder, Decoders):
        return {} if isinstance(decoder, ByteLevel | Metaspace) else None
    steps = json.loads(decoder.__getstate__())["decoders"]
    is_usual = [step["type"] for step in steps] == _SENTENCEPIECE_STEPS[: len(steps)]
    return {} if is_usual and not any(step.get("stop") for step in steps) else None


class StopStrings:
    """Holds back text that might be the start of a stop string, so that no part of one is sent."""

    def __init__(self, stops: Sequence[str], *, keeps_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops, self._keeps_stop, self._held = stops, keeps_stop, ""

    def add(self, text: str) -> str:
        text = self._held + text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.found), self._held = min(matches), ""
            return text[:start] + self.found * self._keeps_stop
        safe = next((i for i in range(len(text)) if self._begins_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
