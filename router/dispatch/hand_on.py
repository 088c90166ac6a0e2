"""Has other workers prefetch a draining worker's hottest prefixes, one after another. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvrelay.blocks import short_hash
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.workers import WorkerView

_MOST_SECONDS = 5  # For which that may delay its exit.
_MOST_TARGETS = 8


@dataclass
class _HandOn:
    key: str  # The draining worker stays until this is released.
    prefixes: deque[pb.Prefix]
    targets: deque[WorkerView]
    deadline: float
    prefetch: tuple[WorkerView, str] | None = None


class HandOns:
    def __init__(self, workers: Iterable[WorkerView], send: Callable[[WorkerView, pb.Command], None]) -> None:
        self._workers, self._send, self._numbers = workers, send, itertools.count()
        self.by_source: dict[WorkerView, _HandOn] = {}

    def on_event(self, worker: WorkerView, event: pb.Event, now: float) -> None:
        if event.HasField("hot_prefixes"):
            peers = (one for one in self._workers if one.cache_id == worker.cache_id and one.is_open)
            targets = sorted(peers, key=lambda one: (one.is_for_batch != worker.is_for_batch, one.sequences))
            prefixes = deque(event.hot_prefixes.prefixes)
            self.by_source[worker] = _HandOn(
                event.key, prefixes, deque(targets[:_MOST_TARGETS]), now + _MOST_SECONDS
            )
            self._go_on(worker)
        for source in [
            source for source, one in self.by_source.items() if one.prefetch == (worker, event.key)
        ]:
            self._go_on(source)

    def remove_worker(self, worker: WorkerView) -> None:
        self.by_source.pop(worker, None)
        for source, one in list(self.by_source.items()):
            one.targets = deque(target for target in one.targets if target is not worker)
            if one.prefetch and one.prefetch[0] is worker:
                self._go_on(source)

    def tick(self, now: float) -> None:
        for source in [source for source, one in self.by_source.items() if one.deadline <= now]:
            self._end(source)

    def _go_on(self, source: WorkerView) -> None:
        one = self.by_source[source]
        targets = one.targets = deque(target for target in one.targets if target.is_open)
        while targets and one.prefixes:
            prefix = one.prefixes.popleft()
            if not any(short_hash(prefix.block_hashes[-1]) in target.cached for target in targets):
                targets.rotate(-1)
                one.prefetch = target, key = targets[-1], f"{source.id} prefix {next(self._numbers)}"
                peer = pb.PeerPrefix(addresses=source.addresses, blocks=len(prefix.block_hashes))
                self._send(
                    target, pb.Command(key=key, prefetch=pb.Command.Prefetch(peer_prefix=peer, prefix=prefix))
                )
                return
        self._end(source)

    def _end(self, source: WorkerView) -> None:
        self._send(source, pb.Command(key=self.by_source.pop(source).key, release=pb.Command.Release()))
