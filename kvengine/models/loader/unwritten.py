"""Finds a checkpoint whose files have their full length, but not yet all their bytes."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kvengine.models.loader.pinned import PinnedFolder
from kvengine.models.loader.shards import Header
from kvrelay.errors import StartupError

_SECTOR_BYTES = 512
_UNTRAINED_TOKENS = 0.01  # Of a vocabulary, whose rows may be zeros in one model and not in its fine-tune.


def check_written(folder: Path, first: Path, vocab_size: int) -> None:
    """Training makes no runs of zeros, so only those that the `first` checkpoint has too are real."""
    known = None
    for header, share in _zeros_in(folder):
        try:
            known = known or PinnedFolder(first)
            first_share = _share_of_zeros(known.load(known.headers[header.name], mapped=True))
        except (StartupError, KeyError):  # It had dummy weights, or is gone, or was saved in another form.
            continue
        # Twice, since in another dtype the same rows fill more sectors or fewer.
        if share > 2 * first_share + _UNTRAINED_TOKENS * (header.shape[0] == vocab_size):
            raise StartupError(
                f"{folder / header.file} seems half written: {share:.1%} of {header.name} is runs of zeros, "
                f"against {first_share:.1%} in the first checkpoint; if that is meant, restart on it"
            )


def _zeros_in(folder: Path) -> Iterator[tuple[Header, float]]:
    headers = [one for one in PinnedFolder(folder).headers.values() if not one.name.endswith("bias")]
    for file, own in groupby(headers, lambda one: one.file):
        with safe_open(folder / file, "pt") as shard:
            for header in own:
                if share := _share_of_zeros(shard.get_tensor(header.name)):
                    yield header, share


def _share_of_zeros(tensor: Tensor) -> float:
    """By whole sectors, counted from its end. One byte of each rules nearly all of them out."""
    data = tensor.reshape(-1).view(torch.uint8)
    sectors = data[len(data) % _SECTOR_BYTES :].view(-1, _SECTOR_BYTES)
    return int((sectors[sectors[:, -1] == 0].amax(1) == 0).sum()) / max(1, len(sectors))
