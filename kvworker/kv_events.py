"""What each router has yet to hear of the prefix cache. No I/O."""

from collections.abc import Hashable
from itertools import islice

from kvengine.cache.manager import CacheManager
from kvrelay.blocks import in_bounded_group, short_hash
from kvrelay.v1 import worker_pb2 as pb

_HASHES_PER_REPORT = 4096  # So that a large cache does not hold up a router that has just come.


class KvEvents:
    """Storing and evicting a block cancel out, so a slow router costs little."""

    def __init__(self) -> None:
        self._cached: set[int] = set()
        # The blocks that each router is wrong about, but for the latest changes, which they all share.
        self._unsent: dict[Hashable, set[int]] = {}
        self._latest: set[int] = set()

    def follow(self, cache: CacheManager) -> None:
        """It must still be empty."""
        cache.pool.on_cache_change = lambda hashed, is_stored: self.note(short_hash(hashed), is_stored)
        if cache.bounded:
            cache.bounded.pool.on_cache_change = lambda hashed, is_stored: self.note(
                in_bounded_group(short_hash(hashed)), is_stored
            )

    def attach(self, router: Hashable) -> None:
        self._hand_out()
        self._unsent[router] = self._cached.copy()

    def detach(self, router: Hashable) -> None:
        del self._unsent[router]

    def note(self, name: int, is_stored: bool) -> None:
        (self._cached.add if is_stored else self._cached.discard)(name)
        (self._latest.remove if name in self._latest else self._latest.add)(name)

    def has_news(self, router: Hashable) -> bool:
        self._hand_out()
        return bool(self._unsent[router])

    def take(self, router: Hashable) -> pb.CacheNews | None:
        if not self.has_news(router):
            return None
        unsent = self._unsent[router]
        if len(unsent) > _HASHES_PER_REPORT:
            unsent -= (names := set(islice(unsent, _HASHES_PER_REPORT)))
        else:
            names, self._unsent[router] = unsent, set()
        return pb.CacheNews(stored=names & self._cached, evicted=names - self._cached)

    def _hand_out(self) -> None:
        if self._latest:
            for unsent in self._unsent.values():
                unsent ^= self._latest
            self._latest = set()
