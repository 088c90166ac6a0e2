"""The pools of KV and of latents on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvengine.backends.gpu import kv_blocks
from kvengine.backends.gpu.launch import launch
from kvengine.backends.gpu.paged_attention import PagedAttention, StepInputs
from kvengine.backends.gpu.tiler import AttentionShape, Tiler
from kvengine.batch import slots_of
from kvengine.models.parts import LatentAttention
from kvengine.models.spec import KV_PEAKS, CacheGroup
from kvengine.platform.device import Device, Mark
from kvrelay.blocks import KvRegion

_COPY_TOKENS = 32


class PagedCache:
    def __init__(
        self,
        group: CacheGroup[Any],
        dtype: torch.dtype,
        block_size: int,
        num_blocks: int,
        device: Device,
        tiler: Tiler,
    ) -> None:
        self.device, self.group, self.geometry = device, group, group.geometry(dtype)
        self._mixer, self._shape, self._block_size = group.mixer, AttentionShape.of(group.mixer), block_size
        shape = (
            group.layers,
            num_blocks,
            self.geometry.parts,
            self._mixer.kv_heads,
            block_size,
            self._mixer.head_size,
        )
        self._peak, storage = KV_PEAKS.get(dtype), torch.uint8 if dtype == torch.float8_e4m3fn else dtype
        self._kv = torch.empty(shape, dtype=storage, device=device.torch)
        self._scales = torch.empty(*shape[:-1], 1, device=device.torch) if self._peak else None
        self.memory = [self._kv] if self._scales is None else [self._kv, self._scales]
        scales = [None] * group.layers if self._scales is None else self._scales.unbind()
        self.layers = list(zip(self._kv.unbind(), scales, strict=True))
        self._frequencies, self._rope_scales = (
            torch.tensor(one, device=device.torch) for one in group.rotations()
        )
        self._transfer_stream = device.new_stream(urgency=2)  # Steps wait for it, so it must not be NCCL's.
        self.tiler, self.attention = tiler, PagedAttention(self._shape, block_size, device, tiler.max_parts)
        self._mixed: Tensor | None = None
        self._growths: Tensor | None = None

    def begin_step(self, inputs: StepInputs) -> None:
        angles, scales = inputs.positions[:, None] * self._frequencies, self._rope_scales
        self._inputs, self._cosines, self._sines = inputs, angles.cos() * scales, angles.sin() * scales
        self._mixed = self._growths = None
        if growth := getattr(self._mixer, "query_growth", None):
            self._growths = 1 + growth[0] * (inputs.positions // growth[1]).float().log1p()

    def gather(self, blocks: Sequence[int], region: KvRegion, out: Tensor) -> Mark:
        with self.device.on(self._transfer_stream):
            plain = (
                out
                if out.device.type == self._kv.device.type
                else torch.empty_like(out, device=self._kv.device)
            )
            self._copy(blocks, region, plain, into_pool=False)
            if plain is not out:
                out.copy_(plain, non_blocking=True)
            return self.device.mark()

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: Tensor) -> Mark:
        with self.device.on(self._transfer_stream):
            self._copy(blocks, region, self.device.upload(data), into_pool=True)
            done = self.device.mark()
        # If the transfer is cancelled, this write must not land on the blocks' next holder.
        self.device.run_steps_after(self._transfer_stream)
        return done

    def _attend(
        self, layer: int, queries: Tensor, window: int | None, sinks: Tensor | None, rotary: Tensor | None
    ) -> Tensor:
        """The next layer overwrites the result."""
        # Zeros keep a graph's padding tokens alike, or each would wake other experts.
        if self._mixed is None:
            self._mixed = queries.new_zeros(len(queries), self._shape.heads * self._shape.head_size)
        return self.attention.attend(
            queries, *self.layers[layer], window, self.tiler, self._inputs, self._mixed, sinks, rotary
        )

    def _copy(self, blocks: Sequence[int], region: KvRegion, data: Tensor, *, into_pool: bool) -> None:
        if not self._kv.untyped_storage().nbytes():  # A stalled transfer may outlast its sequence.
            raise RuntimeError("the worker is asleep")
        slots = self.device.upload(torch.from_numpy(slots_of(blocks, region.tokens, self._block_size)))
        wired = data.view(self._kv.dtype).view(*self.geometry.shape(region)[:-1], -1)
        parts = [(self._kv, wired)]
        if self._scales is not None:
            parts.append((self._scales.view(self._kv.dtype), wired[..., self._mixer.head_size :]))
        for pool, plain in parts:
            launch(
                kv_blocks.copy_tokens,
                (cdiv(len(slots), _COPY_TOKENS), len(region.heads), self.geometry.parts * len(region.layers)),
                pool, slots, plain, pool.stride(0), region.layers.start, region.heads.start, len(slots),
                PARTS=self.geometry.parts,
                KV_HEADS=self._mixer.kv_heads, SIZE=pool.shape[-1], BLOCK_SIZE=self._block_size,
                PADDED_SIZE=next_power_of_2(pool.shape[-1]), WIRE_ROW=wired.shape[-1], TOKENS=_COPY_TOKENS,
                INTO_POOL=into_pool,
            )  # fmt: skip


class KvCache(PagedCache):
    def rotate_and_store(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> Tensor:
        mixer, norms = self._mixer, [*(() if head_norms is None else head_norms.unbind()), None, None, None]
        launch(
            kv_blocks.rotate_and_store, (len(qkv),),
            qkv, self._cosines, self._sines, self._growths, self._inputs.slots, *norms[:3],
            *self.layers[layer], self.group.norm_epsilon, PEAK=self._peak, WIDTH=qkv.shape[1],
            HEADS=mixer.heads, PADDED_HEADS=next_power_of_2(mixer.heads),
            PADDED_KV_HEADS=next_power_of_2(mixer.kv_heads), **self.attention.shape,
        )  # fmt: skip
        return qkv

    def attend(
        self, layer: int, queries: Tensor, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        return self._attend(layer, queries, window, sinks, None)


class LatentCache(PagedCache):
    def rotate_and_store(
        self, layer: int, latents: Tensor, norm: Tensor, epsilon: float, rotary: Tensor
    ) -> Tensor:
        heads, _, size, rotary_size, *_ = self._shape
        launch(
            kv_blocks.store_latent, (len(latents),),
            latents, norm, rotary, self._cosines, self._sines, self._inputs.slots, *self.layers[layer],
            epsilon, PEAK=self._peak, HEADS=heads, SIZE=size, ROTARY=rotary_size,
            PADDED_HEADS=next_power_of_2(heads), PADDED_SIZE=next_power_of_2(size),
            PADDED_ROTARY=next_power_of_2(rotary_size),
        )  # fmt: skip
        return rotary

    def attend(self, layer: int, queries: Tensor, rotary: Tensor) -> Tensor:
        return self._attend(layer, queries, None, None, rotary)


def paged_cache(
    group: CacheGroup[Any], dtype: torch.dtype, block_size: int, num_blocks: int, device: Device, tiler: Tiler
) -> KvCache | LatentCache:
    kind = LatentCache if isinstance(group.mixer, LatentAttention) else KvCache
    return kind(group, dtype, block_size, num_blocks, device, tiler)
