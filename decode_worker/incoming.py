"""Sequences whose KV is on its way here. No I/O.

Blocks are reserved at once, or the transfer is refused. The sequence runs when all its KV has arrived and
the router has handed it over, in either order. Windows or recurrent state come last, from the paused source.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvengine.scheduling.scheduler import Scheduler
from kvengine.sequence import Sequence
from kvrelay.blocks import KvGeometry, KvRegion
from kvrelay.v1 import worker_pb2 as pb
from kvtransfer.transfer import IncomingTransfer, Pull, Want, WithdrawnError


@dataclass
class _Incoming:
    source_addresses: tuple[str, ...]
    source_key: str
    transfer: IncomingTransfer
    group: int = 0  # Of that transfer.
    new_token_ids: list[int] | None = None  # Given by the router, with ownership.


class IncomingSequences:
    def __init__(
        self,
        scheduler: Scheduler,
        geometries: list[KvGeometry],
        kv_id: str,
        report: Callable[[pb.Event], None],
    ) -> None:
        self.incoming: dict[str, _Incoming] = {}
        self.bytes_received = self.tokens_received = 0
        self._scheduler, self._geometries, self.kv_id, self._report = scheduler, geometries, kv_id, report

    def begin(self, sequence: Sequence, order: pb.Command.Receive) -> Pull | None:
        """Once it has blocks. Only what the prefix cache lacks is pulled."""
        transfer = IncomingTransfer(self._geometries[0], range(sequence.computed, len(sequence)))
        addresses = order.source_address, *order.source_rank_addresses
        self.incoming[sequence.key] = _Incoming(addresses, order.source_key, transfer)
        return None if sequence in self._scheduler.cache.loads else self._pull(sequence.key)

    def blocks_saved(self, sequence: Sequence) -> Pull | None:
        """What its blocks held before is in host memory now."""
        self._scheduler.cache.finish_load(sequence)
        return self._pull(sequence.key)

    def hand_over(self, key: str, new_token_ids: list[int]) -> Pull | None:
        self.incoming[key].new_token_ids = new_token_ids
        return self._advance(key)

    def accept_piece(self, key: str, region: KvRegion, size: int) -> list[int]:
        """Checks a piece, and returns the blocks to write it to before anything else happens."""
        self._transfer(key).accept(region, size)
        self.bytes_received += size
        return self.blocks_for_pull(key)

    def blocks_for_pull(self, key: str) -> list[int]:
        return self._scheduler.cache.blocks_of(self._scheduler.held[key], self.incoming[key].group)

    def time_pull(self, key: str, seconds: float) -> None:
        """The router times a hand-off itself, since most of it hides behind the prefill."""

    def pull_ended(self, key: str) -> Pull | None:
        transfer = self._transfer(key)
        transfer.end_of_stream()
        group = self.incoming[key].group
        self.tokens_received += len(transfer.tokens) * (not group)
        # One short keeps the router from releasing the source while a group is missing.
        tokens = transfer.tokens.stop - (group + 1 < len(self._geometries))
        self._report(pb.Event(key=key, arrived=pb.Event.Arrived(tokens=tokens)))
        return self._advance(key)

    def pull_failed(self, key: str) -> None:
        if key in self.incoming:
            self._report(pb.Event(key=key, dropped=pb.Event.Dropped(move_failed=True)))

    def _advance(self, key: str) -> Pull | None:
        """If the source decoded on meanwhile, as in a migration, the KV of those tokens is pulled too."""
        incoming, known = self.incoming[key], len(self._scheduler.held[key])
        if not incoming.transfer.arrived or incoming.new_token_ids is None:
            return None
        *decoded, last = incoming.new_token_ids
        if not decoded and not incoming.group and (bounded := self._scheduler.cache.bounded):
            bounded.receive(self._scheduler.held[key])
            incoming.group, incoming.transfer = (
                1,
                IncomingTransfer(self._geometries[1], bounded.tokens_to_send(known)),
            )
            return self._pull(key)
        if not decoded:
            del self.incoming[key]
            self._scheduler.resume(key, [last])
        elif self._scheduler.extend_reserved(key, decoded):
            incoming.new_token_ids = [last]
            incoming.transfer = IncomingTransfer(self._geometries[0], range(known, known + len(decoded)))
            return self._pull(key)
        else:
            self._report(pb.Event(key=key, dropped=pb.Event.Dropped()))
        return None

    def _pull(self, key: str) -> Pull | None:
        incoming = self.incoming[key]
        if not (tokens := incoming.transfer.tokens):
            return self.pull_ended(key)
        want = Want(incoming.source_key, self.kv_id, tokens, group=incoming.group)
        return Pull(key, incoming.source_addresses, want)

    def _transfer(self, key: str) -> IncomingTransfer:
        if key not in self.incoming:
            raise WithdrawnError(f"{key} was released")
        return self.incoming[key].transfer
