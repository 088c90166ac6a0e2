"""One rank's weights: stages new ones in host memory, writes them over the old, sleeps and wakes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import torch

from kvengine.distributed.group import Group
from kvengine.engine import Engine
from kvengine.models.decoder import Decoder
from kvengine.models.holdings import Staged
from kvengine.models.loader.shards import INDEX, WHOLE, Shards
from kvengine.models.loader.unwritten import check_written
from kvengine.models.loader.weights import Destination, Weights, open_weights
from kvengine.platform import heap
from kvrelay.errors import StartupError, explained
from kvrelay.tokenizer_id import tokenizer_id
from kvworker.background import background_threads


class RankWeights:
    def __init__(self, engine: Engine, step_thread: Executor) -> None:
        self._engine, self._step_thread, self._reader = engine, step_thread, background_threads(1, "weights")
        self._runners = [engine.runner, *([engine.drafter.runner] if engine.drafter else [])]
        self._staged: Staged | None = None
        self._adopted: Staged | None = None  # Those that are served from the next waking on.
        self._is_offloaded = self._lacks_graphs = False

    async def stage(self, folder: Path) -> Weights:
        """Reads and checks all of a checkpoint, while steps go on."""
        self._staged = None
        try:
            self._staged, weights = await asyncio.wrap_future(self._reader.submit(self._read, folder))
        finally:
            if self._is_offloaded:  # Rounding has used the device.
                await asyncio.to_thread(self._engine.hardware.device.give_back_memory)
        return weights

    def discard(self) -> None:
        self._staged = None
        self._reader.submit(heap.trim)

    def adopt_staged(self) -> None:
        self._adopted, self._staged = self._staged, None

    async def set_asleep(self, is_asleep: bool) -> None:
        """Raises `StartupError`, and sleeps on, if the device has no room."""
        await asyncio.wrap_future(self._step_thread.submit(self._sleep if is_asleep else self._restore))

    async def make_ready(self) -> None:
        """Once every rank is awake, all must call this together."""
        await asyncio.wrap_future(self._step_thread.submit(self._with_room, self._make_ready))

    def _read(self, folder: Path) -> tuple[Staged, Weights]:
        engine, staged, group = self._engine, Staged(), Group()
        group.rank = engine.rank  # Building a model exchanges nothing.
        with explained(f"cannot use {folder}"), engine.hardware.device.current():
            if not folder.is_dir():
                raise StartupError(f"{folder} is gone")
            _check_one_save(folder)
            if not engine.rank.number and tokenizer_id(folder) not in ("", engine.tokenizer_id):
                raise StartupError(f"{folder} has another tokenizer than the served model")
            if (weights := self._open(folder, engine.settings.dtype)).dtype != engine.dtype:
                weights = self._open(folder, str(engine.dtype).removeprefix("torch."))
            for one in fields(engine.spec):
                if (new := getattr(weights.spec, one.name)) != (own := getattr(engine.spec, one.name)):
                    raise StartupError(
                        f"{folder} has another config than the served model: "
                        f"{one.name} is {new!r:.200}, and not {own!r:.200}"
                    )
            if not engine.rank.number:  # Before the reading, since a writer may yet fill the files.
                check_written(folder, engine.folder, engine.spec.vocab_size)
            weights.refuses_non_finite = True
            Decoder(engine.spec, weights, engine.backend, group, holder=staged)
        try:
            engine.holdings.check(staged)
        except StartupError as error:
            raise StartupError(f"cannot use {folder}: {error}") from None
        return staged, weights

    def _open(self, folder: Path, dtype: str) -> Weights:
        engine = self._engine
        settings = engine.settings.model_copy(update={"load_format": "auto", "dtype": dtype})
        return open_weights(
            settings, folder, Destination(engine.hardware.device.torch, engine.rank, settings.rounding)
        )

    def _sleep(self) -> None:
        if not self._is_offloaded:
            with self._engine.hardware.device.current():
                for runner in self._runners:
                    runner.before_sleep()
                self._engine.backend.sleep()
            self._is_offloaded = self._lacks_graphs = True

    def _restore(self) -> None:
        if self._is_offloaded:
            self._with_room(self._wake_leaving_room_for_a_step)
            self._is_offloaded = False

    def _wake_leaving_room_for_a_step(self) -> None:
        """A rank that ran out later, in a step, would leave the others waiting for it."""
        engine = self._engine
        room = torch.empty(engine.step_bytes, dtype=torch.uint8, device=engine.hardware.device.torch)
        engine.backend.wake()
        del room

    def _make_ready(self) -> None:
        if self._adopted:
            self._engine.holdings.overwrite(self._adopted)
            self._reader.submit(heap.trim)
        for runner in self._runners if self._lacks_graphs else ():
            runner.after_waking()
        self._adopted, self._lacks_graphs = None, False

    def _with_room(self, work: Callable[[], None]) -> None:
        hardware = self._engine.hardware
        with hardware.device.current():
            with suppress(torch.OutOfMemoryError):
                return work()
            if self._is_offloaded:  # Only now has the error let go of what was allocated.
                hardware.device.give_back_memory()
        raise StartupError(f"{hardware.name} has no room for the weights, the KV and a step; free it")


def _check_one_save(folder: Path) -> None:
    """Saving in shards leaves an earlier whole file, which would then be the one that is read."""
    shards = Shards(folder)
    names = shards.names(INDEX) if shards.has(WHOLE) and shards.has(INDEX) else [WHOLE]
    if WHOLE not in names and all(map(shards.has, names)):
        raise StartupError(f"{folder} has both {WHOLE} and shards; save each checkpoint to a new folder")
