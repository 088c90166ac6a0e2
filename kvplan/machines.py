"""A rig as a simulated worker: its pools in the simulation's larger blocks, and its link."""

from dataclasses import replace

from kvengine.cache.limits import Limits
from kvengine.cache.manager import CacheManager
from kvengine.cache.sizing import Needs, TierBytes
from kvplan.costs.rig import BLOCK_SIZE, Rig, StepLimits
from kvrelay.blocks import blocks_for
from kvsim.performance.calm import Machine
from kvsim.performance.links import Link

# Assumed: PCIe 4.0 with 16 lanes for each GPU, and one NVMe drive for each worker.
_HOST_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 25e9, 3e9
_NO_TIERS = TierBytes()


def machine_of(
    role: str,
    rig: Rig,
    wanted: StepLimits,
    block_size: int,
    link_bytes_per_second: float,
    tiers: TierBytes = _NO_TIERS,
) -> Machine:
    pools = rig.pools(wanted)
    real = Limits(
        block_size=BLOCK_SIZE,
        num_blocks=blocks_for(pools.kv_tokens, BLOCK_SIZE),
        max_sequences=pools.max_sequences,
        max_step_tokens=wanted.max_num_batched_tokens,
        bounded_blocks=pools.bounded_blocks,
        window=rig.model.window,
    )
    link = Link(rig.kv_token_bytes / link_bytes_per_second)
    if bounded := CacheManager(real).bounded:  # In real blocks, as larger ones would round a window far up.
        each = rig.model.ranks[rig.tp_size].bounded / link_bytes_per_second
        link = link._replace(bounded_seconds=lambda tokens: len(bounded.tokens_to_send(tokens)) * each)
    bounded_block = rig.model.ranks[rig.tp_size].bounded * (block_size if real.window else 1)
    needs = Needs(0, rig.kv_token_bytes * block_size, bounded_block)
    limits = replace(_in_blocks_of(block_size, real), tier_blocks=tiers.blocks(needs, rig.tp_size))
    host_rate = min(
        _HOST_BYTES_PER_SECOND, rig.chip.bandwidth / 4
    )  # On a CPU, two copies each read and write.
    seconds = [(size / host_rate, size * rig.tp_size / _DISK_BYTES_PER_SECOND) for size in needs[1:]]
    return Machine(role, limits, rig.step_seconds, link, seconds)


def _in_blocks_of(size: int, real: Limits) -> Limits:
    """With as many places, and as many tokens of prefix cache beyond what those hold."""
    limits = replace(real, block_size=size, num_blocks=blocks_for(real.num_blocks * real.block_size, size))
    if not real.window:
        return limits
    spare_tokens = (real.bounded_blocks - _reserved_blocks(real)) * real.block_size
    return replace(limits, bounded_blocks=_reserved_blocks(limits) + blocks_for(spare_tokens, size))


def _reserved_blocks(limits: Limits) -> int:
    return limits.max_sequences * limits.blocks_per_place + limits.blocks_for_prompts
