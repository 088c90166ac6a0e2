"""What each router has yet to hear of the prefix cache. No I/O."""

from collections.abc import Hashable
from itertools import chain, islice

from kvrelay.blocks import TIERS, BlockHash, in_bounded_group, short_hash
from kvrelay.v1 import worker_pb2 as pb

_HASHES_PER_REPORT = 4096  # So that a large cache does not hold up a router that has just come.


class KvEvents:
    """Storing and evicting a block cancel out, so a slow router costs little."""

    def __init__(self) -> None:
        self._tiers: dict[int, int] = {}  # Of each cached block, the fastest.
        # For each router, and for the latest changes, which they all share: the blocks that it is wrong to
        # count as cached or not, and those that have moved between tiers.
        self._unsent: dict[Hashable, tuple[set[int], set[int]]] = {}
        self._flipped, self._moved = set[int](), set[int]()

    def attach(self, router: Hashable) -> None:
        self._hand_out()
        self._unsent[router] = set(self._tiers), set()

    def detach(self, router: Hashable) -> None:
        del self._unsent[router]

    def note_block(self, group: int, hashed: BlockHash, tier: int | None) -> None:
        self.note(in_bounded_group(short_hash(hashed)) if group else short_hash(hashed), tier)

    def note(self, name: int, tier: int | None) -> None:
        if (before := self._tiers.get(name)) == tier:
            return
        if tier is None:
            del self._tiers[name]
        else:
            self._tiers[name] = tier
        if tier is None or before is None:
            (self._flipped.remove if name in self._flipped else self._flipped.add)(name)
        if tier or before:
            self._moved.add(name)

    def has_news(self, router: Hashable) -> bool:
        self._hand_out()
        return any(self._unsent[router])

    def take(self, router: Hashable) -> pb.CacheNews | None:
        if not self.has_news(router):
            return None
        flipped, moved = self._unsent[router]
        names = set(islice(chain(flipped, moved), _HASHES_PER_REPORT))
        self._unsent[router] = (
            (set(), set()) if len(flipped) + len(moved) <= _HASHES_PER_REPORT else (flipped, moved)
        )
        flipped -= names
        moved -= names
        by_tier: dict[int | None, list[int]] = {tier: [] for tier in (*TIERS, None)}
        for name in names:
            by_tier[self._tiers.get(name)].append(name)
        stored, in_host, on_disk, evicted = by_tier.values()
        return pb.CacheNews(stored=stored, evicted=evicted, in_host=in_host, on_disk=on_disk)

    def _hand_out(self) -> None:
        if not (self._flipped or self._moved):
            return
        gone = {name for name in self._flipped | self._moved if name not in self._tiers}
        for flipped, moved in self._unsent.values():
            flipped ^= self._flipped
            moved |= self._moved
            if moved:  # Unless the router still counts it as cached, a block that has gone needs no word.
                moved -= gone - flipped
        self._flipped, self._moved = set(), set()
