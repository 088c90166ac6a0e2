"""How many KV blocks fit, and how large a step and a sequence may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvengine.cache.limits import Limits
from kvrelay.blocks import blocks_for
from kvrelay.errors import StartupError
from kvrelay.settings import Settings

# Each part of a rank's staging arena (`kvtransfer.arena`). A piece's messages and launches take about a
# millisecond, which only a large slot hides. On a CPU, slots are small enough to stay in the cache.
STAGING_SLOTS, HOST_SLOT_BYTES, GPU_SLOT_BYTES = 8, 4 << 20, 32 << 20
# Both have a part for sending and one for receiving. The host has a third, in shared memory.
HOST_ARENA_BYTES, GPU_ARENA_BYTES = 3 * STAGING_SLOTS * HOST_SLOT_BYTES, 2 * STAGING_SLOTS * GPU_SLOT_BYTES
DISK_BYTES_BESIDE_BLOCK = 56  # Its checksum, and its entry in the index.
# Python, torch, the compiler, a step's activations and the arena.
HOST_RUNTIME_BYTES = (600 << 20) + HOST_ARENA_BYTES
# What torch's allocator does not see or has yet to allocate: the CUDA context, compiled
# kernels, graphs and the arena.
_GPU_RUNTIME_BYTES = (1024 << 20) + GPU_ARENA_BYTES
# A full step of prompts by default. A longer one gains little, and stalls colocated streams for longer.
_GPU_STEP_SECONDS = 0.15
# Of the pools' memory, the bounded group takes at least the first share, and by default up to the second, or
# what fills both pools at the usual context length. For a given --max-num-seqs, it takes up to the third.
_LEAST_SHARE, _USUAL_SHARE, _MOST_SHARE, _USUAL_CONTEXT = 0.25, 0.5, 0.9, 4096


class Needs(NamedTuple):
    """One rank's bytes."""

    weights: int
    block: int
    bounded_block: int = 0  # A block of the windows, or a slot of state.


