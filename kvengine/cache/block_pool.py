"""Who holds which KV block, and which blocks the prefix cache can find again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvrelay.blocks import BlockHash


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: dict[int, int] = {}
        # For each block that has ever been used, how often it has been given new contents.
        self.generations: list[int] = []
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._set_aside: OrderedDict[int, None] = OrderedDict()  # These are evicted before those.
        self._block_of: dict[BlockHash, int] = {}
        self._hash_of: dict[int, BlockHash] = {}
        # Told of each block hash that enters the cache (True) or leaves it.
        self.on_cache_change: Callable[[BlockHash, bool], None] = lambda hashed, is_stored: None

    @property
    def cached_hashes(self) -> Iterable[BlockHash]:
        return self._block_of.keys()

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.total - self.used

    @property
    def cached(self) -> int:
        return len(self._block_of)

    @property
    def expendable(self) -> int:
        """The free blocks that are blank or set aside."""
        return self.total - len(self._holders) - len(self._evictable)

    def find(self, hashed: BlockHash) -> int | None:
        return self._block_of.get(hashed)

    def cached_prefix(self, hashes: Iterable[BlockHash]) -> list[int]:
        blocks = []
        for hashed in hashes:
            if hashed not in self._block_of:
                break
            blocks.append(self._block_of[hashed])
        return blocks

    def cost(self, count: int, cached: Sequence[int]) -> int:
        """How many free blocks `allocate(count, cached)` would take."""
        return count - sum(block in self._holders for block in cached)

    def allocate(self, count: int, cached: Sequence[int] = ()) -> list[int]:
        """Holds `count` blocks, the first of which are `cached`."""
        for block in cached:
            self._evictable.pop(block, None)
            self._set_aside.pop(block, None)
        blocks = [*cached, *(self._take() for _ in range(count - len(cached)))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def publish(self, block: int, hashed: BlockHash) -> None:
        """Enters a full, written block in the prefix cache, unless its twin is there."""
        if hashed not in self._block_of:
            self._block_of[hashed], self._hash_of[block] = block, hashed
            self.on_cache_change(hashed, True)

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def set_aside(self, count: int, *, newest: bool = False) -> list[tuple[int, BlockHash]]:
        """Gives the next blocks to be evicted, or the last, in prefix order. They stay in the cache.

        It gives none again before its next use.
        """
        blocks = [self._evictable.popitem(last=newest)[0] for _ in range(min(count, len(self._evictable)))]
        self._set_aside.update(dict.fromkeys(blocks))
        return [(block, self._hash_of[block]) for block in (blocks if newest else reversed(blocks))]

    def evict_first(self, block: int) -> None:
        """If it is in the cache and nobody holds it. `set_aside` will not give it."""
        if block in self._evictable or block in self._set_aside:
            self._evictable.pop(block, None)
            self._set_aside[block] = None
            self._set_aside.move_to_end(block, last=False)

    def unpublish(self, block: int) -> None:
        """One that is held."""
        if (hashed := self._hash_of.pop(block, None)) is not None:
            del self._block_of[hashed]
            self.on_cache_change(hashed, False)

    def forget_cache(self) -> None:
        hashes = self._block_of
        self._blank += [*self._set_aside, *self._evictable]
        self._evictable, self._set_aside, self._block_of, self._hash_of = OrderedDict(), OrderedDict(), {}, {}
        for hashed in hashes:
            self.on_cache_change(hashed, False)

    def _take(self) -> int:
        # Blank blocks come first, so that memory is touched only for KV in use or cached.
        if self._blank:
            block = self._blank.pop()
        elif (block := len(self.generations)) < self.total:
            self.generations.append(0)
        else:
            block, _ = (self._set_aside or self._evictable).popitem(last=False)
            self.unpublish(block)
        self.generations[block] += 1
        return block
