"""Threads for work on tensors beside the steps."""

from concurrent.futures import ThreadPoolExecutor

import torch


def background_threads(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, _stay_on_one_core)


def _stay_on_one_core() -> None:
    """A second OpenMP team would make the steps' own team sleep between kernels."""
    torch.get_num_threads()  # A thread's first use of torch would undo the next line.
    torch.set_num_threads(1)
