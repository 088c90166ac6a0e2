"""The runner for the Triton back end. No call waits for the device.

Block tables stay on the device, and so do the tokens that a step leaves for the next. So a step can be
launched before the last one's tokens have been read, in a time that does not depend on its contexts.
"""

import struct
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from operator import le
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.recurrent_cache import RecurrentCache
from kvengine.batch import Indices, Layout, draft_spans, indices, runs
from kvengine.cache.limits import Limits
from kvengine.models.decoder import Model
from kvengine.models.ops import KvStore
from kvengine.plan import GREEDY, NO_SLOT, Chunk, Draw, Plan, Sampled, tokens_by_key
from kvengine.runners.base import Pending, Runner
from kvengine.runners.buckets import buckets, eager_sizes
from kvengine.runners.edits import Edits
from kvengine.runners.group_inputs import GroupInputs, LoraInputs, PagedInputs, StateInputs
from kvengine.runners.logits import Scoring, edited_rows, upload
from kvengine.runners.staging import Staging
from kvengine.runners.unread import UnreadTokens
from kvengine.sampling.masks import mask_words
from kvrelay.blocks import blocks_for

_pack_draw = struct.Struct(f"{len(Draw._fields)}d").pack  # Faster than numpy's own conversions.


class DeviceRunner(Runner[Tensor]):
    overlaps = True

    def __init__(
        self,
        backend: TritonBackend,
        model: Model[Tensor],
        kv_dtype: torch.dtype,
        limits: Limits,
        shared: KvStore | None = None,
    ) -> None:
        super().__init__(backend, model, kv_dtype, limits, shared)
        self._backend, self._model, self._device = backend, model, backend.device
        tokens, sequences = limits.max_step_tokens, limits.max_sequences
        self._groups: list[GroupInputs] = [
            StateInputs(one, limits)
            if isinstance(one, RecurrentCache)
            else PagedInputs(one, limits, max(model.spec.max_positions, tokens))
            for one in self.caches
        ]
        if model.lora:
            self._groups.append(LoraInputs(model.lora, limits))
        # Token ids, positions and logit rows, and then each group's arrays.
        self._inputs = Staging(
            self._device,
            torch.int32,
            [tokens] * 3 + [size for one in self._groups for size in one.capacities],
        )
        paddings = [padding for one in self._groups for padding in one.paddings]
        self._paddings = {index: padding for index, padding in enumerate(paddings, 3) if padding}
        edges = pairwise(accumulate([len(one.paddings) for one in self._groups], initial=3))
        self._parts = [(group, slice(*own)) for group, own in zip(self._groups, edges, strict=True)]
        # Spare draws are as many as the draft tokens of the step before.
        self._draws = Staging(self._device, torch.float32, [2 * tokens * len(Draw._fields)])
        self._staged_draws: tuple[list[Draw], Tensor] | None = None
        self._unread = UnreadTokens(self._device, model.group, limits)
        self._sampled = self._unread.sampled
        self._last_tokens: Callable[[], dict[str, list[int]]] = dict
        self._draft_ids: Callable[[], list[int]] = list
        self._graphs: dict[tuple[int, ...], Callable[[], None]] = {}  # By the lengths of their inputs.
        self._graph_logits = torch.empty(
            sequences, model.spec.vocab_size, dtype=backend.dtype, device=self._device.torch
        )

    def forward(self, plan: Plan) -> Tensor:
        with self._device.current():
            arrays = self._arrays(plan)
            needs = tuple(map(len, arrays))
            bucket = next((one for one in self._graphs if all(map(le, needs, one))), None)
            inputs = self._inputs.upload(arrays, bucket or needs, self._paddings)
            self._draft_ids = self._unread.place_drafts(plan)
            if self._hidden_states:
                self._hidden_states.begin_step(plan)
            if _may_shift(plan):
                self._unread.shift_positions(plan, *inputs[:2])
                for group, own in self._parts:
                    group.after_shift(inputs[1], inputs[own])
            if not bucket:
                return self._compute(inputs)
            with self._model.group.replaying():
                self._graphs[bucket]()
            return self._graph_logits[: needs[2]]

    def sample(self, plan: Plan, logits: Tensor) -> Pending:
        with self._device.current():
            draws, scoring = self._stage_draws(plan), Scoring(plan, logits, self._device)
            edits = Edits(plan, self._device, self._last_tokens, self._draft_ids)
            self._draw(logits, draws, edits, scoring)
            scoring.take_drawn(self._sampled[: len(draws)])
            tokens = cache(
                self._unread.end_step(plan, edits.checked_drafts, partial(self._accept_drafts, plan))
            )
            if self._hidden_states:
                self._hidden_states.end_step(self._unread.accepted(plan))
        self._last_tokens, rejections = cache(lambda: tokens_by_key(plan, tokens())), edits.rejections
        return lambda: Sampled(tokens(), scoring.read(), rejections)

    def settled(self, plan: Plan) -> Plan:
        return plan

    def draft(self, steps: list[Plan], plan: Plan, target: Self, last_id: int) -> Plan:
        with self._device.current():
            self._unread.take_over(target._unread, last_id)
            for depth, step in enumerate(steps):
                self.launch(step)
                target._unread.take_drafts(plan, depth, self._sampled, last_id)
        return plan

    def warm_up(self) -> None:
        """Also captures a graph for each bucket, largest first so that the others reuse its memory."""
        super().warm_up()
        with self._device.current():
            # Edited rows are float32, which is another variant of the kernel.
            draws = torch.zeros(1, len(Draw._fields), device=self._device.torch)
            self._backend.sample(torch.zeros_like(self._graph_logits[:1].float()), draws, self._sampled)
            masks = self._sampled.new_zeros(1, mask_words(self._graph_logits.shape[1]))
            self._backend.apply_masks(self._graph_logits, upload(self._device, [0]), masks)
            if self.limits.has_state and self.limits.speculates:
                self._accept_drafts(
                    [Chunk("warm-up", 0, [0, 0], [0], (), num_drafts=1)], torch.ones_like(self._sampled[:1])
                )
            for tokens in eager_sizes(self.limits):  # Each size has its own choice of kernels.
                blocks = [0] * blocks_for(tokens, self.limits.block_size)
                for slot in (NO_SLOT, 0)[: 1 + bool(self.lora and self.lora.limits.covers_experts)]:
                    self.forward([Chunk("warm-up", 0, [0] * tokens, blocks, (GREEDY,), lora_slot=slot)])
            one = self._arrays([Chunk("capture", 0, [0], [0], (GREEDY,))])
            self._graphs = dict.fromkeys(self.graph_sizes(), lambda: None)
            for bucket in sorted(self._graphs, reverse=True):
                self._graphs[bucket] = self._device.capture(
                    partial(self._compute_bucket, self._inputs.upload(one, bucket, self._paddings))
                )

    def before_sleep(self) -> None:
        self._graphs = {}

    def after_waking(self) -> None:
        self.warm_up()

    def graph_sizes(self) -> list[tuple[int, ...]]:
        return [
            (
                one.tokens,
                one.tokens,
                one.logit_rows,
                *(size for group in self._groups for size in group.lengths(one)),
            )
            for plain in buckets(self.limits)
            for one in [plain, plain._replace(has_lora=True)][: 1 + bool(self.lora)]
        ]

    def _accept_drafts(self, plan: Plan, accepted: Tensor) -> None:
        spans = upload(self._device, draft_spans(plan).astype(np.int32))
        spans[:, 1:3] = accepted[:, None]
        self.caches[1].accept_drafts(spans)

    def _stage_draws(self, plan: Plan) -> Tensor:
        """A row for each draw. Those of the step before stay if they are the same, as greedy ones are."""
        draws = [draw for chunk in plan for draw in chunk.draws + chunk.spare_draws]
        if not self._staged_draws or draws != self._staged_draws[0]:
            values = np.frombuffer(b"".join(starmap(_pack_draw, draws)))
            self._staged_draws = (
                draws,
                self._draws.upload([values.reshape(-1, len(Draw._fields))], [len(draws)])[0],
            )
        staged = self._staged_draws[1]
        if not _may_shift(plan):
            return staged
        counts, spare = (
            indices([len(one.draws) for one in plan]),
            indices([len(one.spare_draws) for one in plan]),
        )
        unmoved = runs((counts + spare).cumsum() - counts - spare, counts)
        return staged[upload(self._device, unmoved) + self._unread.shifts(plan, counts)]

    def _draw(self, logits: Tensor, draws: Tensor, edits: Edits, scoring: Scoring) -> None:
        """Edited rows get a launch of their own, so that no row's result depends on its neighbours."""
        backend, device = self._backend, self._device
        if edits.masked_rows:
            masks = edits.masks.to(device.torch, non_blocking=True)
            backend.apply_masks(logits, upload(device, indices(edits.masked_rows)), masks)
        drawing, every_row = logits[: len(draws)], range(len(draws))
        if not edits.by_row:
            scoring.take_processed(every_row, drawing, backend.sample(drawing, draws, self._sampled))
            return
        rows = upload(device, list(edits.by_row))
        # Zeros make a draw greedy, which is the cheapest for results that are replaced.
        scoring.take_processed(
            every_row, drawing, backend.sample(drawing, draws.index_fill(0, rows, 0), self._sampled)
        )
        tokens, edited = (
            torch.empty_like(self._sampled[: len(rows)]),
            edited_rows(logits, edits.by_row, device),
        )
        scoring.take_processed(edits.by_row, edited, backend.sample(edited, draws[rows], tokens))
        self._sampled[rows] = tokens

    def _arrays(self, plan: Plan) -> list[Indices]:
        layout, may_shift = Layout.of(plan, self._unread.token_ids(plan)), _may_shift(plan)
        arrays = [layout.token_ids, layout.positions, layout.logit_rows]
        for group in self._groups:
            arrays += group.arrays(plan, layout, may_shift)
        return arrays

    def _compute(self, inputs: list[Tensor]) -> Tensor:
        token_ids, positions, logit_rows = inputs[:3]
        for group, own in self._parts:
            group.begin_step(positions, inputs[own])
        return self._model.forward(
            self._unread.look_up(token_ids), logit_rows, self.caches, self._hidden_states
        )

    def _compute_bucket(self, inputs: list[Tensor]) -> None:
        self._graph_logits[: len(inputs[2])] = self._compute(inputs)


def _may_shift(plan: Plan) -> bool:
    return bool([chunk for chunk in plan if chunk.spare_draws])
