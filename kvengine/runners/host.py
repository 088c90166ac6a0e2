"""The runner for back ends that compute on the calling thread."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.backends.base import Array, Backend, Cache
from kvengine.batch import Batch, Indices
from kvengine.models.decoder import Decoder
from kvengine.models.spec import ModelSpec
from kvengine.plan import Draw, Plan
from kvengine.runners.base import Masks, Pending, Runner, by_chunk, draws_of, last_by_key
from kvengine.scheduler import Limits


class HostCache(Cache[Array], Protocol[Array]):
    def begin_step(self, batch: Batch) -> None: ...


class HostBackend(Backend[Array], Protocol[Array]):
    def cache(
        self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int
    ) -> HostCache[Array]: ...

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds each step."""

    def indices(self, values: Indices) -> Array: ...

    def mask(self, logits: Array, row: int, allowed: NDArray[np.bool_]) -> None: ...

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]: ...


class HostRunner(Runner[Array]):
    overlaps = False
    cache: HostCache[Array]

    def __init__(
        self, backend: HostBackend[Array], model: Decoder[Array], kv_dtype: torch.dtype, limits: Limits
    ) -> None:
        self.cache = backend.cache(model.spec, kv_dtype, limits.block_size, limits.num_blocks)
        self._backend, self._model, self._block_size = backend, model, limits.block_size
        self._last_sampled: dict[str, int] = {}

    def launch(self, plan: Plan) -> Pending:
        with self._backend.stepping():
            return super().launch(plan)

    def forward(self, plan: Plan) -> Array:
        batch, indices = Batch.of(plan, self._block_size, self._last_sampled), self._backend.indices
        self.cache.begin_step(batch)
        return self._model.forward(indices(batch.token_ids), indices(batch.logit_rows), self.cache)

    def sample(self, plan: Plan, logits: Array, masks: Masks | None = None) -> Pending:
        for row, allowed in (masks or {}).items():
            self._backend.mask(logits, row, allowed)
        tokens = self._backend.sample(logits, draws_of(plan))
        self._last_sampled = last_by_key(plan, tokens)
        return lambda: by_chunk(plan, tokens)
