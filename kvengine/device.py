"""A GPU, or the CPU standing in for one: there, streams and events do nothing and a graph is a call."""

import gc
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

    def synchronize(self) -> None:
        self._api.synchronize(self.torch)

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
        if not self.is_gpu:
            return work
        work()  # Compiling and cuBLAS's set-up cannot happen inside a capture.
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Collecting an old graph would break the capture.
        try:
            # In another mode, NCCL's own threads would break it.
            with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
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


CPU = Device("cpu")
