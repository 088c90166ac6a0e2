"""One rank's weights: stages new ones in host memory, writes them over the old, sleeps and wakes."""

import asyncio
from concurrent.futures import Executor
from dataclasses import fields
from pathlib import Path

import torch

from kvengine.distributed.group import Group
from kvengine.engine import Engine
from kvengine.models.decoder import Decoder
from kvengine.models.holdings import Staged
from kvengine.models.loader.weights import Destination, Weights, open_weights
from kvrelay.errors import StartupError, explained
from kvrelay.tokenizer_id import tokenizer_id
from kvworker.background import background_threads


class RankWeights:
    def __init__(self, engine: Engine, step_thread: Executor) -> None:
        self._engine, self._step_thread, self._reader = engine, step_thread, background_threads(1, "weights")
        self._runners = [engine.runner, *([engine.drafter.runner] if engine.drafter else [])]
        self._staged: Staged | None = None
        self._unwritten: Staged | None = None  # Those that are served from the next waking on.
        self._is_offloaded = self._lacks_graphs = False

    async def stage(self, folder: Path) -> Weights:
        """Reads and checks all of a checkpoint, while steps go on."""
        self._staged = None
        self._staged, weights = await asyncio.wrap_future(self._reader.submit(self._read, folder))
        return weights

    def discard(self) -> None:
        self._staged = None

    def adopt_staged(self) -> None:
        self._unwritten, self._staged = self._staged, None

    async def set_asleep(self, is_asleep: bool) -> None:
        """Raises `StartupError`, and sleeps on, if the device has no room."""
        await asyncio.wrap_future(self._step_thread.submit(self._sleep if is_asleep else self._restore))

    async def make_ready(self) -> None:
        """Once every rank is awake, all must call this together."""
        await asyncio.wrap_future(self._step_thread.submit(self._make_ready))

    def _read(self, folder: Path) -> tuple[Staged, Weights]:
        engine, staged, group = self._engine, Staged(), Group()
        group.rank = engine.rank  # Building a model exchanges nothing.
        with explained(f"cannot use {folder}"), engine.hardware.device.current():
            if not engine.rank.number and tokenizer_id(folder) not in ("", engine.tokenizer_id):
                raise StartupError(f"{folder} has another tokenizer than the served model")
            if (weights := self._open(folder, engine.settings.dtype)).dtype != engine.dtype:
                weights = self._open(folder, str(engine.dtype).removeprefix("torch."))
            for one in fields(engine.spec):
                if getattr(weights.spec, one.name) != getattr(engine.spec, one.name):
                    raise StartupError(
                        f"{folder} has another shape than the served model: its {one.name} differs"
                    )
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
            try:
                with self._engine.hardware.device.current():
                    self._engine.backend.wake()
            except torch.OutOfMemoryError:
                raise StartupError(
                    f"{self._engine.hardware.name} has no room for the weights and KV; free it"
                ) from None
            self._is_offloaded = False

    def _make_ready(self) -> None:
        with self._engine.hardware.device.current():
            if self._unwritten:
                self._engine.holdings.overwrite(self._unwritten)
            for runner in self._runners if self._lacks_graphs else ():
                runner.after_waking()
        self._unwritten, self._lacks_graphs = None, False
