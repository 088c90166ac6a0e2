"""Memory for weights and KV. It is aligned, reads as zeros, and costs nothing until it is written."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.backends.cpu.emit import BFLOAT16_LANE_SLOTS, LANES

# How `emit` tells the formats apart. The last two hold codes of weights.
_STORAGE = {
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.int8: np.int8,
    torch.float8_e4m3fn: np.uint8,
    torch.uint8: np.uint8,
    torch.uint16: np.uint16,
}
_SLAB_BYTES = 256 << 20
_CACHE_LINE = 64


def vectors(count: int) -> int:
    return -(-count // LANES)


def lane_slots(dtype: torch.dtype) -> NDArray[np.int64]:
    return np.array(BFLOAT16_LANE_SLOTS if dtype == torch.bfloat16 else range(LANES), np.int64)


def as_storage(values: torch.Tensor) -> NDArray[Any]:
    """The same memory, in the type by which kernels know its format."""
    return values.view(torch.uint8).numpy().view(_STORAGE[values.dtype])


def _map(size: int, advice: str) -> NDArray[np.uint8]:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> NDArray[Any]:
    """In small pages: with huge ones, the first block would cost 2 MB in every layer."""
    size = math.prod(shape) * dtype.itemsize
    return _map(max(1, size), "MADV_NOHUGEPAGE")[:size].view(_STORAGE[dtype]).reshape(shape)


def give_back(array: NDArray[Any]) -> None:
    """The pages of one from `lazy_zeros`. Its values are lost."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    memoryview(owner).obj.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


class Arena:
    """Cuts arrays from large mappings, so that small matrices stream from huge pages too."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._spare):
            self._spare = _map(max(size, _SLAB_BYTES), "MADV_HUGEPAGE")
        array = self._spare[:size].view(_STORAGE[dtype]).reshape(shape)
        self._spare = self._spare[size + -size % _CACHE_LINE :]
        return array
