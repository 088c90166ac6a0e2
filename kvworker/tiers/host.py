"""One cache group's blocks in host memory, each in wire order, and their copies to and from the device."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from kvengine.cache.sizing import GPU_SLOT_BYTES, HOST_SLOT_BYTES
from kvengine.models.ops import KvStore
from kvengine.platform.device import copy_bytes
from kvrelay.blocks import KvRegion

# torch rounds each allocation of pinned memory up to a power of two.
_CHUNK_BYTES = 1 << 30


class HostBlocks:
    """A block is a tensor of the `shape` of a region. Copies wait for the device, so they need a thread."""

    def __init__(self, store: KvStore, tokens: int, count: int, *, is_state: bool) -> None:
        self.store, self.region, device = store, store.geometry.whole(range(tokens)), store.device
        self.shape, self.block_bytes = (
            store.geometry.shape(self.region),
            store.geometry.wire_bytes(self.region),
        )
        staged = (GPU_SLOT_BYTES if device.is_gpu else HOST_SLOT_BYTES) // self.block_bytes
        self.batch = 1 if is_state else max(1, staged)
        self._per_chunk = each = max(1, _CHUNK_BYTES // self.block_bytes)
        self._chunks = [self.new_blocks(min(each, count - first)) for first in range(0, count, each)]
        self._stream = device.new_stream(urgency=1)

    def __getitem__(self, slot: int) -> Tensor:
        return self._chunks[slot // self._per_chunk][slot % self._per_chunk]

    def new_blocks(self, count: int) -> Tensor:
        return torch.empty((count, *self.shape), dtype=torch.uint8, pin_memory=self.store.device.is_gpu)

    def gather(self, blocks: Sequence[int], into: Sequence[Tensor]) -> None:
        device = self.store.device
        for part, region, staged, each in self._batches(len(blocks)):
            self.store.gather(blocks[part], region, staged).synchronize()
            with device.on(self._stream):
                for target, source in zip(into[part], each, strict=True):
                    copy_bytes(target, source)
                device.mark().synchronize()

    def scatter(self, blocks: Sequence[int], data: Sequence[Tensor]) -> None:
        device = self.store.device
        for part, region, staged, each in self._batches(len(blocks)):
            with device.on(self._stream):  # Steps wait for a scatter, so the slow upload comes before it.
                for target, source in zip(each, data[part], strict=True):
                    copy_bytes(target, source)
                device.mark().synchronize()
            self.store.scatter(blocks[part], region, staged).synchronize()

    def join(self, blocks: Sequence[Tensor], region: KvRegion, out: Tensor) -> None:
        """Into a piece for another worker, which has whole blocks or a part of one."""
        layers, heads, tokens = (
            slice(one.start, one.stop) for one in (region.layers, region.heads, region.tokens)
        )
        parts = torch.split(out.view(self.store.geometry.shape(region)), len(self.region.tokens), 3)
        with self.store.device.on(self._stream):
            for part, block in zip(parts, blocks, strict=True):
                copy_bytes(part, block[layers, :, heads, tokens])
            self.store.device.mark().synchronize()

    @cached_property
    def _staging(self) -> Tensor:
        return self.store.device.shared_buffer(self.batch * self.block_bytes)

    def _batches(self, count: int) -> Iterator[tuple[slice, KvRegion, Tensor, Sequence[Tensor]]]:
        """Each is one region on the device, and each of its blocks as a view of that."""
        geometry, tokens = self.store.geometry, len(self.region.tokens)
        for first in range(0, count, self.batch):
            size = min(self.batch, count - first)
            region, staged = geometry.whole(range(size * tokens)), self._staging[: size * self.block_bytes]
            yield (
                slice(first, first + size),
                region,
                staged,
                torch.split(staged.view(geometry.shape(region)), tokens, 3),
            )
