"""The runner for back ends that compute on the calling thread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol, Self

import numpy as np
import torch

from kvengine.batch import Batch, Indices, draft_spans
from kvengine.cache.limits import Limits
from kvengine.models.decoder import Model
from kvengine.models.ops import Array, Backend, KvStore
from kvengine.plan import Draw, Plan, Sampled, settle, tokens_by_key
from kvengine.platform.device import CPU
from kvengine.runners.base import Pending, Runner, by_chunk
from kvengine.runners.edits import Edits
from kvengine.runners.logits import Scoring, edited_rows


class HostBackend(Backend[Array], Protocol[Array]):
    """Its caches also have `begin_step(batch)`."""

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds each step."""

    def replaying(self, step: Callable[[Batch], Array]) -> Callable[[Batch], Array]:
        """The same function, perhaps faster. `step` must compute only by the back end's operations."""

    def indices(self, values: Indices) -> Array: ...

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> tuple[list[int], torch.Tensor]:
        """Also gives the least logit that each row's filters kept."""


class HostRunner(Runner[Array]):
    overlaps = False

    def __init__(
        self,
        backend: HostBackend[Array],
        model: Model[Array],
        kv_dtype: torch.dtype,
        limits: Limits,
        shared: KvStore | None = None,
    ) -> None:
        super().__init__(backend, model, kv_dtype, limits, shared)
        self._backend, self._model = backend, model
        self._last_tokens: dict[str, list[int]] = {}
        # Ranks exchange their sums in Python.
        self._step: Callable[[Batch], Array] = (
            self._compute if model.group.rank.tp_size > 1 else backend.replaying(self._compute)
        )

    def launch(self, plan: Plan) -> Pending:
        with self._backend.stepping():
            return super().launch(plan)

    def forward(self, plan: Plan) -> Array:
        plan = self.settled(plan)
        if self._hidden_states:
            self._hidden_states.begin_step(plan)
        lora = self._model.lora
        return self._step(Batch.of(plan, self.limits, lora.kernels.tile_rows if lora else 0))

    def _compute(self, batch: Batch) -> Array:
        indices = self._backend.indices
        for cache in self.caches:
            cache.begin_step(batch)
        if lora := self._model.lora:
            lora.begin_step(*map(indices, batch.lora_tiles))
        token_ids, logit_rows = indices(batch.token_ids), indices(batch.logit_rows)
        return self._model.forward(token_ids, logit_rows, self.caches, self._hidden_states)

    def sample(self, plan: Plan, logits: Array) -> Pending:
        plan, table = self.settled(plan), torch.as_tensor(logits)
        draws, scoring = [draw for chunk in plan for draw in chunk.draws], Scoring(plan, table, CPU)
        edits = Edits(plan, CPU, dict, lambda: [draft_id for chunk in plan for draft_id in chunk.draft_ids])
        for row, mask in zip(edits.masked_rows, edits.masks.numpy(), strict=True):
            forbidden = np.unpackbits((~mask).view(np.uint8), count=table.shape[1], bitorder="little")
            table[row].masked_fill_(torch.from_numpy(forbidden.view(np.bool_)), -torch.inf)
        if edits.by_row:
            table[list(edits.by_row)] = edited_rows(table, edits.by_row, CPU)
        drawn, cutoffs = self._backend.sample(table[: len(draws)], draws)
        scoring.take_processed(range(len(draws)), table, cutoffs)
        counts = [len(chunk.standing(own)) for chunk, own in zip(plan, by_chunk(plan, drawn), strict=True)]
        for index, most in edits.checked_drafts.items():
            counts[index] = min(counts[index], 1 + most)
        # With the counts, even a step with no draw ends on all ranks before it ends on the first.
        shared = torch.tensor(counts + drawn)
        self._model.group.follow_first(shared)
        counts, drawn = shared[: len(plan)].tolist(), shared[len(plan) :].tolist()
        tokens = [own[:count] for own, count in zip(by_chunk(plan, drawn), counts, strict=True)]
        self._last_tokens = tokens_by_key(plan, tokens)
        scoring.take_drawn(shared[len(plan) :])
        if self._hidden_states:
            self._hidden_states.end_step(torch.tensor([max(0, count - 1) for count in counts]))
        if self.limits.has_state and len(spans := draft_spans(plan)):
            spans[:, 1] = spans[:, 2] = [
                count - 1 for chunk, count in zip(plan, counts, strict=True) if chunk.num_drafts
            ]
            self.caches[1].accept_drafts(self._backend.indices(spans))
            # A peer may read any rank's state once the step has ended.
            self._model.group.follow_first(shared)
        return lambda: Sampled(tokens, scoring.read(), edits.rejections)

    def settled(self, plan: Plan) -> Plan:
        return settle(plan, self._last_tokens)

    def draft(self, steps: list[Plan], plan: Plan, target: Self, last_id: int) -> Plan:
        drafts: dict[str, list[int]] = {}
        for step in steps:
            for chunk, tokens in zip(step, self.launch(step)().tokens, strict=True):
                drafts.setdefault(chunk.key, []).extend(min(token, last_id) for token in tokens)
        return [
            replace(one, token_ids=one.token_ids[:1] + drafts[one.key])
            if one.draft_chunk and one.token_ids
            else one
            for one in plan
        ]
