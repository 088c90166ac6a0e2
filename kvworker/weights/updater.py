"""Brings a worker to the weights, and the sleep or waking, that the cluster's facts ask for.

    stage, while serving --> every router has let go --> links end --> overwrite --> routers link again

A router lets go once none of its streams needs these weights, even to fail over. It then meets the worker
afresh, with its new ids and an empty cache.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kvengine.engine import Engine
from kvengine.ids import ids_of
from kvrelay.blocks import DEVICE
from kvrelay.errors import StartupError
from kvrelay.facts import Goal
from kvrelay.files import folder_within
from kvrelay.gossip import Gossip
from kvrelay.tasks import until_one_ends
from kvrelay.v1 import worker_pb2 as pb
from kvworker.changes import Changes
from kvworker.state import WorkerState
from kvworker.tensor_parallel.rank_link import RankLink, on_all_ranks
from kvworker.weights.rank import RankWeights

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_STAGED_SECONDS = 600  # The router that had them staged may have been lost.


class Updater:
    def __init__(
        self,
        engine: Engine,
        own: RankWeights,
        followers: Sequence[RankLink],
        info: pb.WorkerInfo,
        state: WorkerState,
        gossip: Gossip,
        changes: Changes,
        forget_kv: Callable[[str], None],
    ) -> None:
        """It changes `info`. `forget_kv` takes the new KV id."""
        self.let_go_versions = dict[Hashable, int]()  # The goal's, for each router that follows the facts.
        self._engine, self._own, self._followers, self._info = engine, own, followers, info
        self._state, self._gossip, self._changes, self._forget_kv = state, gossip, changes, forget_kv
        self._staging, self._staged = asyncio.Lock(), ""  # Its digest.
        self._expiry: asyncio.TimerHandle | None = None
        self._has_news, self._takes_links, self._closing = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._takes_links.set()
        self._fault: tuple[int, str] | None = None  # With the version that met it.
        gossip.on_change.append(lambda _: self._has_news.set())

    async def link(self, converse: Callable[[], Awaitable[None]]) -> None:
        """A router's link begins only between two changes, and ends at the next."""
        while not self._takes_links.is_set():
            await self._takes_links.wait()
        closing = self._closing
        await until_one_ends(converse(), closing.wait())

    async def stage(self, path: str, root: str) -> pb.Checkpoint:
        """With no path, it drops what is staged, unless a fact names that."""
        async with self._staging:
            if not path:
                self._expire()
                return pb.Checkpoint()
            folder = await asyncio.to_thread(folder_within, root, path, "--weight-update-root")
            await self._stage(folder)
            return pb.Checkpoint(path=str(folder), digest=self._staged)

    @property
    def fault(self) -> str:
        """Why it cannot meet its goal."""
        return self._fault[1] if self._fault and self._fault[0] == self._goal.version else ""

    async def settled(self, facts: Iterable[pb.Fact]) -> None:
        """Returns once it has met those or later ones, or has a fault."""
        self._gossip.learn(facts)
        self._changes.announce()
        while not (self._takes_links.is_set() and (self.fault or self._goal.is_met_by(self._info))):
            await self._changes.wait()

    async def run(self) -> NoReturn:
        while True:
            self._has_news.clear()
            if (goal := self._goal).is_met_by(self._info):
                if self._staged == self._info.kv_traits["weights"] and not self._staging.locked():
                    self._discard()
            # A folder may come back. But to try waking unasked would take memory from a trainer.
            elif not (self.fault and self._info.is_asleep):
                try:
                    await self._meet(goal)
                except StartupError as error:
                    log.error("this worker takes no requests: %s", error)
                    self._fault = goal.version, f"{self._info.id}: {error}"
                    self._takes_links.set()
                self._changes.announce()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _RETRY_SECONDS)

    @property
    def _goal(self) -> Goal:
        return Goal.of(self._info, self._gossip.facts)

    async def _meet(self, goal: Goal) -> None:
        """It gives up if the goal changes first. While it waits, a later update may stage other weights."""
        while self._goal.version == goal.version:
            async with self._staging:
                if (new := goal.checkpoint) and self._staged != new.digest:
                    await self._stage(Path(new.path))
                    if self._staged != new.digest:
                        self._discard()
                        raise StartupError(f"{new.path} has changed since the weights were updated from it")
                if self._goal.version == goal.version and self._is_let_go(goal):
                    await self._change(goal)
                    return
            while self._goal.version == goal.version and not self._is_let_go(goal):
                await self._changes.wait()

    def _is_let_go(self, goal: Goal) -> bool:
        return self._state.is_idle and all(one == goal.version for one in self.let_go_versions.values())

    async def _change(self, goal: Goal) -> None:
        info, state = self._info, self._state
        self._takes_links.clear()
        self._closing.set()
        self._closing = asyncio.Event()
        while state.reports.has_routers or not state.is_idle:
            await self._changes.wait()
        if goal.checkpoint:
            info.kv_traits["weights"] = goal.checkpoint.digest
            info.weights_id, info.kv_id, info.numerics_id = ids_of(
                dict(info.kv_traits), self._engine.numerics
            )
            self._staged = ""
            self._own.adopt_staged()
            self._tell("adopt_weights")
        self._forget_kv(info.kv_id)
        while any(DEVICE in (copy.source, copy.target) for copy in state.tiers.copies):
            await self._changes.wait()
        try:
            await self._set_asleep(goal.is_asleep)
            if not goal.is_asleep:
                await on_all_ranks(self._own.make_ready(), self._followers, "make_ready")
        except StartupError:
            await self._set_asleep(True)
            raise
        self._fault = None
        self._takes_links.set()
        log.info(
            "%s is %s the weights %s",
            info.id,
            "asleep, with" if goal.is_asleep else "serving",
            info.weights_id,
        )

    async def _set_asleep(self, is_asleep: bool) -> None:
        await on_all_ranks(self._own.set_asleep(is_asleep), self._followers, "set_asleep", is_asleep)
        self._info.is_asleep = is_asleep

    async def _stage(self, folder: Path) -> None:
        self._discard()
        try:
            weights, *others = await on_all_ranks(
                self._own.stage(folder), self._followers, "stage_weights", folder
            )
            self._staged = weights.fingerprint(lambda own: [own, *others])
        finally:
            if not self._staged:
                self._discard()
        self._expiry = asyncio.get_running_loop().call_later(_STAGED_SECONDS, self._expire)

    def _expire(self) -> None:
        if not ((wanted := self._goal.checkpoint) and wanted.digest == self._staged):
            self._discard()

    def _discard(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._staged = ""
        self._own.discard()
        self._tell("discard_weights")

    def _tell(self, method: str) -> None:
        for link in self._followers:
            link.tell(method)
