"""Sends one rank's KV to the worker that pulls it. `kvtransfer` carries the bytes."""

from collections.abc import Awaitable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from kvengine.cache.tiers import Place
from kvengine.scheduling.scheduler import Scheduler
from kvengine.sequence import KEPT, PAUSED, RUNNING, Sequence
from kvrelay.blocks import KvRegion
from kvtransfer.pieces import Load, Loads, reached
from kvtransfer.shard import KvShard
from kvtransfer.transfer import TransferError, Want, WithdrawnError, regions

if TYPE_CHECKING:
    from torch import Tensor


def on_offer(scheduler: Scheduler, kv_id: str, want: Want) -> Sequence:
    """The sequence that a peer may read. Ask again after each read: its blocks may have changed hands."""
    _check_kv_id(kv_id, want)
    sequence = scheduler.running.get(want.key) or scheduler.held.get(want.key)
    if sequence is None or sequence.outgoing is KEPT:
        raise WithdrawnError(f"{want.key} is not on offer")
    storable = len(sequence) if sequence.status is RUNNING else sequence.computed
    if not 0 <= want.tokens.start <= want.tokens.stop <= storable:
        raise TransferError(f"{want.key} has no tokens {want.tokens}")
    if want.group:  # It changes with every step, so it is sent once, as the sequence left it.
        bounded = scheduler.cache.bounded
        if not (bounded and sequence.status is PAUSED and want.tokens == bounded.tokens_to_send(storable)):
            raise TransferError(f"{want.key} has not paused after token {want.tokens.stop}")
    return sequence


def cached_places(scheduler: Scheduler, kv_id: str, want: Want) -> list[Place]:
    """Of the cached blocks that a peer wants. Ask again after each read: they may have been evicted."""
    _check_kv_id(kv_id, want)
    places = [scheduler.cache.tiers.place_of(want.group, hashed) for hashed in want.hashes]
    if not all(places):
        raise WithdrawnError("the prefix is no longer cached")
    return [*filter(None, places)]


def _check_kv_id(kv_id: str, want: Want) -> None:
    if want.kv_id != kv_id:
        raise TransferError(f"KV id {want.kv_id} is not this worker's {kv_id}")


class CachedBlocks(Protocol):
    """One rank's bytes in all its tiers."""

    block_size: int

    def read(self, want: Want, places: list[Place], region: KvRegion, out: "Tensor") -> Awaitable[None]:
        """`region` counts its tokens from the start of the first block."""


class Offers(Protocol):
    """The scheduler's word on what a peer reads. Each raises once that is no longer on offer."""

    def places(self, want: Want, bytes_sent: int) -> Awaitable[list[Place]]: ...

    def stored(self, want: Want, beyond: int) -> Awaitable[tuple[int, list[int]]]:
        """Waits for more tokens than `beyond` to have KV, and gives their count and the blocks."""

    def confirm_read(self, want: Want, size: int) -> Awaitable[None]:
        """If it is still on offer after a read, its blocks were its own throughout."""


async def send_kv(
    shards: list[KvShard], cached: CachedBlocks, offers: Offers, want: Want, piece_bytes: int
) -> Loads:
    """Follows the prefill, sending each chunk's KV as its step ends. `shards` is by cache group."""
    if not 0 <= want.group < len(shards):
        raise TransferError(f"the model has no cache group {want.group}")
    shard = shards[want.group]

    async def read(blocks: list[int], region: KvRegion, out: "Tensor") -> None:
        await reached(shard.store.gather(blocks, shard.local(region), out))
        await offers.confirm_read(want, len(out))

    async def read_cached(part: Want, region: KvRegion, out: "Tensor") -> None:
        start, before = part.tokens.start, list[Place]()
        own = replace(
            shard.local(region), tokens=range(region.tokens.start - start, region.tokens.stop - start)
        )
        while (places := await offers.places(part, len(out) * bool(before))) != before:
            await cached.read(part, before := places, own, out)

    geometry, sent, heads = shard.store.geometry, want.tokens.start, want.heads or shard.heads
    if not shard.heads.start <= heads.start < heads.stop <= shard.heads.stop:
        raise TransferError(f"this rank has KV heads {shard.heads}, not {heads}")
    if want.hashes:
        for part in _parts_of(want, cached.block_size, piece_bytes // geometry.token_bytes):
            for region in regions(geometry, part.tokens, piece_bytes, heads):
                yield Load(region, geometry.wire_bytes(region), partial(read_cached, part, region))
        return
    while sent < want.tokens.stop:
        stored, blocks = await offers.stored(want, sent)
        for region in regions(geometry, range(sent, stored), piece_bytes, heads):
            yield Load(region, geometry.wire_bytes(region), partial(read, blocks, region))
        sent = stored


def _parts_of(want: Want, block_size: int, most_tokens: int) -> Iterator[Want]:
    """Whole blocks, since that is how lower tiers keep them. State counts as its last token."""
    size = min(block_size, len(want.tokens))
    if len(want.tokens) != size * len(want.hashes) or not size or want.tokens.stop % block_size:
        raise TransferError(f"{want.tokens} is not {len(want.hashes)} blocks")
    count = max(1, most_tokens // size)
    for first in range(0, len(want.hashes), count):
        tokens = want.tokens[first * size : (first + count) * size]
        yield replace(want, tokens=tokens, hashes=want.hashes[first : first + count])
