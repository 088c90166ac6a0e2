"""Prompts whose cached prefix is on its way to the device. No I/O.

This worker's own tiers come first, and then a peer's cache. Whatever fails to come is computed instead.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvengine.scheduling.scheduler import Scheduler
from kvengine.sequence import LOADING, Sequence
from kvrelay.blocks import KvGeometry, KvRegion
from kvrelay.v1 import worker_pb2 as pb
from kvtransfer.transfer import IncomingTransfer, Pull, Want, WithdrawnError

# Beyond the time to compute the prefix. A peer whose device hangs still answers pings.
_PATIENCE_SECONDS = 5.0


@dataclass
class _Peer:
    addresses: tuple[str, ...]
    is_prefetch: bool  # Its sequence only stands for the prefix, and must never take a step.
    tokens: int = 0
    seconds: float = 0


class LoadingSequences:
    def __init__(
        self,
        scheduler: Scheduler,
        geometries: list[KvGeometry],
        kv_id: str,
        report: Callable[[pb.Event], None],
    ) -> None:
        self.incoming: dict[str, IncomingTransfer] = {}
        self.bytes_received = 0
        self._scheduler, self._geometries, self.kv_id, self._report = scheduler, geometries, kv_id, report
        self._peers: dict[str, _Peer] = {}

    def expect(self, sequence: Sequence, prefix: pb.PeerPrefix, *, is_prefetch: bool = False) -> None:
        sequence.peer_blocks, self._peers[sequence.key] = (
            prefix.blocks,
            _Peer(tuple(prefix.addresses), is_prefetch),
        )

    def forget(self, key: str) -> None:
        self.incoming.pop(key, None)
        self._peers.pop(key, None)

    def advance(self, sequence: Sequence) -> Pull | None:
        """Call it when the scheduler has admitted a sequence, and when that one's copies have ended."""
        if sequence.status is not LOADING:
            self._end(sequence, has_failed=False)
        elif (load := self._scheduler.cache.loads[sequence]).copies:
            pass
        elif load.fetches and not load.has_failed:
            (group, tokens, hashes, _), peer = load.fetches[0], self._peers[sequence.key]
            self.incoming[sequence.key] = IncomingTransfer(self._geometries[group], tokens)
            peer.tokens += len(tokens) * (not group)
            seconds = _PATIENCE_SECONDS + self._scheduler.step_times.cost.chunk(0, tokens.stop)
            want = Want("", self.kv_id, tokens, None, group, tuple(hashes))
            return Pull(sequence.key, peer.addresses, want, seconds)
        else:
            self._end(sequence, has_failed=load.has_failed)
        return None

    def accept_piece(self, key: str, region: KvRegion, size: int) -> list[int]:
        self._transfer(key).accept(region, size)
        self.bytes_received += size
        return self.blocks_for_pull(key)

    def blocks_for_pull(self, key: str) -> list[int]:
        return self._scheduler.cache.loads[self._scheduler.held[key]].fetches[0].blocks

    def time_pull(self, key: str, seconds: float) -> None:
        if peer := self._peers.get(key):
            peer.seconds += seconds

    def pull_ended(self, key: str) -> Pull | None:
        self._transfer(key).end_of_stream()
        del self.incoming[key], self._scheduler.cache.loads[sequence := self._scheduler.held[key]].fetches[0]
        return self.advance(sequence)

    def pull_failed(self, key: str) -> None:
        if self.incoming.pop(key, None):
            self._end(self._scheduler.held[key], has_failed=True)

    def _end(self, sequence: Sequence, *, has_failed: bool) -> None:
        key, peer, sequence.peer_blocks = sequence.key, self._peers.get(sequence.key), 0
        if sequence.status is LOADING:
            if peer and peer.is_prefetch:  # They are no prompt's.
                self._scheduler.cache.loads[sequence].tokens.clear()
            self._scheduler.end_load(sequence, has_failed=has_failed)
        if peer and peer.is_prefetch:
            self._report(pb.Event(key=key, dropped=pb.Event.Dropped()))
        elif not has_failed:
            admitted = pb.Event.Admitted(cached_tokens=sequence.computed)
            if self._peers.pop(key, None) and peer and peer.tokens:
                admitted.fetch_seconds_per_token = peer.seconds / peer.tokens
            self._report(pb.Event(key=key, admitted=admitted))

    def _transfer(self, key: str) -> IncomingTransfer:
        if key not in self.incoming:
            raise WithdrawnError(f"{key} was released")
        return self.incoming[key]
