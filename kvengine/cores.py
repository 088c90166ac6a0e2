"""Lets the busy workers on a machine use the cores of the idle ones.

A thread count changes no bit of a result, so it can change between any two kernels.
"""

import math
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

BOARD_BYTES_PER_WORKER = 8
# A worker between two steps still counts as busy, or the others would grab its cores each time.
_LINGER_SECONDS = 0.01


class Cores:
    def __init__(self, total: int, board_descriptor: int | None = None, index: int = 0) -> None:
        """The board is a file that all the workers map. Without one, all `total` are this worker's."""
        self.total, self._index = total, 0 if board_descriptor is None else index
        board = (
            bytearray(BOARD_BYTES_PER_WORKER) if board_descriptor is None else mmap.mmap(board_descriptor, 0)
        )
        self._busy_until = memoryview(board).cast("d")

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy_until[self._index] = math.inf
        try:
            yield
        finally:
            self._busy_until[self._index] = time.monotonic() + _LINGER_SECONDS

    def available(self) -> int:
        """An even share among the workers that are busy now, this one included."""
        now = time.monotonic()
        others = sum(until > now for index, until in enumerate(self._busy_until) if index != self._index)
        return max(1, self.total // (others + 1))
