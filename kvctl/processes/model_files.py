"""Finds a model's files, downloading them once for all the processes that will read them."""

import glob
import json
from contextlib import suppress
from itertools import chain
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from kvctl.processes.preflight import Candidate, preflight
from kvengine.models.architectures import RENAMED_TYPES, WRAPPER_TYPES, architectures
from kvengine.models.loader.shards import INDEX, SIDE_FILES, Header, Headers, Shards
from kvengine.quantization.formats import MODELOPT, read_format
from kvrelay.errors import StartupError, explained
from kvrelay.model_config import read_overridden
from kvrelay.settings import POOLS, Settings, expanded

_TEXT_FILES = [
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


class _HubShards(Shards):
    """Those of a snapshot, which need not have been downloaded."""

    def __init__(self, folder: Path, model: str) -> None:
        super().__init__(folder)
        # The snapshot's folder is named for its commit, which cannot change meanwhile.
        self._model, self._commit = model, folder.name

    def download(self, patterns: list[str]) -> None:
        with explained(f"cannot download {self._model}"):
            snapshot_download(self._model, revision=self._commit, allow_patterns=patterns)

    def has(self, name: str) -> bool:
        with explained(f"cannot look for {name} in {self._model}"):
            try:
                return super().has(name) or HfApi().file_exists(self._model, name, revision=self._commit)
            except Exception:
                if super().has(INDEX):  # With the hub out of reach, what was downloaded still serves.
                    return False
                raise

    def read(self, name: str) -> bytes:
        return Path(hf_hub_download(self._model, name, revision=self._commit)).read_bytes()

    def headers_in(self, file: str) -> Headers:
        if super().has(file):
            return super().headers_in(file)
        with explained(f"cannot read the header of {file} in {self._model}"):
            found = HfApi().parse_safetensors_file_metadata(self._model, file, revision=self._commit)
        return {name: Header(file, one.dtype, tuple(one.shape)) for name, one in found.tensors.items()}


def locate_model(settings: Settings, *, weights: bool = True) -> Path:
    """The config and the tensors' headers come first, so that a refusal precedes the weights' download."""
    if settings.log_format == "json":
        disable_progress_bars()
    folder = locate_config(settings).absolute()
    hub = None if expanded(settings.model).is_dir() else _HubShards(folder, settings.model)
    wants_weights = weights and settings.load_format != "dummy"
    if hub:
        hub.download([*_TEXT_FILES, *SIDE_FILES * wants_weights])
    # A lone worker with nothing to download makes the same checks itself.
    if weights and (hub or not settings.role):
        shards, names = hub or Shards(folder), []
        if wants_weights:
            names = shards.names(read_overridden(folder, settings.hf_overrides).get("transformers_weights"))
        headers = shards.headers(names) if wants_weights else None
        pools = [settings.role] if settings.role else filter(settings.workers_in, POOLS)
        tp_sizes = [*map(settings.tp_size_of, pools)]
        preflight(
            Candidate(
                folder, headers, tp_sizes, settings.rounding, settings.hf_overrides, settings.loads_mtp_head
            )
        )
        if hub and names:
            hub.download([*map(glob.escape, names)])
    return folder


def locate_config(settings: Settings) -> Path:
    """A folder that holds at least the model's config.json, and whatever else names its format."""
    folder = expanded(settings.model)
    if not folder.is_dir():
        folder = _fetch_config(settings).parent
        _fetch_modelopt_config(settings.model, commit=folder.name)
    _check_supported(settings, folder / "config.json")
    return folder


def locate_draft(settings: Settings, target: Path | None = None) -> Path | None:
    """Refuses another vocabulary before either model's weights download. `target` is the model's folder."""
    if settings.speculative in ("none", "ngram", "mtp"):
        return None
    draft = Settings.model_construct(model=settings.speculative, load_format=settings.load_format)
    try:
        theirs, their_added = _vocabulary(locate_model(draft, weights=False))
    except StartupError as error:
        raise StartupError(
            f"cannot speculate by {draft.model!r}, which is not ngram, mtp, none or a usable model: {error}"
        ) from None
    ours, added = _vocabulary(target or locate_model(settings, weights=False))
    if ours and (differing := {index for _, index in theirs ^ ours} - their_added - added):
        raise StartupError(
            f"the draft model {draft.model} has another vocabulary than {settings.model}: "
            f"they differ at {len(differing):,} token id(s)"
        )
    return locate_model(draft)


def _vocabulary(folder: Path) -> tuple[set[tuple[str, int]], set[int]]:
    """Each token with its id, and the ids that fine-tuning added. Both are empty if it has no tokenizer."""
    with explained(f"cannot read {(path := folder / 'tokenizer.json')}"):
        if not path.exists():
            return set(), set()
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        return set(tokenizer.get_vocab().items()), set(tokenizer.get_added_tokens_decoder())


def _fetch_config(settings: Settings) -> Path:
    name = settings.model
    with explained(f"{name} is not a folder, and the hub did not give its config.json"):
        try:
            return Path(hf_hub_download(name, "config.json", revision=settings.revision))
        except GatedRepoError:
            raise StartupError(
                f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
            ) from None
        except RevisionNotFoundError:
            raise StartupError(f"{name} has no revision {settings.revision!r}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise StartupError(
                f"{name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
            ) from None


def _fetch_modelopt_config(model: str, commit: str) -> None:
    """Most models have none, and the cache remembers that too."""
    if try_to_load_from_cache(model, MODELOPT, revision=commit) is None:
        with explained(f"cannot download {MODELOPT} of {model}"), suppress(EntryNotFoundError):
            hf_hub_download(model, MODELOPT, revision=commit)


def _check_supported(settings: Settings, config_path: Path) -> None:
    name, classes = settings.model, {kind: module.CLASS_NAMES for kind, module in architectures().items()}
    with explained(f"cannot read {config_path}"):
        config = json.loads(config_path.read_bytes()) | settings.hf_overrides
        kind = config.get("model_type")
        architecture = (config.get("architectures") or classes.get(kind, [kind]))[0]
        # A config that lists no class is known by its type.
        if architecture not in chain(*classes.values(), WRAPPER_TYPES, RENAMED_TYPES):
            supported = ", ".join(sorted({*classes, *WRAPPER_TYPES, *RENAMED_TYPES}))
            raise StartupError(
                f"{name} is a {architecture}, which is not supported; these model types are: {supported}"
            )
        form = read_format(config_path.parent, settings.hf_overrides)
        # For vLLM, `--quantization fp8` may also just name the checkpoint's format.
        if form and settings.rounding and not form.kind == settings.rounding == "fp8":
            raise StartupError(f"{name} is already quantised, to {form.kind}; leave --quantization out")
