"""Stands in for a KV transport, with one stream for each pull. All above it is the real code."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvrelay.blocks import KvGeometry, KvRegion
from kvsim.cluster.fake_device import FakePool, Kv
from kvsim.cluster.network import End, Node
from kvtransfer.pieces import Piece, Pieces, Source
from kvtransfer.transfer import TransferError, Want

GEOMETRY = KvGeometry(layers=1, heads=1, head_size=1, value_bytes=1)
PULL = "pull"
_TOKEN_BYTES, _ALL_SENT = GEOMETRY.token_bytes, "all sent"


class _Staged(list[Kv]):
    def __len__(self) -> int:
        return super().__len__() * _TOKEN_BYTES


@dataclass
class FakeStore:
    """Its copies take no time, so it also stands in for the `Mark` that each returns."""

    device: FakePool
    geometry: KvGeometry = GEOMETRY

    def gather(self, blocks: list[int], region: KvRegion, out: _Staged) -> "FakeStore":
        out += self.device.read(blocks, region.tokens)
        return self

    def scatter(self, blocks: list[int], region: KvRegion, data: _Staged) -> "FakeStore":
        self.device.write(blocks, region.tokens, data)
        return self

    def query(self) -> bool:
        return True


@dataclass
class FakeTransport:
    node: Node
    piece_tokens: int
    # How many times the next piece of each stream is sent. Only a fault makes it other than 1.
    copies: dict[End, int] = field(default_factory=dict)

    def offer(self, source: Source) -> None:
        self._source = source

    async def pull(self, address: str, want: Want) -> Pieces:
        end, inbox = self.node.connect(address, PULL), asyncio.Queue[Any]()
        end.on_message, end.on_lost = inbox.put_nowait, partial(inbox.put_nowait, None)
        end.send(want)
        try:
            while (message := await inbox.get()) is not _ALL_SENT:
                if message is None:
                    raise TransferError("the stream was lost")
                yield message
        finally:
            end.close()

    def serve(self, end: End, want: Want) -> None:
        end.on_lost = asyncio.create_task(self._send(end, want)).cancel  # type: ignore[assignment]

    async def _send(self, end: End, want: Want) -> None:
        node, loads, self.copies[end] = self.node, self._source(want, self.piece_tokens * _TOKEN_BYTES), 1
        try:
            async for region, _, fill in loads:
                data: Any = _Staged()
                await fill(data)
                if not want.hashes:  # A cached block is checked when a step reads it.
                    node.hooks.piece_read.fire(want.key, region.tokens, data[:])
                for _ in range(self.copies[end]):
                    end.send(Piece(region, data))
                self.copies[end], sent = 1, asyncio.Event()
                node.after(
                    node.timing.piece(node.address, end.far_address, want, len(region.tokens)), sent.set
                )
                await sent.wait()
            end.send(_ALL_SENT)
        except TransferError:
            pass
        finally:
            del self.copies[end]
            end.close()
            await loads.aclose()
