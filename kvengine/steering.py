"""What a sequence does to its logits: bias, penalties, `min_tokens` and its grammar.

All of it follows from the tokens, so any worker can rebuild it. It is kept only to save that work.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from kvengine.sampling import Sampling
from kvrelay.vocabulary import GrammarError, allowed_bytes

_BIAS, _SCALE, _OFFSET = range(3)


class Edit(NamedTuple):
    """Each token's logit gains its bias, shrinks by its scale and loses its offset, in that order."""

    token_ids: NDArray[np.int64]
    amounts: NDArray[np.float32]  # [token, (bias, scale, offset)]
    allowed: NDArray[np.bool_] | None  # [vocabulary]


class Steering:
    """After it is built, only the thread that launches steps may use it."""

    def __init__(
        self, params: Sampling, prompt: Sequence[int], vocab_size: int, matcher: LLMatcher | None
    ) -> None:
        self._params, self._vocab_size, self._matcher = params, vocab_size, matcher
        self._stop_ids = list(params.stop_token_ids)
        self._generated, self._counts = 0, Counter[int]()
        repeated = set(prompt) if params.repetition_penalty != 1 else set()
        known = [*repeated, *{*params.logit_bias, *self._stop_ids} - repeated]
        self._slots = {token: slot for slot, token in enumerate(known)}
        capacity = min(vocab_size, len(known) + params.penalises * params.max_tokens)
        self._token_ids, self._amounts = np.empty(capacity, np.int64), np.empty((capacity, 3), np.float32)
        self._token_ids[: len(known)], self._amounts[: len(known)] = known, (0, 1, 0)
        self._amounts[: len(repeated), _SCALE] = params.repetition_penalty
        for token, bias in params.logit_bias.items():
            self._amounts[self._slots[token], _BIAS] = bias

    def edit_after(self, new_token_ids: Sequence[int]) -> Edit:
        """Raises `GrammarError` if the grammar has outgrown llguidance's limits."""
        for token in new_token_ids:
            self._add(token)
        token_ids, amounts = self._token_ids[: len(self._slots)], self._amounts[: len(self._slots)]
        too_short = self._generated < self._params.min_tokens
        if not (self._matcher or too_short):
            return Edit(token_ids, amounts, None)
        allowed = np.full(self._vocab_size, not self._matcher)
        if self._matcher:
            by_grammar = np.frombuffer(allowed_bytes(self._matcher), np.uint8)[: self._vocab_size]
            allowed[: len(by_grammar)] = by_grammar
            allowed[self._stop_ids] |= self._matcher.is_accepting()
        if too_short:
            longer = allowed.copy()
            longer[self._stop_ids] = False
            allowed = longer if longer.any() else allowed  # A grammar that has ended cannot go on.
        return Edit(token_ids, amounts, allowed)

    def edits_ahead(self, last: Edit, guesses: Sequence[int]) -> Iterator[Edit]:
        """What would follow the `last` edit after each guess. It stops at one that leads nowhere."""
        ahead = copy(self)
        ahead._matcher = self._matcher and self._matcher.deep_copy()
        ahead._slots, ahead._counts, ahead._token_ids = (
            self._slots.copy(),
            self._counts.copy(),
            self._token_ids.copy(),
        )
        with suppress(GrammarError):  # If the guess is right, the next step meets it again.
            for guess in guesses:
                if last.allowed is not None and not last.allowed[guess]:
                    return
                ahead._amounts = ahead._amounts.copy()
                yield (last := ahead.edit_after([guess]))

    def _add(self, token: int) -> None:
        self._generated += 1
        params = self._params
        # A step may have been planned before its sequence was known to have stopped.
        if self._matcher and token not in params.stop_token_ids:
            self._matcher.consume_token(token)
        if params.penalises:
            if (slot := self._slots.get(token)) is None:
                slot = self._slots[token] = len(self._slots)
                self._token_ids[slot], self._amounts[slot, _BIAS] = token, 0
            self._counts[token] += 1
            self._amounts[slot, _SCALE] = params.repetition_penalty
            self._amounts[slot, _OFFSET] = (
                params.presence_penalty + params.frequency_penalty * self._counts[token]
            )
