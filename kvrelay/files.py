"""Reads the small files that operators write, and reads them again when they change."""

import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvrelay.errors import StartupError, explained
from kvrelay.settings import expanded

log = logging.getLogger(__name__)

Value = TypeVar("Value")
_CHECK_SECONDS = 1.0


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark."""
    with explained(f"cannot read {path}"):
        data = path.read_bytes()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise StartupError(
                f"{path}, line {line}: this is not UTF-8 text; save the file as that"
            ) from None


def read_pem(path: Path) -> bytes:
    if "-----BEGIN " not in (text := read_text(path)):
        raise StartupError(f"{path} is not a PEM file")
    return text.encode()


class Reloading(Generic[Value]):
    """What `load` makes of some files. If a later version of them is bad, the last good one stays."""

    def __init__(self, load: Callable[[], Value], *paths: Path) -> None:
        self._load, self._paths, self._checked = load, paths, -math.inf
        self._version = self._read_version()
        self._value = load()

    def current(self) -> Value:
        if (now := time.monotonic()) - self._checked >= _CHECK_SECONDS:
            self._checked = now
            if (version := self._read_version()) != self._version:
                self._version = version
                self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            self._value = self._load()
            log.info("reloaded %s", ", ".join(map(str, self._paths)))
        except StartupError as error:
            log.warning("%s; the previous version stays in use", error)

    def _read_version(self) -> object:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return None


def folder_within(root: str, path: str, flag: str) -> Path:
    """Where `path` really leads, from `root`. The refusal does not say whether something is there."""
    with explained(f"cannot use {path}"):
        allowed = expanded(root).resolve()
        if not (folder := (allowed / path).resolve()).is_relative_to(allowed):
            raise StartupError(f"{path} is outside {flag}")
        if not folder.is_dir():
            raise StartupError(f"{flag} has no folder {path}")
        if strays := [one.name for one in folder.iterdir() if not one.resolve().is_relative_to(allowed)]:
            raise StartupError(f"{min(strays)} in {path} is a link that leads outside {flag}")
    return folder
