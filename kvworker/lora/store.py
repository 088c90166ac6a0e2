"""One rank's adapters in host memory. Reading and copying happen on other threads, so steps go on."""

import asyncio
from collections import OrderedDict
from collections.abc import Container

from kvengine.engine import Engine
from kvengine.models.layers.lora import PackedAdapter
from kvengine.models.loader.adapters import AdapterFiles
from kvengine.sequence import Adapter
from kvrelay.errors import StartupError, explained
from kvrelay.v1 import worker_pb2 as pb
from kvworker.background import background_threads
from kvworker.lora.files import folder_of, locate, warn_if_for_another

_READERS = 4


class AdapterStore:
    def __init__(self, engine: Engine) -> None:
        assert engine.runner.lora
        self._engine, self._lora = engine, engine.runner.lora
        self._kept = OrderedDict[str, PackedAdapter]()  # By id, the least recently used first.
        self._reads: dict[Adapter, asyncio.Future[PackedAdapter]] = {}
        # Apart, so that a slow disk or hub holds up no adapter that is at hand.
        self._readers, self._copier = background_threads(_READERS, "adapters"), background_threads(1, "slots")

    async def check(self, path: str, root: str) -> tuple[pb.Adapter, PackedAdapter]:
        def read() -> tuple[pb.Adapter, PackedAdapter]:
            files = self._files(*(place := locate(path, root)))
            files.check_copies()
            warn_if_for_another(files, path, self._engine.settings)
            adapter_id, packed = files.read(self._lora.pack)
            return pb.Adapter(id=adapter_id, path=place[0], revision=place[1], rank=files.rank), packed

        return await asyncio.wrap_future(self._readers.submit(read))

    async def load(self, adapter: Adapter, slot: int | None, in_use: Container[str]) -> None:
        """With no slot, only into host memory."""
        if (packed := self._kept.get(adapter.id)) is None:
            if adapter not in self._reads:
                self._reads[adapter] = asyncio.wrap_future(self._readers.submit(self._read_again, adapter))
                self._reads[adapter].add_done_callback(lambda _: self._reads.pop(adapter))
            packed = await asyncio.shield(self._reads[adapter])
        self.keep(adapter.id, packed, in_use)
        if slot is not None:
            await asyncio.wrap_future(self._copier.submit(self._lora.put, slot, packed))

    def keep(self, adapter_id: str, packed: PackedAdapter, in_use: Container[str]) -> None:
        """Those `in_use` go last, since their files may have been overwritten."""
        self._kept[adapter_id] = packed
        self._kept.move_to_end(adapter_id)
        if len(self._kept) > self._engine.settings.cpu_loras:
            del self._kept[min([*self._kept][:-1], key=in_use.__contains__)]

    def _read_again(self, adapter: Adapter) -> PackedAdapter:
        adapter_id, packed = self._files(adapter.path, adapter.revision).read(self._lora.pack)
        if adapter_id != adapter.id:
            raise StartupError(
                f"{adapter.path} has changed since it was loaded; load it again, or if it is one of "
                "--lora-modules, restart a router"
            )
        return packed

    def _files(self, path: str, revision: str) -> AdapterFiles:
        engine = self._engine
        with explained(f"cannot read {path}"):
            return AdapterFiles(folder_of(path, revision), engine.folder, engine.spec, self._lora.limits)
