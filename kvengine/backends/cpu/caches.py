"""The pools on a CPU, one class for each kind of cache group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvengine.backends.cpu import attention, elementwise, kv_copy, kv_pages, latent, recurrent
from kvengine.backends.cpu.calls import writer
from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import compiled
from kvengine.backends.cpu.launcher import NO_ROWS, Array, Launcher
from kvengine.backends.cpu.memory import lane_slots, lazy_zeros, vectors
from kvengine.backends.state_pool import StatePool
from kvengine.batch import Batch, slots_of
from kvengine.models.parts import Attention, GatedDeltaNet, LatentAttention, Recurrent
from kvengine.models.spec import KV_PEAKS, CacheGroup
from kvengine.platform.device import CPU, Mark
from kvrelay.blocks import KvRegion

_NO_SINKS = np.empty(0, np.float32)
_NO_WINDOW = 1 << 40


class _Rope:
    def __init__(self, group: CacheGroup[Any], launcher: Launcher) -> None:
        frequencies, scales = group.rotations()
        self._frequencies, self._scales = np.array(frequencies, np.float32), np.array(scales)
        beta, period = getattr(group.mixer, "query_growth", None) or (0, 1)
        self._launcher, self._growth = launcher, (float(beta), int(period))

    def angles(self, positions: Array) -> Array:
        out = self._launcher.empty(len(positions), 2 * len(self._frequencies) + 1)
        self._launcher.call(
            writer(kv_pages.rotary_angles), positions, self._frequencies, self._scales, *self._growth, out
        )
        return out


class PagedCache:
    def __init__(
        self,
        group: CacheGroup[Attention],
        dtype: torch.dtype,
        block_size: int,
        num_blocks: int,
        launcher: Launcher,
    ) -> None:
        self._group, self._mixer, self._block_size, self._launcher = group, group.mixer, block_size, launcher
        self.device, self.geometry = CPU, group.geometry(dtype)
        self._pages_per_block = vectors(block_size)
        half_page = LANES * LANES * vectors(self._mixer.head_size)
        shape = (group.layers, num_blocks * self._pages_per_block, self._mixer.kv_heads, 2, half_page)
        self._kv = lazy_zeros(shape, dtype)
        self._peak = KV_PEAKS.get(dtype, 0.0)
        self._scales = lazy_zeros((*shape[:-1], LANES * bool(self._peak)), torch.float32)
        self.memory = [self._kv, self._scales]
        self._slots, self._rope = lane_slots(dtype), _Rope(group, launcher)
        self._store = writer(kv_pages.rotate_and_store, dtype)
        self._attend = writer(attention.attend, dtype)
        self._copy = compiled(kv_copy.copy_tokens, variant=dtype)

    def begin_step(self, batch: Batch) -> None:
        empty, call = self._launcher.empty, self._launcher.call
        token_blocks, tables = batch.window_tables if self._group.window else batch.tables
        self._spans, self._angles = batch.spans, self._rope.angles(batch.positions)
        self._cells = empty(len(batch.positions), dtype=np.int64)
        self._pages = empty(len(tables), tables.shape[1] * self._pages_per_block, dtype=np.int64)
        call(
            writer(kv_pages.locate),
            batch.positions,
            token_blocks,
            tables,
            self._block_size,
            self._cells,
            self._pages,
        )
        block, page = np.divmod(np.arange(self._pages.shape[1] + 1), self._pages_per_block)
        # It stays until the next recording, which replaces the one that reads it.
        self._page_starts = block * self._block_size + page * LANES

    def rotate_and_store(self, layer: int, qkv: Array, head_norms: Array | None) -> Array:
        mixer, norms = self._mixer, NO_ROWS if head_norms is None else head_norms
        queries = self._launcher.empty(
            mixer.kv_heads, len(qkv), mixer.heads // mixer.kv_heads, mixer.head_size
        )
        self._launcher.call(
            self._store, qkv, self._angles, norms, self._group.norm_epsilon, self._cells, self._slots,
            self._kv[layer], self._scales[layer], self._peak, queries,
        )  # fmt: skip
        return queries

    def attend(
        self, layer: int, queries: Array, window: int | None = None, sinks: Array | None = None
    ) -> Array:
        mixer = self._mixer
        out = self._launcher.empty(queries.shape[1], mixer.heads * mixer.head_size)
        self._launcher.call(
            self._attend, queries, self._kv[layer], self._scales[layer], self._spans, self._pages,
            self._page_starts, window or _NO_WINDOW, mixer.score_scale, _NO_SINKS if sinks is None else sinks,
            out,
        )  # fmt: skip
        return out

    def gather(self, blocks: Sequence[int], region: KvRegion, out: torch.Tensor) -> Mark:
        return self._copy_region(blocks, region, out, into_pool=False)

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: torch.Tensor) -> Mark:
        return self._copy_region(blocks, region, data, into_pool=True)

    def _copy_region(
        self, blocks: Sequence[int], region: KvRegion, data: torch.Tensor, *, into_pool: bool
    ) -> Mark:
        rows, size = data.numpy().reshape(self.geometry.shape(region)), self._mixer.head_size
        cells = slots_of(blocks, region.tokens, self._block_size, self._pages_per_block * LANES)
        layers, heads = (slice(part.start, part.stop) for part in (region.layers, region.heads))
        self._copy(
            self._kv[layers], cells, self._slots, rows.view(self._kv.dtype), size, heads.start, into_pool
        )
        if self._peak:
            pooled = self._scales[layers, :, heads].transpose(0, 3, 2, 1, 4)
            wired, (page, place) = rows[..., size:].view(np.float32)[..., 0], np.divmod(cells, LANES)
            if into_pool:
                pooled[..., page, place] = wired
            else:
                wired[:] = pooled[..., page, place]
        return CPU.mark()


class LatentCache:
    def __init__(
        self,
        group: CacheGroup[LatentAttention],
        dtype: torch.dtype,
        block_size: int,
        num_blocks: int,
        launcher: Launcher,
    ) -> None:
        self._mixer, self._block_size, self._launcher = group.mixer, block_size, launcher
        self.device, self.geometry = CPU, group.geometry(dtype)
        shape = group.layers, num_blocks * block_size, self.geometry.row_bytes // dtype.itemsize
        self._rows = lazy_zeros(shape, dtype)
        self._scales, self._peak = self._rows.view(np.float32), KV_PEAKS.get(dtype, 0.0)
        self.memory = [self._rows]
        self._lanes, self._rope = lane_slots(dtype), _Rope(group, launcher)
        self._store, self._attend = writer(latent.rotate_and_store, dtype), writer(latent.attend, dtype)

    def begin_step(self, batch: Batch) -> None:
        self._batch, self._angles = batch, self._rope.angles(batch.positions)

    def rotate_and_store(
        self, layer: int, latents: Array, norm: Array, epsilon: float, rotary: Array
    ) -> Array:
        self._launcher.call(
            self._store, latents, norm, epsilon, rotary, self._angles, self._batch.positions,
            self._batch.tables.token_blocks, self._block_size, self._rows[layer], self._scales[layer],
            self._peak,
        )  # fmt: skip
        return rotary

    def attend(self, layer: int, queries: Array, rotary: Array) -> Array:
        out, by_head = self._launcher.empty(*queries.shape), (len(queries), self._mixer.heads, -1)
        self._launcher.call(
            self._attend, queries.reshape(by_head), rotary.reshape(by_head), self._rows[layer],
            self._scales[layer], bool(self._peak), self._lanes, self._batch.spans, self._batch.tables.blocks,
            self._block_size, self._mixer.score_scale, out.reshape(by_head),
        )  # fmt: skip
        return out

    def gather(self, blocks: Sequence[int], region: KvRegion, out: torch.Tensor) -> Mark:
        pool, slots, wired = self._sides(blocks, region, out)
        pool.take(slots, 1, wired, "clip")  # In another mode, numpy copies twice.
        return CPU.mark()

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: torch.Tensor) -> Mark:
        pool, slots, wired = self._sides(blocks, region, data)
        pool[:, slots] = wired
        return CPU.mark()

    def _sides(
        self, blocks: Sequence[int], region: KvRegion, data: torch.Tensor
    ) -> tuple[Array, Array, Array]:
        pool = self._rows.view(np.uint8)[region.layers.start : region.layers.stop]
        slots = slots_of(blocks, region.tokens, self._block_size)
        return pool, slots, data.numpy().reshape(len(pool), len(slots), -1)


class RecurrentCache(StatePool):
    def __init__(self, group: CacheGroup[Recurrent], slots: int, drafts: int, launcher: Launcher) -> None:
        super().__init__(group, slots, CPU)
        self._launcher, self._states = launcher, self.states.numpy()
        self._saved = [one.numpy() for one in self.draft_inputs(drafts, torch.float32)]
        self._no_positions = np.zeros(drafts, np.int64)
        self._taps, self._rates = dict[int, Array](), dict[int, Array]()  # By layer.

    def begin_step(self, batch: Batch) -> None:
        self._where, self._draft_rows = (batch.positions, batch.state_spans), batch.draft_rows

    def convolve(self, layer: int, x: Array, taps: Array) -> Array:
        self._taps[layer], out = taps, self._launcher.empty(*x.shape)
        self._save(0, layer, x)
        self._convolve(layer, x, self._where, out)
        return out

    def delta_rule(self, layer: int, qkv: Array, gates: Array, rates: Array) -> Array:
        mixer: Any = self.mixer
        self._rates[layer], out = rates, self._launcher.empty(len(qkv), rates.shape[1] * mixer.value_size)
        self._save(1, layer, qkv)
        self._save(2, layer, gates)
        self._delta_rule(layer, qkv, gates, self._where, out)
        return out

    def accept_drafts(self, spans: Array) -> None:
        where, saved = (self._no_positions, spans), self._saved
        for layer in self._taps:
            self._convolve(layer, saved[0][layer], where, NO_ROWS)
        for layer in self._rates:
            self._delta_rule(layer, saved[1][layer], saved[2][layer], where, NO_ROWS)

    def _save(self, kind: int, layer: int, x: Array) -> None:
        if count := len(self._draft_rows):
            self._launcher.call(
                writer(elementwise.take_rows), x, self._draft_rows, self._saved[kind][layer, :count]
            )

    def _convolve(self, layer: int, x: Array, where: tuple[Array, Array], out: Array) -> None:
        has_silu = isinstance(self.mixer, GatedDeltaNet)
        self._launcher.call(
            writer(recurrent.convolve), x, self._taps[layer], has_silu, *where, self._states, layer, out
        )

    def _delta_rule(
        self, layer: int, qkv: Array, gates: Array, where: tuple[Array, Array], out: Array
    ) -> None:
        mixer: Any = self.mixer
        self._launcher.call(
            writer(recurrent.delta_rule), qkv, gates, self._rates[layer], mixer.key_size, mixer.tail_size,
            *where, self._states, layer, out,
        )  # fmt: skip
