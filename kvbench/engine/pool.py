"""A KV pool with no model, for timing and testing transfers."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import product

import torch
import xxhash

from kvengine.hardware import Share, choose_hardware, load_backend
from kvengine.models.ops import KvStore
from kvengine.models.spec import ModelSpec
from kvengine.platform.cores import Cores
from kvrelay.blocks import KvRegion, blocks_for
from kvrelay.settings import Settings
from kvtransfer.pieces import Load, Loads, reached
from kvtransfer.transfer import IncomingTransfer, TransferError, Want, regions
from kvtransfer.transport import Transport

_PIECE_BYTES = 32 << 20


def fill(store: KvStore, tables: Iterable[Sequence[int]], tokens: int, seed: int = 0) -> None:
    """Untouched memory would be read from one cached page. These bytes are ordinary numbers in any format.

    They have both signs, or attention would give all streams one mean, and so the same experts.
    """
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(0, 256, (2 * _PIECE_BYTES,), dtype=torch.uint8, generator=generator)
    noise.bitwise_and_(0x87).bitwise_or_(0x38)
    pieces = product(tables, regions(store.geometry, range(tokens), _PIECE_BYTES))
    for index, (blocks, region) in enumerate(pieces):
        data = noise[index * 16 % _PIECE_BYTES :][: store.geometry.wire_bytes(region)]
        store.scatter(blocks, region, data).synchronize()


class Pool:
    """Holds one sequence of `tokens`, in scattered blocks of the cache group that grows."""

    def __init__(self, settings: Settings, spec: ModelSpec, tokens: int, index: int = 0) -> None:
        """`index` picks a GPU, as it does for a worker."""
        hardware = choose_hardware(settings, Share(0, Cores(1), index, index + 1))
        backend, _ = load_backend(hardware, torch.bfloat16, cores=Cores(1), deterministic=False)
        count = blocks_for(tokens, settings.block_size)
        self.tokens, self.blocks = tokens, torch.randperm(count).tolist()
        self.store: KvStore = backend.cache(
            spec.cache_groups()[0], torch.bfloat16, settings.block_size, count
        )

    @property
    def size(self) -> int:
        return self.tokens * self.store.geometry.token_bytes

    def fill(self, seed: int) -> None:
        fill(self.store, [self.blocks], self.tokens, seed)

    def digest(self, tokens: range | None = None) -> str:
        digest, out = xxhash.xxh3_64(), self.store.device.host_buffer(_PIECE_BYTES, torch.uint8)
        for region in regions(self.store.geometry, tokens or range(self.tokens), _PIECE_BYTES):
            data = out[: self.store.geometry.wire_bytes(region)]
            self.store.gather(self.blocks, region, data).synchronize()
            digest.update(data.numpy().data)
        return digest.hexdigest()

    async def send(self, want: Want, piece_bytes: int) -> Loads:
        if want.kv_id not in ("", str(self.store.geometry)) or want.tokens.stop > self.tokens:
            raise TransferError("the two ends were given different shapes")
        for region in regions(self.store.geometry, want.tokens, piece_bytes):
            yield Load(region, self.store.geometry.wire_bytes(region), partial(self._gather, region))

    async def pull(self, transport: Transport, address: str, tokens: range | None = None) -> None:
        transfer = IncomingTransfer(self.store.geometry, tokens or range(self.tokens))
        async with aclosing(
            transport.pull(address, Want("", str(self.store.geometry), transfer.tokens))
        ) as pieces:
            async for region, data in pieces:
                transfer.accept(region, len(data))
                await reached(self.store.scatter(self.blocks, region, data))
        transfer.end_of_stream()

    async def _gather(self, region: KvRegion, out: torch.Tensor) -> None:
        await reached(self.store.gather(self.blocks, region, out))
