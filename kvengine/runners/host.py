"""The runner for back ends that compute on the calling thread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from kvengine.backends.base import Array, Backend, Cache
from kvengine.batch import Batch, Indices
from kvengine.device import CPU
from kvengine.models.decoder import Decoder
from kvengine.models.spec import ModelSpec
from kvengine.plan import Draw, Plan
from kvengine.runners.base import Edits, Pending, Runner, draws_of, last_by_key
from kvengine.runners.logits import edited_rows, start_scoring
from kvengine.scheduler import Limits


class HostCache(Cache[Array], Protocol[Array]):
    def begin_step(self, batch: Batch) -> None: ...


class HostBackend(Backend[Array], Protocol[Array]):
    def cache(
        self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int
    ) -> HostCache[Array]: ...

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds each step."""

    def replaying(self, step: Callable[[Batch], Array]) -> Callable[[Batch], Array]:
        """The same function, perhaps faster. `step` must compute only by the back end's operations."""

    def indices(self, values: Indices) -> Array: ...

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]: ...


class HostRunner(Runner[Array]):
    overlaps = False
    cache: HostCache[Array]

    def __init__(
        self, backend: HostBackend[Array], model: Decoder[Array], kv_dtype: torch.dtype, limits: Limits
    ) -> None:
        self.cache = backend.cache(model.spec, kv_dtype, limits.block_size, limits.num_blocks)
        self._backend, self._model, self._block_size = backend, model, limits.block_size
        self._last_sampled: dict[str, int] = {}
        # Ranks exchange their sums in Python.
        self._step: Callable[[Batch], Array] = (
            self._compute if model.group.rank.width > 1 else backend.replaying(self._compute)
        )

    def launch(self, plan: Plan) -> Pending:
        with self._backend.stepping():
            return super().launch(plan)

    def forward(self, plan: Plan) -> Array:
        return self._step(Batch.of(plan, self._block_size, self._last_sampled))

    def _compute(self, batch: Batch) -> Array:
        indices = self._backend.indices
        self.cache.begin_step(batch)
        return self._model.forward(indices(batch.token_ids), indices(batch.logit_rows), self.cache)

    def sample(self, plan: Plan, logits: Array) -> Pending:
        draws, table = draws_of(plan), torch.as_tensor(logits)
        edits = Edits(plan, lambda: self._last_sampled)
        edited = table[: len(draws)]
        if rows := edits.by_row:  # A copy, since scores come from the model's own logits.
            edited = edited.index_put((torch.tensor(list(rows)),), edited_rows(table, rows, CPU))
        # A step with no draw must also end on all ranks before it ends on the first.
        drawn = torch.tensor([*self._backend.sample(edited, draws), 0])
        self._model.group.follow_first(drawn)
        tokens = drawn.tolist()[:-1]
        self._last_sampled = last_by_key(plan, tokens)
        scores = start_scoring(plan, table, drawn[:-1], CPU)
        return lambda: edits.outcome(tokens, scores())
