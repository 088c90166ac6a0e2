"""What all runners do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import islice
from typing import ClassVar, Generic

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.backends.base import Array, KvStore
from kvengine.plan import Chunk, Draw, Plan, Sampled
from kvrelay.blocks import KvRegion

# For some rows of logits, the tokens that may be picked.
Masks = Mapping[int, NDArray[np.bool_]]
# Waits for a step to end. Any thread may call it.
Pending = Callable[[], Sampled]


class Runner(ABC, Generic[Array]):
    # Whether a launch returns before its step ends, so that the next can be planned meanwhile.
    overlaps: ClassVar[bool]
    cache: KvStore

    @abstractmethod
    def forward(self, plan: Plan) -> Array:
        """Stores the plan's KV and returns a row of logits for each of its draws."""

    @abstractmethod
    def sample(self, plan: Plan, logits: Array, masks: Masks | None = None) -> Pending: ...

    def launch(self, plan: Plan) -> Pending:
        return self.sample(plan, self.forward(plan))

    def warm_up(self) -> None:
        """Runs every kernel once, so that no request waits for the compiler."""
        for token_ids in ([0], [0, 0]):
            self.launch([Chunk("warm-up", 0, token_ids, [0, 0], (Draw(0, 0, 1, 0, 0),))])()
        region = KvRegion(range(1), range(1), range(1))
        data = self.cache.device.host_buffer(self.cache.geometry.wire_bytes(region), torch.uint8)
        self.cache.gather([0], region, data).synchronize()
        self.cache.scatter([0], region, data).synchronize()


def draws_of(plan: Plan) -> list[Draw]:
    return [draw for chunk in plan for draw in chunk.draws]


def by_chunk(plan: Plan, per_draw: list[int]) -> Sampled:
    values = iter(per_draw)
    return [list(islice(values, len(chunk.draws))) for chunk in plan]


def last_by_key(plan: Plan, per_draw: list[int]) -> dict[str, int]:
    return {chunk.key: own[-1] for chunk, own in zip(plan, by_chunk(plan, per_draw), strict=True) if own}
