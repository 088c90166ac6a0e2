"""A prompt's blocks, under the hashes by which workers report their caches."""

from collections.abc import Container, Sequence

from kvrelay.blocks import block_hashes, in_bounded_group, root_hash, short_hash


class Prefix:
    def __init__(self, token_ids: Sequence[int], cache_salt: str) -> None:
        self._token_ids, self._salt = token_ids, cache_salt
        self._hashes: dict[int, list[int]] = {}
        self._last_count = 1

    def hashes(self, block_size: int) -> list[int]:
        """The last token is always computed, for its logits."""
        if block_size not in self._hashes:
            whole = block_hashes(root_hash(self._salt), self._token_ids[:-1], block_size)
            self._hashes[block_size] = [*map(short_hash, whole)]
        return self._hashes[block_size]

    def blocks_among(self, cached: Container[int], block_size: int) -> int:
        hashes, count = self._hashes.get(block_size) or self.hashes(block_size), self._last_count
        if not hashes or hashes[0] not in cached:
            return 0
        # Most workers have the same part, such as a system prompt.
        if not (count < len(hashes) and hashes[count - 1] in cached and hashes[count] not in cached):
            count = self._last_count = leading_among(hashes, cached) or 1
        return count

    def resumable(self, cached: Container[int], block_size: int, most: int, blocks_to_resume: int) -> int:
        """The most blocks, up to `most`, after which windows or recurrent state can go on too."""
        hashes, end, index = self.hashes(block_size), most, most
        while index > max(0, end - blocks_to_resume):
            index -= 1
            if in_bounded_group(hashes[index]) not in cached:
                end = index
        return end


def leading_among(hashes: Sequence[int], cached: Container[int], stride: int = 1) -> int:
    """How many are there, up to the last landmark. It can bisect, since a cache loses later blocks first.

    A *landmark* is a hash that `stride` divides. `cached` need have only those.
    """
    found, low, high = 0, 0, len(hashes)
    while low < high:
        index = middle = (low + high) // 2
        while index < high and hashes[index] % stride:
            index += 1
        if index < high and hashes[index] in cached:
            found = low = index + 1
        else:
            high = middle
    return found
