"""Runs a worker's transfers, on all its ranks. A transfer has arrived when every rank has its heads."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import cast

from decode_worker.incoming import IncomingSequences
from decode_worker.receiving import receive_kv
from kvengine.cache.tiers import Place
from kvengine.sequence import Sequence as Offered
from kvrelay.tasks import all_or_none
from kvtransfer.pieces import Peers
from kvtransfer.shard import KvShard
from kvtransfer.transfer import Pull, TransferError, Want, WithdrawnError
from kvworker.changes import Changes
from kvworker.state import WorkerState
from kvworker.tensor_parallel.rank_link import RankLink
from prefill_worker.loading import LoadingSequences
from prefill_worker.sending import CachedBlocks, cached_places, on_offer, send_kv

log = logging.getLogger(__name__)


class Transfers:
    def __init__(
        self,
        shards: list[KvShard],
        cached: CachedBlocks,
        state: WorkerState,
        changes: Changes,
        peers: Peers,
        followers: Sequence[RankLink],
        prepare: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`prepare` takes a sequence's key before its KV is pulled, and may drop the sequence."""
        self._prepare = prepare
        self._state, self._changes, self._followers = state, changes, followers
        self._receive_kv = partial(receive_kv, shards, peers)
        peers.offer(partial(send_kv, shards, cached, self))
        self._pulls: dict[asyncio.Task[None], Pull] = {}
        self._fetching: dict[str, Pull] = {}  # Those whose blocks other ranks may be writing.
        for link in followers:
            link.handler = self

    def start(self, pull: Pull) -> None:
        self._pulls[task := asyncio.create_task(self._receive(pull))] = pull
        task.add_done_callback(self._pulls.pop)

    def cancel_released(self) -> None:
        """Call it before telling the other ranks anything that could reuse a released sequence's blocks."""
        for pull in [one for one in self._fetching.values() if not self._is_wanted(one)]:
            del self._fetching[pull.key]
            for link in self._followers:
                link.tell("stop_fetching", pull.key)
        for task, pull in self._pulls.items():
            if not self._is_wanted(pull):
                task.cancel()

    async def places(self, want: Want, bytes_sent: int) -> list[Place]:
        if bytes_sent:
            self._state.kv_bytes_sent += bytes_sent
            self._changes.announce()
        return cached_places(self._state.scheduler, self._state.kv_id, want)

    async def stored(self, want: Want, beyond: int) -> tuple[int, list[int]]:
        while (sequence := self._on_offer(want)).computed <= beyond:
            await self._changes.wait()
        return min(sequence.computed, want.tokens.stop), self._state.scheduler.cache.blocks_of(
            sequence, want.group
        )

    async def confirm_read(self, want: Want, size: int) -> None:
        self._on_offer(want)
        self._state.kv_bytes_sent += size

    def _on_offer(self, want: Want) -> Offered:
        return on_offer(self._state.scheduler, self._state.kv_id, want)

    def _receiver_of(self, pull: Pull) -> IncomingSequences | LoadingSequences:
        return self._state.loader if pull.want.hashes else self._state.receiver

    def _is_wanted(self, pull: Pull) -> bool:
        return pull.key in self._receiver_of(pull).incoming

    async def _receive(self, first: Pull) -> None:
        key, pull, receiver = first.key, cast(Pull | None, first), self._receiver_of(first)
        try:
            if self._prepare:
                await self._prepare(key)
            while pull and self._is_wanted(pull):
                await self._fetch(pull)
                pull = receiver.pull_ended(key)
        except Exception as error:  # Whatever went wrong, the router must hear of it.
            if not isinstance(error, WithdrawnError):
                log.warning(
                    "transfer of %s failed: %s", key, error, exc_info=not isinstance(error, TransferError)
                )
            receiver.pull_failed(key)
        self._changes.announce()

    async def _fetch(self, pull: Pull) -> None:
        self.cancel_released()
        receiver, clock, self._fetching[pull.key] = (
            self._receiver_of(pull),
            asyncio.get_running_loop().time,
            pull,
        )
        blocks, started = receiver.blocks_for_pull(pull.key), clock()
        others = [link.ask("fetch", pull, blocks) for link in self._followers]
        try:
            async with asyncio.timeout(pull.most_seconds):
                _, *sizes = await all_or_none(
                    self._receive_kv(pull, partial(receiver.accept_piece, pull.key)), *others
                )
        except TimeoutError:
            raise TransferError("the source is too slow") from None
        finally:
            receiver.time_pull(pull.key, clock() - started)
        self._fetching.pop(pull.key, None)
        receiver.bytes_received += sum(sizes)
