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
from kvworker.tensor_parallel.rank_link import RankLink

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
        adapter = await self._store.check(request.path, request.root, keeps=bool(request.root))
        if request.root:
            await self._on_all_ranks(adapter_of(adapter), None)
        return adapter

    def start_new(self) -> None:
        assert self._state.scheduler.lora
        for slot, adapter in self._state.scheduler.lora.take_loads():
            self._tasks.add(task := asyncio.create_task(self._fill(slot, adapter)))
            task.add_done_callback(self._tasks.discard)

    async def _fill(self, slot: int, adapter: Adapter) -> None:
        try:
            await self._on_all_ranks(adapter, slot)
        except Exception as error:  # Whatever went wrong, its sequences must not wait for ever.
            log.warning("cannot load an adapter: %s", error)
            self._state.finish_adapter_load(adapter, str(error) or repr(error))
        else:
            self._state.finish_adapter_load(adapter)
        self._changes.announce()

    async def _on_all_ranks(self, adapter: Adapter, slot: int | None) -> None:
        """It waits for all even if one fails, or a late copy could land in the slot's next use."""
        loads = [
            self._store.load(adapter, slot),
            *(link.ask("load_adapter", adapter, slot) for link in self._followers),
        ]
        for outcome in await asyncio.gather(*loads, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
