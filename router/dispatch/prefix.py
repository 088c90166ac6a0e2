"""A prompt's blocks, under the hashes by which workers report their caches."""

from bisect import bisect_left
from collections.abc import Container, Sequence

from kvrelay.blocks import block_hashes, in_bounded_group, root_hash, short_hash


class Prefix:
    def __init__(self, token_ids: Sequence[int], cache_salt: str) -> None:
        self._token_ids, self._salt = token_ids, cache_salt
        self._hashes: dict[int, list[int]] = {}

    def hashes(self, block_size: int) -> list[int]:
        """The last token is always computed, for its logits."""
        if block_size not in self._hashes:
            whole = block_hashes(root_hash(self._salt), self._token_ids[:-1], block_size)
            self._hashes[block_size] = [*map(short_hash, whole)]
        return self._hashes[block_size]

    def blocks_among(self, cached: Container[int], block_size: int) -> int:
        """It can bisect, since a cache loses a prefix's later blocks first."""
        if not (hashes := self.hashes(block_size)) or hashes[0] not in cached:
            return 0
        return bisect_left(hashes, True, key=lambda hashed: hashed not in cached)

    def resumable(self, cached: Container[int], block_size: int, most: int, blocks_to_resume: int) -> int:
        """The most blocks, up to `most`, after which windows or recurrent state can go on too."""
        hashes, end, index = self.hashes(block_size), most, most
        while index > max(0, end - blocks_to_resume):
            index -= 1
            if in_bounded_group(hashes[index]) not in cached:
                end = index
        return end
