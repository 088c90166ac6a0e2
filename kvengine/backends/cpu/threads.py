"""Keeps Numba's thread count at the worker's share of the cores."""

import numba

from kvengine.cores import Cores


class Threads:
    def __init__(self, cores: Cores) -> None:
        self.cores, self.several, self.count = cores, cores.total > 1, 1

    def update(self, *, force: bool = False) -> int:
        if self.several and ((count := self.cores.available()) != self.count or force):
            self.count = count
            numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        return self.count
