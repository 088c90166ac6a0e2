"""The LoRA adapters that requests may name: those of --lora-modules, under what admins have changed since.

A router reads no adapter. Workers check one and give its id, and each job then names that version.
"""

import asyncio
import logging
import random
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from contextlib import suppress

from kvrelay.errors import (
    AbortedError,
    ForbiddenError,
    InvalidRequestError,
    KvrelayError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)
from kvrelay.settings import ADAPTER_NAME, ADAPTER_NAME_FORM, Settings
from kvrelay.tasks import all_or_none
from kvrelay.v1 import worker_pb2 as pb
from router.connections import WorkerConnections
from router.dispatch.workers import WorkerView
from router.limits.access import Caller
from router.limits.validation import check_path

log = logging.getLogger(__name__)

# Then its name: one that an admin has loaded or unloaded. Then NAME=PATH: what was last found there.
_KEY, _LISTED = "adapter ", "listed "
_READING_SECONDS = 600
# For so long, a broken stream can be resumed on a version that has been replaced or unloaded.
_RESUMING_SECONDS = 600
_WORKERS_TO_ASK = 3
_NO_WORKER = "no worker with --enable-lora can be reached"


class Adapters:
    def __init__(
        self,
        settings: Settings,
        model_names: Collection[str],
        connections: WorkerConnections,
        workers: Iterable[WorkerView],
    ) -> None:
        self._root, self._model_names = settings.lora_root, model_names
        self._connections, self._workers = connections, workers
        self._listed = settings.lora_paths
        # None for a listed one that no worker has checked yet.
        self._served: dict[str, pb.Adapter | None] = dict.fromkeys(self._listed)
        # Replaced and unloaded versions, by name and id, each with the time until which streams resume on it.
        self._former = OrderedDict[tuple[str, str], tuple[pb.Adapter, float]]()
        self._checks: dict[str, asyncio.Task[pb.Adapter]] = {}
        self._checking_all: asyncio.Task[None] | None = None
        connections.gossip.on_change.append(self._note)

    def names(self, caller: Caller) -> list[str]:
        return [*filter(caller.may_use, self._served)]

    def has(self, name: str, caller: Caller, version: str = "") -> bool:
        return (name in self._served or (name, version) in self._former) and caller.may_use(name)

    def names_of(self, ids: Collection[str]) -> list[str]:
        former = (name for name, version in self._former if version in ids)
        return sorted({*former, *(name for name, one in self._served.items() if one and one.id in ids)})

    async def find(self, name: str, version: str = "") -> pb.Adapter:
        """It must be one that `has` allows."""
        if former := self._former.get((name, version)):
            return former[0]
        adapter = self._served[name] or await self._check_listed(name)
        if version not in ("", adapter.id):
            raise AbortedError(f"the version of {name} that this reply began on has been replaced")
        return adapter

    def tick(self) -> None:
        while self._former and next(iter(self._former.values()))[1] < time.monotonic():
            self._former.popitem(last=False)
        if self._listed and not self._checking_all and self._addresses():
            self._checking_all = asyncio.create_task(self._check_all_listed())

    async def load(self, name: str, path: str, *, replaces: bool) -> None:
        """Nothing changes unless every worker that this router uses has read it."""
        self._check_allowed()
        if not ADAPTER_NAME.fullmatch(name):
            raise InvalidRequestError(f"lora_name: {ADAPTER_NAME_FORM}")
        if name in self._model_names:
            raise InvalidRequestError(f"lora_name: {name} is the model's own name")
        check_path("lora_path", path)
        self._check_free(name, replaces)
        request = pb.CheckAdapterRequest(path=path, root=str(self._root))
        try:
            answers = await all_or_none(*(self._ask(one, request) for one in self._addresses()))
        except StartupError as error:
            raise InvalidRequestError(f"lora_path: {error}") from None
        if not (found := {one.id: one for one in answers if one}):
            raise UnavailableError(_NO_WORKER)
        if len(found) > 1:
            raise InvalidRequestError(f"lora_path: the workers find different adapters at {path}")
        self._check_free(name, replaces)
        await self._connections.publish(pb.Fact(key=_KEY + name, adapter=found.popitem()[1]))

    async def unload(self, name: str) -> None:
        self._check_allowed()
        if name not in self._served:
            raise UnknownModelError(f"lora_name: no adapter is named {name[:100]!r}")
        await self._connections.publish(pb.Fact(key=_KEY + name))

    def _check_allowed(self) -> None:
        if not self._root:
            raise ForbiddenError("adapters can be loaded and unloaded only if the router has --lora-root")

    def _check_free(self, name: str, replaces: bool) -> None:
        if name in self._served and not replaces:  # Operators written for vLLM look for these words.
            raise InvalidRequestError(
                f"lora_name: {name} has already been loaded; set load_inplace to replace it"
            )

    def _note(self, fact: pb.Fact) -> None:
        name, _, path = fact.key.partition(" ")[2].partition("=")
        is_listed = fact.key.startswith(_LISTED) and self._is_listed(name) and self._listed[name] == path
        if not (is_listed or fact.key.startswith(_KEY)):
            return
        if old := self._served.get(name):
            self._former.pop((name, old.id), None)
            self._former[name, old.id] = old, time.monotonic() + _RESUMING_SECONDS
        if fact.HasField("adapter"):
            self._served[name] = fact.adapter
            self._former.pop((name, fact.adapter.id), None)
        else:
            self._served.pop(name, None)

    def _is_listed(self, name: str) -> bool:
        """And no admin has changed it."""
        return name in self._listed and _KEY + name not in self._connections.gossip.facts

    def _addresses(self) -> list[str]:
        return [one.address for one in self._workers if one.info.max_loras and not one.is_draining]

    async def _ask(self, address: str, request: pb.CheckAdapterRequest) -> pb.Adapter | None:
        answer = await self._connections.ask(address, "CheckAdapter", request, _READING_SECONDS)
        return answer.adapter if answer else None

    async def _check_all_listed(self) -> None:
        """If the files have changed since other routers started, this brings them to the new version too."""
        for name in filter(self._is_listed, self._listed):
            with suppress(KvrelayError):
                await self._check_listed(name)

    async def _check_listed(self, name: str) -> pb.Adapter:
        if name not in self._checks:
            self._checks[name] = asyncio.create_task(self._ask_any(name))
            self._checks[name].add_done_callback(lambda _: self._checks.pop(name))
        return await asyncio.shield(self._checks[name])

    async def _ask_any(self, name: str) -> pb.Adapter:
        request, addresses = pb.CheckAdapterRequest(path=self._listed[name]), self._addresses()
        fault: KvrelayError = UnavailableError(_NO_WORKER)
        for address in random.sample(addresses, min(len(addresses), _WORKERS_TO_ASK)):
            try:
                if adapter := await self._ask(address, request):
                    if self._is_listed(name) and adapter != self._served[name]:
                        await self._connections.publish(
                            pb.Fact(key=f"{_LISTED}{name}={request.path}", adapter=adapter)
                        )
                    return adapter
            except StartupError as error:
                fault = AbortedError(f"the adapter {name} cannot be loaded: {error}")
        log.error("%s", fault)
        raise fault
