"""Finds a model's files, downloading them once for all the processes that will read them."""

import json
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from kvengine.models.architectures import architectures
from kvengine.models.quantised_formats import format_of
from kvengine.ranks import check_heads
from kvrelay.errors import StartupError, explained
from kvrelay.settings import POOLS, Settings

_TEXT_FILES = [
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def locate_model(settings: Settings, *, weights: bool = True) -> Path:
    """The config comes first, so that an unsupported model is refused before its weights download."""
    if settings.log_format == "json":
        disable_progress_bars()
    folder, wants_weights = locate_config(settings), weights and settings.load_format != "dummy"
    if not Path(settings.model).expanduser().is_dir():
        with explained(f"cannot download {settings.model}"):
            # The snapshot's folder is named for its commit, which cannot change meanwhile.
            patterns = _TEXT_FILES + _WEIGHT_FILES * wants_weights
            snapshot_download(settings.model, revision=folder.name, allow_patterns=patterns)
    if wants_weights and not _has_any(folder, _WEIGHT_FILES):
        raise StartupError(
            f"{settings.model} has no model.safetensors; --load-format dummy runs without weights"
        )
    return folder.absolute()


def locate_config(settings: Settings) -> Path:
    """A folder that holds at least the model's config.json."""
    folder = Path(settings.model).expanduser()
    if not folder.is_dir():
        folder = _fetch_config(settings).parent
    _check_supported(settings, folder / "config.json")
    return folder


def locate_draft(settings: Settings, target: Path | None = None) -> Path | None:
    """Refuses another vocabulary before either model's weights download. `target` is the model's folder."""
    if settings.speculative in ("none", "ngram"):
        return None
    draft = Settings.model_construct(model=settings.speculative, load_format=settings.load_format)
    try:
        theirs, their_added = _vocabulary(locate_model(draft, weights=False))
    except StartupError as error:
        raise StartupError(
            f"cannot speculate by {draft.model!r}, which is not ngram, none or a usable model: {error}"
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


def _has_any(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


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


def _check_supported(settings: Settings, config_path: Path) -> None:
    name, classes = settings.model, {kind: module.CLASS_NAME for kind, module in architectures().items()}
    with explained(f"cannot read {config_path}"):
        config = json.loads(config_path.read_bytes())
        kind = config.get("model_type")
        architecture = (config.get("architectures") or [classes.get(kind, kind)])[0]
        if architecture not in classes.values():
            supported = ", ".join(classes.values())
            raise StartupError(f"{name} is a {architecture}, which is not supported; these are: {supported}")
        if (heads := config.get("num_attention_heads")) and (kv_heads := config.get("num_key_value_heads")):
            for pool in POOLS:
                check_heads(settings.width_of(pool), heads, kv_heads)
        if (form := format_of(config.get("quantization_config"))) and settings.rounding:
            raise StartupError(f"{name} is already quantised, to {form.kind}; leave --quantization out")
