"""What all runners do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import islice
from typing import ClassVar, Generic

import torch

from kvengine.backends.base import Array, KvStore
from kvengine.plan import GREEDY, Chunk, Draw, Plan, Sampled, Score
from kvengine.steering import Edit
from kvrelay.blocks import KvRegion
from kvrelay.vocabulary import GrammarError

# Waits for a step to end. Any thread may call it.
Pending = Callable[[], Sampled]


class Runner(ABC, Generic[Array]):
    # Whether a launch returns before its step ends, so that the next can be planned meanwhile.
    overlaps: ClassVar[bool]
    cache: KvStore

    @abstractmethod
    def forward(self, plan: Plan) -> Array:
        """Stores the plan's KV and returns a row of logits for each draw, then for each scored token.

        The next step may overwrite them.
        """

    @abstractmethod
    def sample(self, plan: Plan, logits: Array) -> Pending: ...

    def launch(self, plan: Plan) -> Pending:
        return self.sample(plan, self.forward(plan))

    def warm_up(self) -> None:
        """Runs every kernel once, so that no request waits for the compiler."""
        for token_ids in ([0], [0, 0]):
            self.launch([Chunk("warm-up", 0, token_ids, [0, 0], (GREEDY,))])()
        region = KvRegion(range(1), range(1), range(1))
        data = self.cache.device.host_buffer(self.cache.geometry.wire_bytes(region), torch.uint8)
        self.cache.gather([0], region, data).synchronize()
        self.cache.scatter([0], region, data).synchronize()


def draws_of(plan: Plan) -> list[Draw]:
    return [draw for chunk in plan for draw in chunk.draws]


class Edits:
    """What a plan's steering does to its logits."""

    def __init__(self, plan: Plan, last_tokens: Callable[[], dict[str, int]]) -> None:
        """`last_tokens` may wait for the step before. That is free: this step's forward pass is queued."""
        self._plan, row = plan, 0
        self.by_row: dict[int, Edit] = {}
        self._rejections: dict[str, str] = {}
        self._steered_draws: dict[str, int] = {}
        for chunk in plan:
            if steer := chunk.steer:
                unknown = [last_tokens()[chunk.key]] if chunk.token_ids is None else []
                try:
                    own = [steer.steering.edit_after(steer.new_token_ids + unknown)]
                except GrammarError as error:
                    self._rejections[chunk.key] = str(error)
                else:
                    own += steer.steering.edits_ahead(own[0], chunk.guessed) if chunk.guesses else ()
                    self.by_row.update(enumerate(own, row))
                    self._steered_draws[chunk.key] = len(own)
            row += len(chunk.draws)

    def outcome(self, per_draw: list[int], scores: dict[str, list[Score]]) -> Sampled:
        drawn = zip(self._plan, by_chunk(self._plan, per_draw), strict=True)
        tokens = [chunk.standing(own)[: self._steered_draws.get(chunk.key)] for chunk, own in drawn]
        return Sampled(tokens, scores, self._rejections)


def by_chunk(plan: Plan, per_draw: list[int]) -> list[list[int]]:
    values = iter(per_draw)
    return [list(islice(values, len(chunk.draws))) for chunk in plan]


def last_by_key(plan: Plan, per_draw: list[int]) -> dict[str, int]:
    return {chunk.key: own[-1] for chunk, own in zip(plan, by_chunk(plan, per_draw), strict=True) if own}
