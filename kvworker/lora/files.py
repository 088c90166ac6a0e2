"""Finds an adapter's folder, on this machine or on the hub."""

import logging
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from kvengine.models.loader.adapters import FILES, AdapterFiles
from kvengine.models.loader.lora_targets import AdapterLimits
from kvengine.models.shape import ModelShape
from kvrelay.errors import StartupError, explained
from kvrelay.files import folder_within
from kvrelay.settings import Settings, expanded

log = logging.getLogger(__name__)

_HUB = "hf://"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(path: str, root: str = "") -> tuple[str, str]:
    """The path and revision under which any worker finds these very files."""
    with explained(f"cannot use {path}"):
        # At run time the hub must be asked for, or a mistyped folder could load a stranger's adapter.
        is_bare = not root and _HUB_NAME.fullmatch(path) and not expanded(path).is_dir()
        if is_bare or path.startswith(_HUB):
            return (name := path.removeprefix(_HUB)), folder_of(name, "main").name
        if root:
            return str(folder_within(root, path, "--lora-root")), ""
        if not expanded(path).is_dir():
            raise StartupError(f"{path} is neither a folder nor a name on the hub")
        return str(expanded(path).resolve()), ""


def folder_of(path: str, revision: str) -> Path:
    if not revision:
        return Path(path)
    with explained(f"{path} is not a folder, and the hub did not give it"):
        return Path(snapshot_download(path, revision=revision, allow_patterns=[*FILES]))


def check_listed(settings: Settings, base: Path, shape: ModelShape) -> None:
    """Those of --lora-modules, without reading their values."""
    for name, path in settings.lora_paths.items():
        try:
            AdapterFiles(folder_of(*locate(path)), base, shape, AdapterLimits.of(settings)).check_copies()
        except StartupError as error:
            raise StartupError(f"the adapter {name}: {error}") from None


def warn_if_for_another(files: AdapterFiles, path: str, settings: Settings) -> None:
    """Copies of one model go by many names, so only its shapes can refuse an adapter."""
    theirs, *ours = (
        Path(one).name.lower() for one in (files.base_name, settings.model, settings.public_name)
    )
    if not any(theirs in one or one in theirs for one in ours):
        log.warning("%s was trained on %s, and is served on %s", path, files.base_name, settings.model)
