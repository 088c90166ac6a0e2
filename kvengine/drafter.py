"""Runs a draft model to fill in a plan's guesses.

Its KV has a pool of its own with the same block numbers, so it needs no bookkeeping, and it never moves.
It uses the real draws, so where both models are sure, it guesses a sampled token too.
"""

import time
from dataclasses import replace
from typing import Any

from kvengine.plan import NO_DRAFTING, Chunk, Drafting, Plan, work_of
from kvengine.runners.base import Runner
from kvrelay.step_time import Work


class Drafter:
    def __init__(self, runner: Runner[Any], vocab_size: int) -> None:
        """Models with one tokenizer may pad it to different sizes: `vocab_size` is the smaller."""
        self.runner, self._last_id = runner, vocab_size - 1

    def fill(self, plan: Plan) -> tuple[Plan, Drafting]:
        first = [
            replace(one.draft, token_ids=self._known(one.draft.token_ids or [])) for one in plan if one.draft
        ]
        if not first:
            return plan, NO_DRAFTING
        steps, started = [first], time.perf_counter()
        for depth in range(1, max(one.guesses for one in plan)):
            deep = (one for one in plan if one.guesses > depth)
            steps.append([Chunk(c.key, c.position + depth, None, c.blocks, (c.draws[depth],)) for c in deep])
        guesses: dict[str, list[int]] = {}
        # All are launched before any is read, so a GPU runs them without a gap.
        for step, pending in [(step, self.runner.launch(step)) for step in steps]:
            for chunk, tokens in zip(step, pending().tokens, strict=True):
                guesses.setdefault(chunk.key, []).extend(self._known(tokens))
        filled = [
            replace(one, token_ids=one.token_ids[:1] + guesses[one.key])
            if one.guesses and one.token_ids
            else one
            for one in plan
        ]
        work = Work(*map(sum, zip(*map(work_of, steps), strict=True)))
        return filled, Drafting(work, time.perf_counter() - started)

    def _known(self, token_ids: list[int]) -> list[int]:
        return [min(token, self._last_id) for token in token_ids]
