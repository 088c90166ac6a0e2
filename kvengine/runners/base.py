"""What all runners do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Generic, Self

import torch

from kvengine.cache.limits import Limits
from kvengine.models.decoder import Model
from kvengine.models.ops import Array, Backend, KvStore
from kvengine.plan import GREEDY, Chunk, Plan, Sampled
from kvengine.runners.hidden_states import HiddenStateTable
from kvrelay.blocks import KvRegion

# Waits for a step to end. Any thread may call it.
Pending = Callable[[], Sampled]


class Runner(ABC, Generic[Array]):
    # Whether a launch returns before its step ends, so that the next can be planned meanwhile.
    overlaps: ClassVar[bool]

    def __init__(
        self,
        backend: Backend[Array],
        model: Model[Array],
        kv_dtype: torch.dtype,
        limits: Limits,
        shared: KvStore | None = None,
    ) -> None:
        """An MTP head has no pool of its own: it is given the model's first as `shared`."""
        self.limits, self.lora = limits, model.lora
        # By cache group. A copy has the same pool, but leaves alone what the original's steps have recorded.
        self.caches: list[Any] = [copy(shared)] if shared else caches_for(backend, model, kv_dtype, limits)
        self._hidden_states: HiddenStateTable[Array] | None = None
        if model.spec.has_mtp_head:
            self._hidden_states = HiddenStateTable(backend, self.cache.device, model.spec.hidden_size, limits)

    @property
    def cache(self) -> KvStore:
        """The one that grows."""
        cache: KvStore = self.caches[0]
        return cache

    @abstractmethod
    def forward(self, plan: Plan) -> Array:
        """Stores the plan's KV and returns a row of logits for each draw, then for each scored token.

        The next step may overwrite them.
        """

    @abstractmethod
    def sample(self, plan: Plan, logits: Array) -> Pending:
        """It may change the logits."""

    @abstractmethod
    def settled(self, plan: Plan) -> Plan:
        """The next plan, with what the host knows of the last step's tokens without waiting."""

    @abstractmethod
    def draft(self, steps: list[Plan], plan: Plan, target: Self, last_id: int) -> Plan:
        """Runs a draft model's steps, and returns `plan` with their draft tokens, for `target`.

        Step `n` draws each stream's draft token `n`. The models share the token ids up to `last_id`.
        """

    def take_hidden_states(self, target: Self, plan: Plan) -> None:
        """Before it drafts for those chunks. A draft model needs none."""
        if self._hidden_states and target._hidden_states:
            with self.cache.device.current():
                self._hidden_states.take_over(target._hidden_states, plan)

    def launch(self, plan: Plan) -> Pending:
        return self.sample(plan, self.forward(plan))

    def before_sleep(self) -> None:
        """Drops whatever has the addresses of weights or KV."""

    def after_waking(self) -> None: ...

    def warm_up(self) -> None:
        """Runs every kernel once, so that no request waits for the compiler."""
        for token_ids in ([0], [0, 0]):
            self.launch([Chunk("warm-up", 0, token_ids, [0, 0], (GREEDY,))])()
        if self.lora:
            self.launch([Chunk("warm-up", 0, [0], [0], (GREEDY,), lora_slot=0)])()
        region = KvRegion(range(1), range(1), range(1))
        for cache in self.caches:
            data = cache.device.host_buffer(cache.geometry.wire_bytes(region), torch.uint8)
            cache.gather([0], region, data).synchronize()
            cache.scatter([0], region, data).synchronize()


def caches_for(backend: Backend[Any], model: Model[Any], kv_dtype: torch.dtype, limits: Limits) -> list[Any]:
    groups, sizes = model.spec.cache_groups(model.group.rank), (limits.num_blocks, limits.bounded_blocks)
    drafts = limits.max_sequences * limits.speculates
    return [
        backend.cache(group, kv_dtype, limits.block_size, size, drafts)
        for group, size in zip(groups, sizes, strict=False)
    ]


def by_chunk(plan: Plan, per_draw: list[int]) -> list[list[int]]:
    edges = accumulate([len(chunk.draws) for chunk in plan], initial=0)
    return [per_draw[start:end] for start, end in pairwise(edges)]
