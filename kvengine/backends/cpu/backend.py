"""The engine's operations on NumPy arrays of float32. Weights and KV keep their own formats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.backends.cpu import attention, elementwise, kv_pages, matmul, sampling
from kvengine.backends.cpu.jit import compiled
from kvengine.backends.cpu.memory import Arena, lane_slots, lazy_zeros
from kvengine.backends.cpu.simd import LANES
from kvengine.batch import Batch, Indices
from kvengine.models.spec import ModelSpec
from kvengine.plan import Draw
from kvrelay.blocks import KvRegion

Floats = NDArray[np.float32]

_NO_NORMS = np.empty((0, 0), np.float32)
_NO_WINDOW = 1 << 40


def _vectors(count: int) -> int:
    return -(-count // LANES)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class PackedMatrix:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, arena: Arena, threads: int) -> None:
        self._outputs, inputs = weight.shape
        panels = _vectors(self._outputs)
        self._packed = arena.zeros((panels, inputs, LANES), weight.dtype)
        if padding := panels * LANES - self._outputs:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
        source, target = weight.view(panels, LANES, inputs), torch.from_numpy(self._packed).view(weight.dtype)
        for first in range(0, panels, 64):  # In pieces that stay in the cache.
            piece = source[first : first + 64, np.argsort(lane_slots(weight.dtype))]
            target[first : first + 64] = piece.transpose(1, 2)
        self._bias = np.zeros(panels * LANES, np.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias.float().numpy()
        self._threads = threads
        self._multiply = compiled(matmul.multiply, threaded=threads > 1, variant=_name(weight.dtype))
        self._look_up = compiled(matmul.look_up, threaded=False, variant=_name(weight.dtype))

    def multiply(self, x: Floats) -> Floats:
        out = np.empty((len(x), len(self._bias)), np.float32)
        self._multiply(x, self._packed, self._bias, out, self._threads)
        return out if len(self._bias) == self._outputs else out[:, : self._outputs].copy()

    def look_up(self, indices: Indices) -> Floats:
        out = np.empty((len(indices), self._packed.shape[1]), np.float32)
        self._look_up(indices, self._packed, out)
        return out


class PagedCache:
    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int, threads: int
    ) -> None:
        self._spec, self._block_size, self._threads = spec, block_size, threads
        self._pages_per_block = _vectors(block_size)
        half_page = LANES * LANES * _vectors(spec.head_size)
        shape = (spec.layers, num_blocks * self._pages_per_block, spec.kv_heads, 2, half_page)
        self._kv = lazy_zeros(shape, dtype)
        self._slots = lane_slots(dtype)
        self._frequencies = np.array(spec.rope_frequencies, np.float32)
        self._angles_of = compiled(kv_pages.rotary_angles, threaded=False)
        self._store = compiled(kv_pages.rotate_and_store, threaded=threads > 1, variant=_name(dtype))
        self._attend = compiled(attention.attend, threaded=threads > 1, variant=_name(dtype))
        self._copy = compiled(kv_pages.copy_tokens, threaded=False, variant=_name(dtype))

    def begin_step(self, batch: Batch) -> None:
        self._spans = batch.spans
        self._cells = self._cells_of(batch.token_blocks, batch.positions)
        self._angles = np.empty((len(batch.positions), self._spec.head_size), np.float32)
        self._angles_of(batch.positions, self._frequencies, self._spec.rope_scale, self._angles)
        block, page = np.divmod(
            np.arange(batch.block_tables.shape[1] * self._pages_per_block + 1), self._pages_per_block
        )
        self._page_starts = block * self._block_size + page * LANES
        self._pages = batch.block_tables.take(block[:-1], axis=1) * self._pages_per_block + page[:-1]

    def rotate_and_store(self, layer: int, qkv: Floats, head_norms: Floats | None) -> Floats:
        spec = self._spec
        queries = np.empty((spec.kv_heads, len(qkv), spec.heads // spec.kv_heads, spec.head_size), np.float32)
        norms = _NO_NORMS if head_norms is None else head_norms
        self._store(
            qkv, self._angles, norms, spec.norm_epsilon, self._cells, self._slots, self._kv[layer], queries
        )
        return queries

    def attend(self, layer: int, queries: Floats) -> Floats:
        spec = self._spec
        out = np.empty((queries.shape[1], spec.heads * spec.head_size), np.float32)
        window = spec.windows[layer] or _NO_WINDOW
        self._attend(
            queries, self._kv[layer], self._spans, self._pages, self._page_starts, window, out, self._threads
        )
        return out

    def read(self, blocks: Sequence[int], region: KvRegion) -> bytes:
        plain = np.empty(region.shape(self._spec.head_size), self._kv.dtype)
        self._copy_region(blocks, region, plain, into_pool=False)
        return plain.tobytes()

    def write(self, blocks: Sequence[int], region: KvRegion, data: bytes) -> None:
        # A bytearray, because Numba would compile the kernel again for read-only memory.
        plain = np.frombuffer(bytearray(data), self._kv.dtype).reshape(region.shape(self._spec.head_size))
        self._copy_region(blocks, region, plain, into_pool=True)

    def _copy_region(
        self, blocks: Sequence[int], region: KvRegion, plain: NDArray[Any], *, into_pool: bool
    ) -> None:
        positions = np.arange(region.tokens.start, region.tokens.stop)
        cells = self._cells_of(np.array(blocks)[positions // self._block_size], positions)
        layers = self._kv[region.layers.start : region.layers.stop]
        self._copy(layers, cells, self._slots, plain, region.heads.start, into_pool)

    def _cells_of(self, blocks: Indices, positions: Indices) -> Indices:
        return blocks * (self._pages_per_block * LANES) + positions % self._block_size


class CpuBackend:
    def __init__(self, threads: int = 1) -> None:
        self._threads, self._arena = threads, Arena()
        self._add_rms_norm = compiled(elementwise.add_rms_norm, threaded=threads > 1)
        self._silu_multiply = compiled(elementwise.silu_multiply, threaded=threads > 1)
        self._sample = compiled(sampling.sample, threaded=threads > 1)

    def array(self, values: torch.Tensor) -> Floats:
        return values.float().numpy().copy()

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
        return PackedMatrix(weight, bias, self._arena, self._threads)

    def block_bytes(self, spec: ModelSpec, dtype: torch.dtype, block_size: int) -> int:
        padded = _vectors(block_size) * _vectors(spec.head_size) * LANES * LANES
        return spec.layers * spec.kv_heads * 2 * padded * dtype.itemsize

    def cache(self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int) -> PagedCache:
        return PagedCache(spec, dtype, block_size, num_blocks, self._threads)

    def take_rows(self, x: Floats, rows: Indices) -> Floats:
        return x[rows]

    def add_rms_norm(self, residual: Floats, update: Floats | None, weight: Floats, epsilon: float) -> Floats:
        out = np.empty_like(residual)
        self._add_rms_norm(
            residual, np.zeros_like(residual) if update is None else update, weight, epsilon, out
        )
        return out

    def silu_multiply(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        self._silu_multiply(gate_up, out)
        return out

    def mask(self, logits: Floats, row: int, allowed: NDArray[np.bool_]) -> None:
        logits[row, ~allowed] = -np.inf

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        out = np.empty(len(draws), np.int64)
        self._sample(logits, np.array(draws, np.float64).reshape(-1, len(Draw._fields)), out)
        return list(out.tolist())
