"""A step's inputs on their way to the device, through memory that is allocated once."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvengine.device import Device

# Triton compiles again for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


class Staging:
    """Packs arrays of 32-bit values into one copy that the host does not wait for.

    Where an array lands depends only on the sizes of those before it, which is what lets a
    captured graph find its inputs.
    """

    def __init__(self, device: Device, dtype: torch.dtype, sizes: Sequence[int]) -> None:
        """`sizes` holds the largest size of each array."""
        capacity = sum(size + _ALIGNMENT for size in sizes)
        self._device, self._target = device, torch.zeros(capacity, dtype=dtype, device=device.torch)
        # Two, because the last step's copy may still be queued behind the step before it.
        self._sources = deque((device.host_buffer(capacity, dtype), device.mark()) for _ in range(2))

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        source, copied = self._sources.popleft()
        copied.synchronize()
        host, end, views = source.numpy(), 0, []
        for array in arrays:
            start = end + -end % _ALIGNMENT
            end = start + array.size
            host[start:end] = array.ravel()
            views.append(self._target[start:end].view(array.shape))
        self._target[:end].copy_(source[:end], non_blocking=True)
        self._sources.append((source, self._device.mark()))
        return views
