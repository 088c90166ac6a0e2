"""A transfer's rules: how KV is cut into pieces, and when a receiver may trust it. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kvrelay.blocks import BlockHash, KvGeometry, KvRegion


class TransferError(Exception):
    """The transfer cannot complete. The sequence is recomputed from its tokens instead."""


class WithdrawnError(TransferError):
    """One side no longer has the sequence, as is normal when a request ends in mid-transfer."""


@dataclass(frozen=True, slots=True)
class Want:
    """What a receiver asks a source for."""

    key: str
    kv_id: str
    tokens: range
    heads: range | None = None  # By their numbers in the whole model. By default, all that the source has.
    group: int = 0  # Of the model's cache groups.
    # In place of a key, one for each block of `tokens`: they are wanted from the source's prefix cache.
    hashes: tuple[BlockHash, ...] = ()


@dataclass(frozen=True)
class Pull:
    """An order to fetch KV for the receiver's sequence `key`."""

    key: str
    addresses: tuple[str, ...]  # Of the source's ranks.
    want: Want
    most_seconds: float | None = None


def regions(
    geometry: KvGeometry, tokens: range, piece_bytes: int, heads: range | None = None
) -> Iterator[KvRegion]:
    """Cuts the KV of `tokens` into pieces of at most `piece_bytes`, whatever the size of a block."""
    heads = heads or range(geometry.heads)
    # Only state needs several runs of heads.
    for some in _runs(heads, piece_bytes // (geometry.parts * geometry.row_bytes)):
        token_bytes = geometry.wire_bytes(KvRegion(range(1), some, range(1)))
        most = piece_bytes // token_bytes
        for run in _runs(tokens, most - most % 16 or most):  # Whole blocks copy faster.
            for layers in _runs(range(geometry.layers), piece_bytes // (token_bytes * len(run))):
                yield KvRegion(layers, some, run)


def _runs(whole: range, length: int) -> Iterator[range]:
    length = max(1, length)
    return (whole[start : start + length] for start in range(0, len(whole), length))


class IncomingTransfer:
    """The receiver's side of one pull."""

    def __init__(self, geometry: KvGeometry, tokens: range) -> None:
        self.tokens, self._geometry = tokens, geometry
        self.arrived = False
        self._next_token = dict.fromkeys(product(range(geometry.layers), range(geometry.heads)), tokens.start)

    def accept(self, region: KvRegion, size: int) -> None:
        """Raises unless the piece is whole and comes next; only then may it be written."""
        geometry = self._geometry
        bounds = (
            (region.layers, geometry.layers),
            (region.heads, geometry.heads),
            (region.tokens, self.tokens.stop),
        )
        if not all(0 <= span.start < span.stop <= limit for span, limit in bounds):
            raise TransferError(f"{region} was not asked for")
        cells = list(product(region.layers, region.heads))
        if any(self._next_token[cell] != region.tokens.start for cell in cells):
            raise TransferError(f"{region} is repeated or out of order")
        if size != geometry.wire_bytes(region):
            raise TransferError(f"{region} came as {size} bytes")
        self._next_token.update(dict.fromkeys(cells, region.tokens.stop))

    def end_of_stream(self) -> None:
        if (reached := min(self._next_token.values())) < self.tokens.stop:
            raise TransferError(f"the stream ended at token {reached} of {self.tokens.stop}")
        self.arrived = True
