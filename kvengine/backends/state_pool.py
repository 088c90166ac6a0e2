"""Recurrent state, which every back end lays out alike: `[slot, layer, head, value]`, in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvengine.models.parts import GatedDeltaNet, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.platform.device import Device, Mark, copy_bytes
from kvrelay.blocks import KvRegion


class StatePool:
    def __init__(self, group: CacheGroup[Recurrent], slots: int, device: Device) -> None:
        self.device, self.geometry, self.mixer = device, group.geometry(torch.float32), group.mixer
        self.states = torch.empty(
            slots, group.layers, self.mixer.heads, self.mixer.head_size, device=device.torch
        )
        self._transfer_stream = device.new_stream(urgency=2)

    def draft_inputs(self, drafts: int, dtype: torch.dtype) -> list[Tensor]:
        """`[layer, draft token, column]`, for the input of the convolution and the two of any delta rule."""
        mixer, widths = self.mixer, [self.mixer.heads * self.mixer.channels]
        if isinstance(mixer, GatedDeltaNet):
            widths += [widths[0], 2 * mixer.heads * mixer.group]
        layers, rows = self.geometry.layers, drafts + -drafts % 16  # Each layer's stay aligned.
        return [self.states.new_zeros(layers, rows, width, dtype=dtype) for width in widths]

    def gather(self, blocks: Sequence[int], region: KvRegion, out: Tensor) -> Mark:
        with self.device.on(self._transfer_stream):
            stored = self._bytes(blocks[0], region)
            copy_bytes(out.view(stored.shape), stored)
            return self.device.mark()

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: Tensor) -> Mark:
        with self.device.on(self._transfer_stream):
            stored = self._bytes(blocks[0], region)
            copy_bytes(stored, self.device.upload(data).view(stored.shape))
            done = self.device.mark()
        # If the transfer is cancelled, this write must not land on the slot's next holder.
        self.device.run_steps_after(self._transfer_stream)
        return done

    def _bytes(self, slot: int, region: KvRegion) -> Tensor:
        layers, heads = (slice(part.start, part.stop) for part in (region.layers, region.heads))
        return self.states[slot, layers, heads].view(torch.uint8)
