"""What each router has yet to hear of the prefix cache. No I/O."""

from collections.abc import Hashable
from itertools import islice

from kvengine.cache.manager import CacheManager
from kvrelay.blocks import in_bounded_group, short_hash
from kvrelay.v1 import worker_pb2 as pb

_HASHES_PER_REPORT = 4096  # So that a large cache does not hold up a router that has just come.


class KvEvents:
    def __init__(self, cache: CacheManager) -> None:
        self._cache = cache
        # Whether each block was stored or evicted. Opposites cancel, so a slow router costs little.
        self._unsent: dict[Hashable, dict[int, bool]] = {}
        cache.pool.on_cache_change = lambda hashed, is_stored: self._note(short_hash(hashed), is_stored)
        if cache.bounded:
            cache.bounded.pool.on_cache_change = lambda hashed, is_stored: self._note(
                in_bounded_group(short_hash(hashed)), is_stored
            )

    def attach(self, router: Hashable) -> None:
        cached = [*map(short_hash, self._cache.pool.cached_hashes)]
        if bounded := self._cache.bounded:
            cached += map(in_bounded_group, map(short_hash, bounded.pool.cached_hashes))
        self._unsent[router] = dict.fromkeys(cached, True)

    def detach(self, router: Hashable) -> None:
        del self._unsent[router]

    def take(self, router: Hashable) -> pb.CacheNews | None:
        if not (unsent := self._unsent[router]):
            return None
        events = pb.CacheNews()
        for hashed in list(islice(unsent, _HASHES_PER_REPORT)):
            (events.stored if unsent.pop(hashed) else events.evicted).append(hashed)
        if not unsent:  # A dict that was once large stays slow to walk.
            self._unsent[router] = {}
        return events

    def _note(self, hashed: int, is_stored: bool) -> None:
        for unsent in self._unsent.values():
            if unsent.pop(hashed, None) is None:
                unsent[hashed] = is_stored
