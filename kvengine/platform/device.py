"""A GPU, or the CPU standing in for one: there, streams and events do nothing and a graph is a call."""

import gc
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class Mark:
    """A point in the current stream of work. Any thread may wait for it."""

    def __init__(self, device: "Device", event: Any) -> None:
        self._device, self._event = device, event
        event.record()

    def query(self) -> bool:
        """Whether the work before it is done."""
        with self._device.current():
            return bool(self._event.query())

    def synchronize(self) -> None:
        with self._device.current():
            self._event.synchronize()


class Device:
    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.is_gpu = self.has_own_memory = self.torch.type == "cuda"
        self._api: Any = torch.cuda if self.is_gpu else torch.cpu

    @cached_property
    def processors(self) -> int:
        """How many programs run at once. The CPU pretends, so that it splits work as a GPU would."""
        return int(self._api.get_device_properties(self.torch).multi_processor_count) if self.is_gpu else 4

    @cached_property
    def capability(self) -> tuple[int, int]:
        """The CPU pretends to be a Hopper."""
        return torch.cuda.get_device_capability(self.torch) if self.is_gpu else (9, 0)

    @cached_property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may use."""
        if not self.is_gpu:
            return 99 << 10
        return int(self._api.get_device_properties(self.torch).shared_memory_per_block_optin)

    def current(self) -> AbstractContextManager[Any]:
        """Kernels go to the calling thread's current device, so each thread must enter this."""
        return torch.cuda.device(self.torch) if self.is_gpu else nullcontext()

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that the device can copy to and from while the host goes on."""
        return torch.zeros(size, dtype=dtype, pin_memory=self.is_gpu)

    def shared_buffer(self, size: int) -> Tensor:
        """Bytes on the device that any stream may use at once. Synchronise before dropping them."""
        buffer = torch.empty(size, dtype=torch.uint8, device=self.torch)
        if self.is_gpu:  # torch hands out memory that a step in flight may still be using.
            torch.cuda.current_stream(self.torch).synchronize()
        return buffer

    def upload(self, values: Tensor) -> Tensor:
        """Does not wait, and `values` may be changed at once."""
        if values.device.type == self.torch.type:
            return values
        return torch.empty_like(values, pin_memory=True).copy_(values).to(self.torch, non_blocking=True)

    def mark(self) -> Mark:
        return Mark(self, self._api.Event())

    def new_stream(self, urgency: int) -> Any:
        """Steps have urgency 0. torch reuses streams of one urgency, but never across two."""
        return self._api.Stream(self.torch, priority=-urgency) if self.is_gpu else self._api.Stream()

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        with self.current(), self._api.stream(stream):
            yield

    def run_steps_after(self, stream: Any) -> None:
        """Steps launched from now on start after what `stream` holds now."""
        self._api.current_stream(self.torch).wait_stream(stream)

    @contextmanager
    def without_split_k(self) -> Iterator[None]:
        """Has torch multiply by cuBLASLt, with each sum in one piece."""
        cuda: Any = torch.backends.cuda
        names = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"
        library, allowed = cuda.preferred_blas_library(), [getattr(cuda.matmul, name) for name in names]
        try:
            cuda.preferred_blas_library("cublaslt")
            for name in names:
                setattr(cuda.matmul, name, (False, False))
            yield
        finally:
            cuda.preferred_blas_library(library)
            for name, value in zip(names, allowed, strict=True):
                setattr(cuda.matmul, name, value)

    def synchronize(self) -> None:
        self._api.synchronize(self.torch)

    def give_back_memory(self) -> None:
        """To other programs. Drop every captured graph first."""
        vars(self).pop("_graph_pool", None)  # torch cannot reuse one whose graphs have all been dropped.
        if self.is_gpu:
            torch.cuda.empty_cache()

    def free_and_total_bytes(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.torch)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The most that this process holds on the GPU during `work`."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch)
        work()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved(self.torch)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a call that repeats `work` on the same memory, with one launch."""
        return self._graph(work, self._graph_pool) if self.is_gpu else work

    def seconds(self, work: Callable[[], object]) -> float:
        """As in a step: replayed from a graph, with none of its data in the L2 cache."""
        if not self.is_gpu:
            return timeit.timeit(work, number=1)
        from triton.testing import do_bench

        # In a pool of its own: torch cannot reuse one whose graphs have all been dropped.
        return float(do_bench(self._graph(work, None), warmup=1, rep=4, return_mode="median")) / 1e3

    def _graph(self, work: Callable[[], object], pool: Any) -> Callable[[], None]:
        work()  # Compiling, tuning and cuBLAS's set-up cannot happen inside a capture.
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Collecting an old graph would break the capture.
        try:
            with (
                self.on(torch.cuda.current_stream(self.torch)),  # A failed capture does not switch back.
                # In another mode, NCCL's own threads would break it.
                torch.cuda.graph(graph, pool, self._capture_stream, "thread_local"),
            ):
                work()
        finally:
            gc.enable()
        return graph.replay

    @cached_property
    def _graph_pool(self) -> Any:
        return self._api.graph_pool_handle()

    @cached_property
    def _capture_stream(self) -> Any:
        return self._api.Stream(self.torch)


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """On the current stream. On the host, torch would start an OpenMP team, which slows the step's own."""
    if target.is_cpu and source.is_cpu:
        target.numpy()[...] = source.numpy()
    else:
        target.copy_(source, non_blocking=True)


CPU = Device("cpu")
