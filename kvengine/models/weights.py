"""Where a rank's part of a model's tensors comes from: safetensors files, or a seeded generator."""

import json
import zlib
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import safe_open

from kvengine.group import Group
from kvengine.models.spec import DTYPES, ModelSpec
from kvengine.models.tensors import layouts
from kvengine.ranks import Rank
from kvrelay.errors import StartupError, explained

_DIGESTS = 1 << 63


class Weights(Protocol):
    dtype: torch.dtype

    def read(self, name: str) -> torch.Tensor: ...

    def fingerprint(self, group: Group) -> str:
        """Identifies the values that all the ranks have read, whatever their number."""


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec, dtype: torch.dtype | None, rank: Rank) -> None:
        """With no `dtype`, every tensor keeps the format that it was saved in."""
        self._folder, self._layouts, self._cast, self._rank = folder, layouts(spec), dtype, rank
        self._digest = 0
        index = folder / "model.safetensors.index.json"
        with explained(f"cannot read {index}"):
            self._shards = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
        self.dtype = dtype or self._load("model.layers.0.self_attn.o_proj.weight").dtype

    def read(self, name: str) -> torch.Tensor:
        tensor, layout = self._load(name), self._layouts[name]
        if self._rank.holds_original(layout.units):
            units = self._rank.part(layout.units)
            edges = map(layout.edge, range(units.start, units.stop + 1))
            pieces = tensor.split_with_sizes([end - start for start, end in pairwise(edges)], layout.axis)
            for unit, piece in zip(units, pieces, strict=True):
                seed = zlib.crc32(f"{name} {unit}".encode())
                self._digest += xxhash.xxh3_64_intdigest(piece.flatten().view(torch.uint8).numpy().data, seed)
        return tensor.to(self._cast or tensor.dtype)

    def fingerprint(self, group: Group) -> str:
        return f"{sum(group.collect(self._digest % _DIGESTS)) % _DIGESTS:016x}"

    def _load(self, name: str) -> torch.Tensor:
        path, layout = self._folder / self._shards.get(name, "model.safetensors"), self._layouts[name]
        # Opened per tensor: pages of a mapped file count as our memory until it is closed.
        with explained(f"cannot read {name} from {path}"), safe_open(path, "pt") as shard:
            mapped: torch.Tensor = shard.get_tensor(name)  # Only the pages that are touched get read.
        if mapped.dtype not in DTYPES.values():
            raise StartupError(f"{name} in {path} is {mapped.dtype}; supported: {', '.join(DTYPES)}")
        if mapped.shape != layout.shape:
            raise StartupError(
                f"{name} in {path} has shape {tuple(mapped.shape)}; the config says {layout.shape}"
            )
        span = layout.span(self._rank)
        return mapped.narrow(layout.axis, span.start, len(span)).contiguous()


class DummyWeights:
    """Random values that depend only on a tensor's name and shape, so that all workers agree."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, rank: Rank) -> None:
        self._layouts, self.dtype, self._device, self._rank = layouts(spec), dtype, device, rank

    def read(self, name: str) -> torch.Tensor:
        layout = self._layouts[name]
        if name.endswith("norm.weight"):
            return torch.ones(layout.shape, dtype=self.dtype)
        bound = (3 / layout.shape[-1]) ** 0.5  # Keeps the variance of activations level.
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(layout.shape, dtype=self.dtype, device=self._device)
        whole.uniform_(-bound, bound, generator=generator)
        span = layout.span(self._rank)
        return whole if self._rank.width == 1 else whole.narrow_copy(layout.axis, span.start, len(span))

    def fingerprint(self, group: Group) -> str:
        return f"dummy on {self._device.type}"  # Each kind of device has its own generator.
