"""Carries out plans, in order: the only place where a plan meets tensors."""

from collections.abc import Mapping
from itertools import islice
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from kvengine.backends.base import Array, Backend, Cache
from kvengine.batch import Batch
from kvengine.models.decoder import Decoder
from kvengine.plan import Plan, Sampled


class Runner(Generic[Array]):
    def __init__(
        self, backend: Backend[Array], model: Decoder[Array], cache: Cache[Array], block_size: int
    ) -> None:
        self.cache = cache
        self._backend, self._model, self._block_size = backend, model, block_size
        self._last_sampled: dict[str, int] = {}

    def forward(self, plan: Plan) -> Array:
        """Stores the plan's KV and returns a row of logits for each of its draws."""
        return self._model.forward(Batch.of(plan, self._block_size, self._last_sampled), self.cache)

    def sample(
        self, plan: Plan, logits: Array, masks: Mapping[int, NDArray[np.bool_]] | None = None
    ) -> Sampled:
        """`masks` gives, for some rows of logits, the tokens that may be picked."""
        for row, allowed in (masks or {}).items():
            self._backend.mask(logits, row, allowed)
        tokens = iter(self._backend.sample(logits, [draw for chunk in plan for draw in chunk.draws]))
        sampled = [list(islice(tokens, len(chunk.draws))) for chunk in plan]
        self._last_sampled = {chunk.key: new[-1] for chunk, new in zip(plan, sampled, strict=True) if new}
        return sampled

    def run(self, plan: Plan) -> Sampled:
        return self.sample(plan, self.forward(plan))
