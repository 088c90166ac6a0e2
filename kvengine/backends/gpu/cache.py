"""The KV pool on a GPU, and how each step's attention is cut into programs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvengine.backends.gpu import attention, kv_blocks
from kvengine.backends.gpu.launch import launch
from kvengine.batch import Batch, Indices, slots_of
from kvengine.device import Device, Mark
from kvengine.models.spec import ModelSpec
from kvrelay.blocks import KvRegion

_NO_WINDOW = 1 << 30
_MAX_SPLITS = 32
# Enough programs per processor that some compute while others wait for memory.
_PROGRAMS_PER_PROCESSOR = 4
_COPY_TOKENS = 32


class StepInputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    block_tables: Tensor


class _Tiling(NamedTuple):
    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


def _tilings(group: int, row_bytes: int, deterministic: bool) -> tuple[_Tiling, _Tiling]:
    """For decode and for prefill. They fit the 99 KiB of shared memory that every supported GPU has."""
    shrink = max(1, row_bytes // 256)
    least, keys = max(16, next_power_of_2(group)), max(16, 64 // shrink)
    if deterministic:  # One compiled kernel for both, so that both round alike.
        return (_Tiling(max(least, 64 // shrink), keys, 4, 2),) * 2
    return _Tiling(least, keys, 4, 3), _Tiling(max(least, 128 // shrink), keys, 8, 2)


class PagedCache:
    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        block_size: int,
        num_blocks: int,
        device: Device,
        *,
        widest: torch.dtype,
        deterministic: bool,
    ) -> None:
        self.device, self.geometry = device, spec.kv_geometry(dtype)
        self._spec, self._block_size, self._deterministic = spec, block_size, deterministic
        shape = (spec.layers, num_blocks, 2, spec.kv_heads, block_size, spec.head_size)
        self._kv = torch.empty(shape, dtype=dtype, device=device.torch)
        self._layers = self._kv.unbind()
        self._frequencies = torch.tensor(spec.rope_frequencies, device=device.torch)
        self._move_stream = device.new_stream(urgency=2)  # Steps wait for it, so it must not be NCCL's.
        padded = max(16, next_power_of_2(spec.head_size))
        self._shape = {
            "KV_HEADS": spec.kv_heads,
            "SIZE": spec.head_size,
            "BLOCK_SIZE": block_size,
            "PADDED_SIZE": padded,
        }
        self._group = spec.heads // spec.kv_heads
        self._decode, self._prefill = _tilings(self._group, padded * widest.itemsize, deterministic)

    def tiles(self, batch: Batch) -> tuple[Indices, Indices]:
        """The attention tiles of sequences with one token, and those of the rest."""
        tables = np.arange(len(batch.spans)) * batch.block_tables.shape[1]
        spans, single = np.column_stack([batch.spans, tables]), batch.spans[:, 1] == 1
        most = self._prefill.ROWS // self._group
        prefill = [
            (row + done, min(most, count - done), position + done, table)
            for row, count, position, table in spans[~single].tolist()
            for done in range(0, count, most)
        ]
        prefill.sort(key=lambda tile: -tile[2])  # The longest first, so that all end together.
        return spans[single], np.array(prefill, np.int64).reshape(-1, 4)

    def begin_step(self, inputs: StepInputs) -> None:
        angles, scale = inputs.positions[:, None] * self._frequencies, self._spec.rope_scale
        self._inputs, self._cosines, self._sines = inputs, angles.cos() * scale, angles.sin() * scale

    def rotate_and_store(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> Tensor:
        spec, norms = self._spec, (None, None) if head_norms is None else head_norms.unbind()
        launch(
            kv_blocks.rotate_and_store, (len(qkv),),
            qkv, self._cosines, self._sines, self._inputs.slots, *norms, self._layers[layer],
            spec.norm_epsilon, HEADS=spec.heads, PADDED_HEADS=next_power_of_2(spec.heads),
            PADDED_KV_HEADS=next_power_of_2(spec.kv_heads), **self._shape,
        )  # fmt: skip
        return qkv

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        spec, decode_tiles = self._spec, self._inputs.decode_tiles
        out = queries.new_empty(len(queries), spec.heads * spec.head_size)
        self._attend_tiles(layer, queries, out, self._inputs.prefill_tiles, self._prefill, 1)
        # From the batch size alone, since a graph's grid cannot follow the contexts' lengths.
        wanted = _PROGRAMS_PER_PROCESSOR * self.device.processors // max(1, len(decode_tiles) * spec.kv_heads)
        splits = 1 if self._deterministic else max(1, min(wanted, _MAX_SPLITS))
        self._attend_tiles(layer, queries, out, decode_tiles, self._decode, splits)
        return out

    def gather(self, blocks: Sequence[int], region: KvRegion, out: Tensor) -> Mark:
        with self.device.on(self._move_stream):
            plain = (
                out
                if out.device.type == self._kv.device.type
                else torch.empty_like(out, device=self._kv.device)
            )
            self._copy(blocks, region, plain, into_pool=False)
            if plain is not out:
                out.copy_(plain, non_blocking=True)
            return self.device.mark()

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: Tensor) -> Mark:
        with self.device.on(self._move_stream):
            self._copy(blocks, region, self.device.upload(data), into_pool=True)
            done = self.device.mark()
        # If the move is cancelled, this write must not land on the blocks' next holder.
        self.device.run_steps_after(self._move_stream)
        return done

    def _attend_tiles(
        self, layer: int, qkv: Tensor, out: Tensor, tiles: Tensor, tiling: _Tiling, splits: int
    ) -> None:
        spec, parts, weights = self._spec, None, None
        if splits > 1:
            parts = qkv.new_empty(len(tiles), spec.heads, splits, spec.head_size, dtype=torch.float32)
            weights = parts.new_empty(parts.shape[:3])
        window, scale = (
            min(spec.windows[layer] or _NO_WINDOW, _NO_WINDOW),
            math.log2(math.e) / spec.head_size**0.5,
        )
        launch(
            attention.attend, (len(tiles), spec.kv_heads, splits),
            qkv, self._layers[layer], tiles, self._inputs.block_tables, out, parts, weights, window, scale,
            HEADS=spec.heads, **self._shape, **tiling._asdict(),
        )  # fmt: skip
        if splits > 1:
            launch(
                attention.merge_splits, (len(tiles), spec.heads), parts, weights, tiles, out, splits,
                HEADS=spec.heads, SIZE=spec.head_size, PADDED_SIZE=self._shape["PADDED_SIZE"],
                MAX_SPLITS=_MAX_SPLITS,
            )  # fmt: skip

    def _copy(self, blocks: Sequence[int], region: KvRegion, data: Tensor, *, into_pool: bool) -> None:
        slots = self.device.upload(torch.from_numpy(slots_of(blocks, region.tokens, self._block_size)))
        plain = data.view(self._kv.dtype).view(region.shape(self._spec.head_size))
        launch(
            kv_blocks.copy_tokens,
            (cdiv(len(slots), _COPY_TOKENS), len(region.heads), 2 * len(region.layers)),
            self._kv, slots, plain, self._kv.stride(0), region.layers.start, region.heads.start, len(slots),
            TOKENS=_COPY_TOKENS, INTO_POOL=into_pool, **self._shape,
        )  # fmt: skip
