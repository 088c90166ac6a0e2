"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import json
import zlib
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import safe_open

from kvengine.models.spec import DTYPES, ModelSpec
from kvrelay.errors import StartupError, explained


class Weights(Protocol):
    dtype: torch.dtype

    def read(self, name: str) -> torch.Tensor: ...

    def fingerprint(self) -> str:
        """Identifies the values read so far."""


class Checkpoint:
    def __init__(self, folder: Path, spec: ModelSpec, dtype: torch.dtype | None) -> None:
        """With no `dtype`, every tensor keeps the format that it was saved in."""
        self._folder, self._shapes, self._cast = folder, spec.tensor_shapes(), dtype
        self._digest = xxhash.xxh3_128()
        index = folder / "model.safetensors.index.json"
        with explained(f"cannot read {index}"):
            self._shards = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
        self.dtype = dtype or self._load("model.layers.0.mlp.down_proj.weight").dtype

    def read(self, name: str) -> torch.Tensor:
        tensor = self._load(name)
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor.to(self._cast or tensor.dtype)

    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def _load(self, name: str) -> torch.Tensor:
        path = self._folder / self._shards.get(name, "model.safetensors")
        # Opened per tensor: pages of a mapped file count as our memory until it is closed.
        with explained(f"cannot read {name} from {path}"), safe_open(path, "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        if tensor.dtype not in DTYPES.values():
            raise StartupError(f"{name} in {path} is {tensor.dtype}; supported: {', '.join(DTYPES)}")
        if tensor.shape != self._shapes[name]:
            raise StartupError(
                f"{name} in {path} has shape {tuple(tensor.shape)}; the config says {self._shapes[name]}"
            )
        return tensor


class DummyWeights:
    """Random values that depend only on a tensor's name and shape, so that all workers agree."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self.dtype, self._device = spec.tensor_shapes(), dtype, device

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=self.dtype)
        bound = (3 / shape[-1]) ** 0.5  # Keeps the variance of activations level.
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, dtype=self.dtype, device=self._device).uniform_(
            -bound, bound, generator=generator
        )

    def fingerprint(self) -> str:
        return f"dummy on {self._device.type}"  # Each kind of device has its own generator.
