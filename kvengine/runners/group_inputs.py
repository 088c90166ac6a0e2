"""What a step must tell each cache group and LoRA on a device, as arrays that the runner stages."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from kvengine.backends.gpu.cache import PagedCache
from kvengine.backends.gpu.paged_attention import StepInputs
from kvengine.backends.gpu.recurrent_cache import RecurrentCache
from kvengine.batch import Indices, Layout, StateSpan, indices, lora_tiles, state_spans
from kvengine.cache.limits import Limits
from kvengine.models.layers.lora import Lora
from kvengine.plan import Plan
from kvengine.runners.block_tables import BlockTables
from kvengine.runners.buckets import Bucket


class GroupInputs(Protocol):
    capacities: list[int]  # The largest size of each array.
    paddings: list[int]

    def arrays(self, plan: Plan, layout: Layout, may_shift: bool) -> list[Indices]: ...

    def lengths(self, bucket: Bucket) -> tuple[int, ...]: ...

    def after_shift(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        """The device has moved the step's positions on."""

    def begin_step(self, positions: Tensor, staged: Sequence[Tensor]) -> None: ...


class PagedInputs:
    def __init__(self, cache: PagedCache, limits: Limits, most_tokens: int) -> None:
        self._cache, self._tiler = cache, cache.tiler
        self._tables = BlockTables(cache.device, limits.max_sequences, most_tokens, limits.block_size)
        tiles = 8 * (limits.max_step_tokens + limits.max_sequences + cache.tiler.spare_tiles)
        self.capacities = [limits.max_step_tokens, tiles, tiles, tiles]
        self.paddings = [-1, 0, 0, 0]  # A padding token has no slot, so it stores no KV.

    def arrays(self, plan: Plan, layout: Layout, may_shift: bool) -> list[Indices]:
        """It also brings the block tables up to date."""
        if self._cache.group.window:
            lists = [chunk.window_blocks or chunk.blocks for chunk in plan]
        else:
            lists = [chunk.blocks for chunk in plan]
        tables, slots = self._tables.begin_step(lists, layout.spans[:, 1], layout.positions)
        spans = np.column_stack([layout.spans, tables])
        if may_shift:
            spans[:, 2] += indices([len(chunk.spare_draws) for chunk in plan])
        return [slots, *self._tiler.cut(spans)]

    def lengths(self, bucket: Bucket) -> tuple[int, ...]:
        spare = self._tiler.spare_tiles
        prefill = bucket.prompts and bucket.tokens // self._tiler.prefill_tokens + bucket.prompts + spare
        return bucket.tokens, bucket.logit_rows + spare, bucket.tokens * bool(spare), prefill

    def after_shift(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        self._tables.find_slots(positions, staged[0])

    def begin_step(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        self._cache.begin_step(StepInputs._make([positions, *staged, self._tables.flat]))


class StateInputs:
    def __init__(self, cache: RecurrentCache, limits: Limits) -> None:
        self._cache, self._limits = cache, limits
        self.capacities = [limits.max_sequences * len(StateSpan._fields), limits.max_sequences]
        self.paddings = [0, 0]

    def arrays(self, plan: Plan, layout: Layout, may_shift: bool) -> list[Indices]:
        return [*state_spans(plan, layout.spans)]

    def lengths(self, bucket: Bucket) -> tuple[int, ...]:
        spans = min(bucket.tokens, bucket.logit_rows + bucket.prompts, self._limits.max_sequences)
        return spans, bucket.logit_rows * self._limits.speculates

    def after_shift(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        """Its kernels read the positions themselves."""

    def begin_step(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        self._cache.begin_step(positions, *staged)


class LoraInputs:
    def __init__(self, lora: Lora[Tensor], limits: Limits) -> None:
        self._lora, self._rows = lora, lora.kernels.tile_rows
        self.capacities = [self._most_tiles(limits.max_step_tokens) * (1 + self._rows)] * 2
        self.paddings = [-1, -1]

    def arrays(self, plan: Plan, layout: Layout, may_shift: bool) -> list[Indices]:
        return lora_tiles(plan, layout, self._rows)

    def lengths(self, bucket: Bucket) -> tuple[int, ...]:
        return tuple(self._most_tiles(rows) * bucket.has_lora for rows in (bucket.tokens, bucket.logit_rows))

    def after_shift(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        """No row changes its adapter."""

    def begin_step(self, positions: Tensor, staged: Sequence[Tensor]) -> None:
        self._lora.begin_step(*staged)

    def _most_tiles(self, rows: int) -> int:
        adapters = min(rows, self._lora.slots)
        return adapters + (rows - adapters) // self._rows
