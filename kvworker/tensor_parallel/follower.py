"""A tensor-parallel worker's rank after the first. It only runs the first one's steps, on its own heads."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from decode_worker.receiving import receive_kv
from kvengine.cache.tiers import Copy, Place
from kvengine.engine import Engine
from kvengine.plan import Plan
from kvengine.sequence import Adapter
from kvrelay.blocks import KvRegion
from kvtransfer.shard import shards_of
from kvtransfer.transfer import IncomingTransfer, Pull, TransferError, Want, WithdrawnError
from kvtransfer.transport import Transport
from kvworker.lora.store import AdapterStore
from kvworker.tensor_parallel.plan_packing import PackedPlan, PlanUnpacker
from kvworker.tensor_parallel.rank_link import RankLink
from kvworker.tiers.copies import Copied
from kvworker.tiers.store import TierStore
from kvworker.weights.rank import RankWeights
from prefill_worker.sending import send_kv


class Follower:
    def __init__(self, engine: Engine, transport: Transport, link: RankLink) -> None:
        self._runner, self._link, self._launcher = engine.runner, link, ThreadPoolExecutor(1, "step")
        self._shards, self._transport = shards_of(engine), transport
        self._store, self._unpacker, self._drafter = TierStore(engine), PlanUnpacker(), engine.drafter
        transport.offer(partial(send_kv, self._shards, self._store, self))
        self._fetches: dict[str, asyncio.Task[int]] = {}
        self.failure: Future[None] = Future()  # After one, its pool is no longer like the others'.
        self._adapters = AdapterStore(engine) if engine.runner.lora else None
        self._weights = weights = RankWeights(engine, self._launcher)
        self.discard_weights, self.adopt_weights = weights.discard, weights.adopt_staged
        self.set_asleep, self.make_ready = weights.set_asleep, weights.make_ready
        link.handler = self

    def launch(self, packed: PackedPlan) -> None:
        self._launcher.submit(self._launch, self._unpacker.unpack(packed)).add_done_callback(self._check)

    def launch_mtp_head(self, packed: PackedPlan) -> None:
        """Alone, so that the first rank can time it."""
        assert self._drafter
        plan = self._unpacker.unpack(packed)
        self._launcher.submit(self._drafter.runner.launch, plan).add_done_callback(self._check)

    def load_adapter(self, adapter: Adapter, slot: int | None, in_use: set[str]) -> Awaitable[None]:
        assert self._adapters
        return self._adapters.load(adapter, slot, in_use)

    async def stage_weights(self, folder: Path) -> int:
        """Gives this rank's part of their fingerprint."""
        return int((await self._weights.stage(folder)).fingerprint(lambda own: [own]), 16)

    def open_disk(self, folder: Path) -> None:
        with suppress(OSError):  # Each copy to the disk then fails, and says so.
            self._store.open_disk(folder)

    def erase_disk(self, kv_id: str) -> None:
        self._store.erase_disk(kv_id)

    def copy(self, copy: Copy) -> Awaitable[Copied]:
        return self._store.copy(copy)

    def fetch(self, pull: Pull, blocks: list[int]) -> Awaitable[int]:
        task = self._fetches[pull.key] = asyncio.create_task(self._fetch(pull, blocks))
        return task

    def stop_fetching(self, key: str) -> None:
        if task := self._fetches.pop(key, None):
            task.cancel()

    def places(self, want: Want, bytes_sent: int) -> Awaitable[list[Place]]:
        return self._link.ask("places", want, bytes_sent)

    def stored(self, want: Want, beyond: int) -> Awaitable[tuple[int, list[int]]]:
        return self._link.ask("stored", want, beyond)

    def confirm_read(self, want: Want, size: int) -> Awaitable[None]:
        return self._link.ask("confirm_read", want, size)

    def _launch(self, plan: Plan) -> None:
        self._runner.launch(self._drafter.fill(plan, self._runner)[0] if self._drafter else plan)

    async def _fetch(self, pull: Pull, blocks: list[int]) -> int:
        transfer = IncomingTransfer(self._shards[pull.want.group].store.geometry, pull.want.tokens)

        def accept(region: KvRegion, size: int) -> list[int]:
            if pull.key not in self._fetches:  # A cancellation takes effect only later.
                raise WithdrawnError(f"{pull.key} was released")
            transfer.accept(region, size)
            return blocks

        try:
            size = await receive_kv(self._shards, self._transport, pull, accept)
            transfer.end_of_stream()
        except TransferError:
            raise
        except Exception as error:  # It might not survive being pickled.
            raise TransferError(repr(error)) from error
        finally:
            self._fetches.pop(pull.key, None)
        return size

    def _check(self, step: Future[Any]) -> None:
        if error := step.exception():
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)
