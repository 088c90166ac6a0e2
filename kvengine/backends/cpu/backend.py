"""The engine's operations on NumPy arrays of float32. Weights and KV keep their own formats."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from kvengine.backends.cpu import elementwise, sampling
from kvengine.backends.cpu.caches import LatentCache, PagedCache, RecurrentCache
from kvengine.backends.cpu.calls import writer
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.launcher import NO_ROWS, Array, Launcher
from kvengine.backends.cpu.lora import PackedLora
from kvengine.backends.cpu.memory import Arena, give_back, vectors
from kvengine.backends.cpu.packed import (
    PackedHeadMatrices,
    PackedMatrix,
    PackedMixture,
    take_columns,
    take_rows,
)
from kvengine.batch import Batch, Indices
from kvengine.models.ops import NO_EXTRAS, Backend, ExpertExtras, ExpertWeights
from kvengine.models.parts import Activation, Attention, Experts, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.plan import Draw
from kvengine.platform.cores import Cores
from kvengine.quantization.matrices import Weight


class CpuBackend(Backend[Array]):
    def __init__(self, cores: Cores | None = None) -> None:
        self._launcher, self._arena = Launcher(cores or Cores(1)), Arena()
        self._pools: list[Array] = []

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self._launcher.cores.busy():
            self._launcher.recount(force=True)  # Numba keeps a count for each calling thread.
            yield

    def replaying(self, step: Callable[[Batch], Array]) -> Callable[[Batch], Array]:
        return self._launcher.replaying(step)

    def array(self, values: torch.Tensor) -> Array:
        return values.float().numpy().copy()

    def view(self, values: torch.Tensor) -> Array:
        return values.numpy()

    def indices(self, values: Indices) -> Array:
        return values

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        matrix = PackedMatrix(weight, self._arena, self._launcher)
        matrix.put(weight, bias)
        return matrix

    def mixture(
        self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras = NO_EXTRAS
    ) -> PackedMixture:
        return PackedMixture(experts, weights, extras, self._arena, self._launcher, self.activate)

    def head_matrices(self, weights: torch.Tensor) -> PackedHeadMatrices:
        return PackedHeadMatrices(weights, self._arena, self._launcher)

    def lora_kernels(self, values: torch.Tensor, table: torch.Tensor) -> PackedLora:
        return PackedLora(values, table, self._launcher)

    def lora_values(self, slots: int, capacity: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(self._arena.zeros((slots, capacity), dtype)).view(dtype)

    def block_bytes(self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int) -> int:
        if not isinstance(group.mixer, Attention):
            return super().block_bytes(group, dtype, block_size)
        padded = replace(group.geometry(dtype), head_size=vectors(group.mixer.head_size) * LANES)
        return padded.token_bytes * vectors(block_size) * LANES

    def cache(
        self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int, num_blocks: int, drafts: int = 0
    ) -> PagedCache | LatentCache | RecurrentCache:
        if isinstance(group.mixer, Recurrent):
            return RecurrentCache(group, num_blocks, drafts, self._launcher)
        kind = PagedCache if isinstance(group.mixer, Attention) else LatentCache
        cache = kind(group, dtype, block_size, num_blocks, self._launcher)
        self._pools += cache.memory
        return cache

    def sleep(self) -> None:
        for pool in self._pools:
            give_back(pool)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return take_rows(self._launcher, x, rows)

    def take_columns(self, x: Array, columns: Array) -> Array:
        return take_columns(self._launcher, x, columns)

    def join_columns(self, left: Array, right: Array) -> Array:
        out = self._launcher.empty(len(left), left.shape[1] + right.shape[1])
        self._launcher.call(writer(elementwise.copy_rows), left, out, 0)
        self._launcher.call(writer(elementwise.copy_rows), right, out, left.shape[1])
        return out

    def copy_rows(self, target: Array, source: Array) -> None:
        self._launcher.call(writer(elementwise.copy_rows), source, target, 0)

    def add_rms_norm(self, residual: Array, update: Array | None, weight: Array, epsilon: float) -> Array:
        out, update = self._launcher.empty(*residual.shape), NO_ROWS if update is None else update
        self._launcher.call(writer(elementwise.add_rms_norm), residual, update, weight, epsilon, out)
        return out

    def add(self, total: Array, term: Array | None, factor: float = 1.0) -> None:
        self._launcher.call(writer(elementwise.add), total, NO_ROWS if term is None else term, factor)

    def gate(self, values: Array, gates: Array, activation: Activation) -> Array:
        out, is_shared = self._launcher.empty(*values.shape), gates.shape[1] < values.shape[1]
        self._launcher.call(
            writer(elementwise.gate), *_flat(values), *_flat(gates), is_shared, tuple(activation), out
        )
        return out

    def soft_cap(self, logits: Array, cap: float) -> None:
        self._launcher.call(writer(elementwise.soft_cap), logits.reshape(-1), float(cap))

    def sum_squares(self, x: Array, widths: tuple[int, int]) -> Array:
        out = self._launcher.empty(len(x), 2)
        self._launcher.call(writer(elementwise.sum_squares), x, widths, out)
        return out

    def normalise(
        self, x: Array, squares: Array, widths: tuple[int, int], ranks: int, weights: Array, epsilon: float
    ) -> None:
        self._launcher.call(writer(elementwise.normalise), x, squares, widths, ranks, weights, epsilon)

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> tuple[list[int], torch.Tensor]:
        out, cutoffs = np.empty(len(draws), np.int64), np.empty(len(draws), np.float32)
        table = np.array(draws, np.float64).reshape(-1, len(Draw._fields))
        self._launcher.call(writer(sampling.sample), logits.numpy(), table, out, cutoffs)
        return out.tolist(), torch.from_numpy(cutoffs)


def _flat(rows: Array) -> tuple[Array, int]:
    """Its memory from the first value on, and the stride of its rows. Kernels take only contiguous arrays."""
    stride = rows.strides[0] // rows.itemsize
    return as_strided(rows, (min(1, len(rows)),), (rows.itemsize,)), stride