@dataclass(frozen=True)
class Budget:
    """One rank's memory."""

    size: int
    runtime: int
    pool_share: float  # Of what weights and runtime leave.
    name: str
    ways_out: str
    unshared: int = 0  # What a rank would have on a GPU of its own.

    @classmethod
    def of_host(cls, share: int) -> "Budget":
        # The prefix cache fills whatever pool it gets, so leave the machine half.
        return cls(share, HOST_RUNTIME_BYTES, 0.5, "free memory", "use fewer workers or a smaller model")

    @classmethod
    def of_gpu(cls, total: int, utilization: float, sharers: int) -> "Budget":
        name = f"GPU memory ({mib(total)} x {utilization} for {sharers} worker(s))"
        ways_out = "raise --gpu-memory-utilization, or use fewer workers per GPU or a smaller model"
        size = int(total * utilization)
        return cls(size // sharers, _GPU_RUNTIME_BYTES, 1, name, ways_out, unshared=size)

    def fit(
        self, settings: Settings, wanted: Limits, needs: Mapping[int, Needs], tp_size: int, step_bytes: int
    ) -> Limits:
        """Sizes the pools, and lowers `max_sequences` if the bounded one needs that.

        `needs` is by TP size, for those that the model allows.
        """
        own = needs[tp_size]
        if not own.bounded_block:
            return replace(wanted, num_blocks=self._pool_blocks(settings, needs, tp_size, step_bytes, 0))

        # The extra is prefix cache. A running sequence's window serves as that too, but its state does not.
        per_place = wanted.blocks_per_place * (1.125 if wanted.window else 1.5)

        def blocks_with(places: int) -> int:
            return math.ceil((places + 1) * per_place) + wanted.blocks_for_prompts

        # Refuses if even one place is too much.
        self._pool_blocks(settings, needs, tp_size, step_bytes, blocks_with(1))
        room = self.size - own.weights - self.runtime - step_bytes
        most = room - _least_blocks(settings) * own.block
        if not settings.num_kv_blocks:
            context = blocks_for(
                min(_USUAL_CONTEXT, settings.max_model_len or _USUAL_CONTEXT), wanted.block_size
            )
            balanced = 1 / (1 + context * own.block / (per_place * own.bounded_block))
            share = _MOST_SHARE if settings.max_num_seqs else min(_MOST_SHARE, max(_USUAL_SHARE, balanced))
            most = min(most, int(room * self.pool_share * share))
        fitting = (
            one for one in range(wanted.max_sequences, 1, -1) if blocks_with(one) * own.bounded_block <= most
        )
        bounded = blocks_with(places := next(fitting, 1))
        if not settings.num_kv_blocks:  # Cached KV is of no use without its window or its checkpoint.
            bounded = max(bounded, min(most, int(room * self.pool_share * _LEAST_SHARE)) // own.bounded_block)
        blocks = self._pool_blocks(settings, needs, tp_size, step_bytes, bounded)
        return replace(wanted, num_blocks=blocks, bounded_blocks=bounded, max_sequences=places)

    def _pool_blocks(
        self,
        settings: Settings,
        needs: Mapping[int, Needs],
        tp_size: int,
        step_bytes: int,
        bounded_blocks: int,
    ) -> int:
        weight_bytes, block_bytes, bounded_block = needs[tp_size]
        running = self.runtime + step_bytes + (bounded := bounded_blocks * bounded_block)
        room, least = self.size - weight_bytes - running, _least_blocks(settings)
        if least * block_bytes > room:
            flag = "--num-kv-blocks" if settings.num_kv_blocks else "--max-model-len"
            way_out = f"lower {flag}" if room > block_bytes else self.ways_out
            if settings.enable_lora:
                way_out += "; or lower --max-loras or --max-lora-rank, since adapters count as weights"
            if self.unshared:
                way_out = f"{_smallest_tp_size(needs, least, self.unshared - running)}; or {way_out}"
            raise StartupError(
                f"too little memory: {'a worker' if tp_size == 1 else 'each rank'} needs {mib(weight_bytes)} "
                f"for weights, {mib(least * block_bytes)} for {least} KV block(s) and {mib(running)} to run, "
                f"but its share of {self.name} is {mib(self.size)}; {way_out}"
            )
        return settings.num_kv_blocks or max(
            least, (int((room + bounded) * self.pool_share) - bounded) // block_bytes
        )


def _least_blocks(settings: Settings) -> int:
    return settings.num_kv_blocks or blocks_for(settings.max_model_len or 2, settings.block_size)


def _smallest_tp_size(needs: Mapping[int, Needs], blocks: int, room: int) -> str:
    if fitting := [tp_size for tp_size, one in needs.items() if one.weights + blocks * one.block <= room]:
        return f"--tensor-parallel-size {min(fitting)} is the smallest that fits, if no two ranks share a GPU"
    return "no --tensor-parallel-size fits"


class GpuSpeed(NamedTuple):
    """Of one rank."""

    read_seconds: float  # For all its weights.
    token_seconds: float  # For one token's arithmetic.

    def step_limits(self) -> tuple[int, int]:
        # The ridge point: with fewer tokens than this, a step mostly waits for the weights.
        ridge = self.read_seconds / self.token_seconds
        tokens = max(_GPU_STEP_SECONDS / self.token_seconds, 4 * ridge)
        return _power_of_two(2 * ridge, 256, 1024), _power_of_two(tokens, 1024, 8192)


def _power_of_two(near: float, least: int, most: int) -> int:
    return max(least, min(1 << round(math.log2(max(1, near))), most))


def step_limits(settings: Settings, gpu: GpuSpeed | None) -> tuple[int, int]:
    """Sequences and tokens per step. By default, enough to keep the device busy.

    There are never more sequences than tokens, or the youngest streams would stand still.
    """
    sequences, tokens = gpu.step_limits() if gpu else (64, 128)
    sequences = settings.max_num_seqs or sequences
    tokens = settings.max_num_batched_tokens or max(tokens, sequences)
    return min(sequences, tokens), tokens


class TierBytes(NamedTuple):
    host: int = 0  # For each rank.
    disk: int = 0  # For all of a worker's.

    def blocks(self, needs: Needs, tp_size: int) -> tuple[tuple[int, int], ...]:
        """See `Limits`. Two cache groups get half of each tier, so that a restart finds the same room."""
        sizes = [size for size in (needs.block, needs.bounded_block) if size]
        host, disk = self.host // len(sizes), self.disk // (len(sizes) * tp_size)
        if self.host and min(host, disk - DISK_BYTES_BESIDE_BLOCK if self.disk else host) < max(sizes):
            size = f"{max(sizes) / (1 << 20):.3g} MiB"
            raise StartupError(f"--swap-space or --kv-disk-space is too small for a block of {size}")
        return tuple((host // size, disk // (size + DISK_BYTES_BESIDE_BLOCK)) for size in sizes)


def context_limit(settings: Settings, max_positions: int, pool_tokens: int) -> int:
    wanted = settings.max_model_len or 0
    if wanted > max_positions:
        raise StartupError(f"--max-model-len {wanted} is beyond the model's {max_positions} positions")
    if wanted > pool_tokens:
        raise StartupError(
            f"--max-model-len {wanted} is beyond the KV pool's {pool_tokens} tokens; raise --num-kv-blocks"
        )
    return wanted or min(max_positions, pool_tokens)


def mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
