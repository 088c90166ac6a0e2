"""A rank's staging memory, whose size does not depend on its peers. `kvengine.cache.sizing` counts it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvengine.cache.sizing import GPU_SLOT_BYTES, HOST_SLOT_BYTES, STAGING_SLOTS
from kvengine.platform.device import Device
from kvrelay.v1 import transfer_pb2 as pb
from kvtransfer.shared_file import SharedFile
from kvtransfer.slots import Slots


class Arena:
    """Each part is allocated at its first use, and kept.

    Sending and receiving have separate slots. A sent piece waits for the peer's receiving slots, and those
    wait for no slot, so transfers in opposite directions cannot deadlock.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.parts: dict[str, Slots] = {}

    @property
    def size(self) -> int:
        """The bytes allocated so far."""
        return sum(len(slots.memory) for slots in self.parts.values())

    def for_sending(self, *, on_gpu: bool) -> Slots:
        return self._on_gpu("sending") if on_gpu else self._on_host("sending")

    def for_receiving(self, *, on_gpu: bool) -> Slots:
        return self._on_gpu("receiving") if on_gpu else self._on_host("receiving")

    def for_sharing(self) -> Slots:
        """Sending slots in `file`."""
        return self._part("sharing", lambda: self.file.memory)

    @cached_property
    def file(self) -> SharedFile:
        return SharedFile(STAGING_SLOTS * HOST_SLOT_BYTES)

    @cached_property
    def cuda_memory(self) -> pb.CudaMemory:
        """Of the GPU's sending slots. Exported once, since torch keeps a record of each export."""
        memory = self.for_sending(on_gpu=True).memory
        storage: Any = memory.untyped_storage()
        with self._device.current():
            _, handle, _, offset, counter, counter_offset, event, _ = storage._share_cuda_()
        return pb.CudaMemory(
            handle=handle,
            offset_bytes=offset,
            counter_file=counter,
            counter_offset=counter_offset,
            event_handle=event,
            size_bytes=len(memory),
        )

    def _on_gpu(self, use: str) -> Slots:
        return self._part(f"GPU {use}", lambda: self._device.shared_buffer(STAGING_SLOTS * GPU_SLOT_BYTES))

    def _on_host(self, use: str) -> Slots:
        return self._part(use, lambda: self._device.host_buffer(STAGING_SLOTS * HOST_SLOT_BYTES, torch.uint8))

    def _part(self, name: str, allocate: Callable[[], Tensor]) -> Slots:
        if name not in self.parts:
            self.parts[name] = Slots(allocate().view(STAGING_SLOTS, -1))
        return self.parts[name]
