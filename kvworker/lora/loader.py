"""Loads adapters on all of a worker's ranks, as its scheduler and its routers ask."""

import asyncio
import logging
from collections.abc import Sequence

from kvengine.engine import Engine
from kvengine.sequence import Adapter
from kvrelay.v1 import worker_pb2 as pb
from kvworker.changes import Changes
from kvworker.lora.store import AdapterStore
from kvworker.state import WorkerState, adapter_of
from kvworker.tensor_parallel.rank_link import RankLink, on_all_ranks

log = logging.getLogger(__name__)


class AdapterLoader:
    def __init__(
        self, engine: Engine, state: WorkerState, changes: Changes, followers: Sequence[RankLink]
    ) -> None:
        self._store, self._state, self._changes, self._followers = (
            AdapterStore(engine),
            state,
            changes,
            followers,
        )
        self._tasks: set[asyncio.Task[None]] = set()

    async def check(self, request: pb.CheckAdapterRequest) -> pb.Adapter:
        """One that is loaded at run time is kept, since its files may be overwritten by its next version."""
        adapter, packed = await self._store.check(request.path, request.root)
        if request.root:
            self._store.keep(adapter.id, packed, self._in_use())
            await self._on_all_ranks(adapter_of(adapter), None)
        return adapter

    async def prepare(self, key: str) -> None:
        """Reads an incoming sequence's adapter, so that its source keeps it if that fails."""
        scheduler = self._state.scheduler
        adapter = scheduler.held[key].adapter if key in scheduler.held else None
        is_needed = scheduler.lora and adapter not in scheduler.lora.ready
        if adapter and is_needed and (fault := await self._try(adapter, None)):
            self._state.drop_users_of(adapter, fault)

    def start_new(self) -> None:
        assert self._state.scheduler.lora
        for slot, adapter in self._state.scheduler.lora.take_loads():
            self._tasks.add(task := asyncio.create_task(self._fill(slot, adapter)))
            task.add_done_callback(self._tasks.discard)

    async def _fill(self, slot: int, adapter: Adapter) -> None:
        assert self._state.scheduler.lora
        fault = await self._try(adapter, slot)
        self._state.scheduler.lora.finish_load(adapter, has_failed=bool(fault))
        if fault:
            self._state.drop_users_of(adapter, fault)
        self._changes.announce()

    async def _try(self, adapter: Adapter, slot: int | None) -> str:
        """Returns any fault. Whatever it is, the adapter's sequences must not wait for ever."""
        try:
            await self._on_all_ranks(adapter, slot)
        except Exception as error:
            log.warning("cannot load an adapter: %s", error)
            return str(error) or repr(error)
        return ""

    async def _on_all_ranks(self, adapter: Adapter, slot: int | None) -> None:
        arguments = adapter, slot, self._in_use()
        await on_all_ranks(self._store.load(*arguments), self._followers, "load_adapter", *arguments)

    def _in_use(self) -> set[str]:
        return {one.adapter.id for one in self._state.scheduler.sequences if one.adapter}
