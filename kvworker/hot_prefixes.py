"""Chooses the cached prefixes that a draining worker hands on. No I/O."""

from itertools import takewhile

from kvengine.cache.manager import CacheManager
from kvrelay.blocks import BlockHash
from kvrelay.v1 import worker_pb2 as pb

_MOST_HASHES = 1 << 16  # In one message, with those that prefixes share.


def hot_prefixes(cache: CacheManager) -> list[pb.Prefix]:
    """Those of the latest requests, up to half a pool's worth, since they will push out others' blocks."""
    prefixes, chosen, named = [], set[BlockHash](), 0
    for recent in reversed(cache.recent):
        hashes = list(takewhile(lambda hashed: cache.tiers.tier_of(0, hashed) is not None, recent))
        del hashes[cache.resumable(hashes.__getitem__, len(hashes)) :]
        new = set(hashes) - chosen
        if new and len(chosen) + len(new) <= cache.pool.total // 2 and named + len(hashes) <= _MOST_HASHES:
            prefixes.append(pb.Prefix(block_hashes=hashes))
            chosen, named = chosen | new, named + len(hashes)
    return prefixes
