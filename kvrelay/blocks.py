"""What router and workers must agree on about KV blocks: hashes, counts and order on the wire."""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

BlockHash = bytes
# The tiers of a worker's prefix cache, fastest first.
DEVICE, HOST, DISK = TIERS = range(3)


def root_hash(cache_salt: str) -> BlockHash:
    """The parent of a sequence's first block. Sequences share cached blocks only under one salt."""
    return hashlib.sha256(b"root" + cache_salt.encode()).digest()


def block_hashes(parent: BlockHash, token_ids: Sequence[int], block_size: int) -> Iterator[BlockHash]:
    """Hashes each full block with all the tokens up to its end, the same in every process."""
    packed, size, sha256 = struct.pack(f"<{len(token_ids)}I", *token_ids), 4 * block_size, hashlib.sha256
    for end in range(size, len(packed) + 1, size):
        yield (parent := sha256(b"next" + parent + packed[end - size : end]).digest())


def short_hash(hashed: BlockHash) -> int:
    """Enough for routing, where a collision costs only a recompute."""
    return int.from_bytes(hashed[:8], "little")


def in_bounded_group(short: int) -> int:
    """Names the same block's window or checkpoint, to a router."""
    return short ^ (1 << 64) - 1


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def blocks_to_admit(length: int, max_length: int, block_size: int) -> int:
    """A sequence is admitted with blocks for its tokens, and one block's room to grow."""
    return blocks_for(min(length + block_size, max_length), block_size)


@dataclass(frozen=True, slots=True)
class KvRegion:
    """Part of one sequence's KV, whatever its layout in a pool."""

    layers: range
    heads: range
    tokens: range


@dataclass(frozen=True, slots=True)
class KvGeometry:
    """Of one cache group. Recurrent state counts as the one part of its last token."""

    layers: int
    heads: int
    head_size: int
    value_bytes: int
    parts: int = 2  # Keys, then values. A latent is both in one.

    @property
    def row_bytes(self) -> int:
        """Of one token's key or value in one head. 8-bit values are followed by their scale, a float32."""
        return self.head_size * self.value_bytes + 4 * (self.value_bytes == 1)

    @property
    def token_bytes(self) -> int:
        return self.wire_bytes(self.whole(range(1)))

    def whole(self, tokens: range) -> KvRegion:
        return KvRegion(range(self.layers), range(self.heads), tokens)

    def shape(self, region: KvRegion) -> tuple[int, ...]:
        """The order of its bytes on the wire."""
        return len(region.layers), self.parts, len(region.heads), len(region.tokens), self.row_bytes

    def wire_bytes(self, region: KvRegion) -> int:
        return math.prod(self.shape(region))
