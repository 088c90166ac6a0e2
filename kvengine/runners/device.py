"""The runner for the Triton back end. No call waits for the device.

A token that is still being sampled is named by its row in the last step's output, and looked up
on the device. So a step can be launched before the last one's tokens have been read.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.cache import PagedCache, StepInputs
from kvengine.batch import Batch, Indices
from kvengine.models.decoder import Decoder
from kvengine.plan import GREEDY, Chunk, Draw, Plan, Sampled
from kvengine.runners.base import Pending, Runner, by_chunk, draws_of, edits_of, last_by_key
from kvengine.runners.logits import edited_rows, start_scoring, upload
from kvengine.runners.staging import Staging
from kvengine.scheduler import Limits
from kvengine.steering import Edit
from kvrelay.blocks import blocks_for


def bucket_sizes(most: int) -> list[int]:
    """The batch sizes that get a graph. Small batches are bound by the weights, so padding is free."""
    sizes = [1, 2, 4, 8, *(base << shift for shift in range(most.bit_length()) for base in (16, 24))]
    return [*(size for size in sizes if size < most), most]


class DeviceRunner(Runner[Tensor]):
    overlaps = True
    cache: PagedCache

    def __init__(
        self, backend: TritonBackend, model: Decoder[Tensor], kv_dtype: torch.dtype, limits: Limits
    ) -> None:
        self.cache = backend.cache(model.spec, kv_dtype, limits.block_size, limits.num_blocks)
        self._backend, self._model, self._limits, self._device = backend, model, limits, backend.device
        tokens, sequences = limits.max_step_tokens, limits.max_sequences
        # Sequences can share blocks, so together their tables may be longer than the pool.
        tables = sequences * (blocks_for(max(model.spec.max_positions, tokens), limits.block_size) + 1)
        self._inputs = Staging(self._device, torch.int32, [tokens] * 4 + [4 * tokens] * 2 + [tables])
        self._draws = Staging(self._device, torch.float32, [tokens * len(Draw._fields)] * 2)
        self._sampled = torch.zeros(tokens, dtype=torch.int32, device=self._device.torch)
        self._sampled_rows: dict[str, int] = {}  # As token ids: -1 is row 0, -2 row 1, and so on.
        self._last_tokens: Callable[[], dict[str, int]] = dict
        self._buckets = bucket_sizes(sequences)
        self._graphs: dict[int, Callable[[], None]] = {}
        self._graph_logits = torch.empty(
            sequences, model.spec.vocab_size, dtype=backend.dtype, device=self._device.torch
        )

    def forward(self, plan: Plan) -> Tensor:
        batch = Batch.of(plan, self._limits.block_size, self._sampled_rows)
        with self._device.current():
            if self._graphs and len(batch.token_ids) == len(plan) and all(chunk.draws for chunk in plan):
                size = self._buckets[bisect_left(self._buckets, len(plan))]
                self._stage(batch, size - len(plan))
                self._graphs[size]()
                return self._graph_logits[: len(plan)]
            return self._compute(self._stage(batch, 0))

    def sample(self, plan: Plan, logits: Tensor) -> Pending:
        draws = np.array(draws_of(plan)).reshape(-1, len(Draw._fields))
        self._sampled_rows = last_by_key(plan, list(range(-1, -1 - len(draws), -1)))
        edits, rejections = edits_of(plan, self._last_tokens)
        with self._device.current():
            drawn = self._draw(logits, draws, edits)
            tokens = drawn.to("cpu", non_blocking=True, copy=True)
            scores = start_scoring(plan, logits, drawn, self._device)
            done = self._device.mark()

        def read_tokens() -> list[int]:
            done.synchronize()
            return tokens.tolist()

        self._last_tokens = cache(lambda: last_by_key(plan, read_tokens()))
        return lambda: Sampled(by_chunk(plan, read_tokens()), scores(), rejections)

    def warm_up(self) -> None:
        """Also captures a graph for each bucket, largest first so that the others reuse its memory."""
        super().warm_up()
        with self._device.current():
            # Edited rows are float32, which is another variant of the kernel.
            draws = torch.zeros(1, len(Draw._fields), device=self._device.torch)
            self._backend.sample(torch.zeros_like(self._graph_logits[:1].float()), draws, self._sampled)
            for size in reversed(self._buckets):
                one = Batch.of([Chunk("capture", 0, [0], [0], (GREEDY,))], self._limits.block_size, {})
                self._graphs[size] = self._device.capture(
                    partial(self._compute_bucket, self._stage(one, size - 1))
                )

    def _draw(self, logits: Tensor, draws: NDArray[np.float64], edits: dict[int, Edit]) -> Tensor:
        """Edited rows get a launch of their own, so that no row's result depends on its neighbours."""
        rows = list(edits)
        edited_draws = draws[rows]
        draws[rows] = GREEDY  # The cheapest, as these results are replaced.
        staged, staged_edited = self._draws.upload(draws, edited_draws)
        self._backend.sample(logits[: len(draws)], staged, self._sampled)
        if edits:
            tokens = torch.empty_like(self._sampled[: len(rows)])
            self._backend.sample(edited_rows(logits, edits, self._device), staged_edited, tokens)
            self._sampled[upload(self._device, rows)] = tokens
        return self._sampled[: len(draws)]

    def _stage(self, batch: Batch, padding: int) -> StepInputs:
        """A padding row stores no KV and has an empty attention tile."""

        def padded(values: Indices, fill: int = 0) -> Indices:
            return (
                np.concatenate([values, np.full((padding, *values.shape[1:]), fill)]) if padding else values
            )

        decode_tiles, prefill_tiles = self.cache.tiles(batch)
        slots = padded(batch.slots(self._limits.block_size), -1)
        per_row = padded(batch.token_ids), padded(batch.positions), slots, padded(batch.logit_rows)
        # The tables vary in size within a bucket, so they come last.
        return StepInputs(
            *self._inputs.upload(*per_row, padded(decode_tiles), prefill_tiles, batch.block_tables)
        )

    def _compute(self, inputs: StepInputs) -> Tensor:
        named = inputs.token_ids
        token_ids = torch.where(named < 0, self._sampled.index_select(0, (-1 - named).clamp(min=0)), named)
        self.cache.begin_step(inputs)
        return self._model.forward(token_ids, inputs.logit_rows, self.cache)

    def _compute_bucket(self, inputs: StepInputs) -> None:
        self._graph_logits[: len(inputs.token_ids)] = self._compute(inputs)
