"""A model's shape with its rotary frequencies: all that the engine needs to know about it."""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvengine.distributed.ranks import SOLE, Rank
from kvengine.models.config import shape_of
from kvengine.models.parts import Attention, LatentAttention, Mixer, Recurrent
from kvengine.models.shape import ModelShape
from kvengine.quantization.matrices import FP8_PEAK
from kvrelay.blocks import KvGeometry

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
KV_DTYPES = DTYPES | {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
# An 8-bit key or value is scaled so that its largest element is this.
KV_PEAKS = {torch.int8: 127.0, torch.float8_e4m3fn: FP8_PEAK}

Kind = TypeVar("Kind", bound=Mixer, covariant=True)


class Rope(NamedTuple):
    frequencies: tuple[float, ...] = ()
    scale: float = 1.0


@dataclass(frozen=True)
class CacheGroup(Generic[Kind]):
    """Layers that store alike, as one rank has them. They share a pool."""

    mixer: Kind  # What they have in common. Its window is their longest.
    layers: int
    rope: Rope
    norm_epsilon: float

    @property
    def is_bounded(self) -> bool:
        return isinstance(self.mixer, Recurrent) or bool(self.window)

    @property
    def window(self) -> int:
        """If blocks behind it are freed."""
        mixer = self.mixer
        return mixer.window or 0 if isinstance(mixer, Attention) and mixer.frees_blocks else 0

    def geometry(self, dtype: torch.dtype) -> KvGeometry:
        """State is always float32: it is summed into, so rounding would build up."""
        mixer: Mixer = self.mixer
        size = 4 if isinstance(mixer, Recurrent) else dtype.itemsize
        return KvGeometry(
            self.layers, mixer.kv_heads, mixer.head_size, size, 1 + isinstance(mixer, Attention)
        )

    def rotations(self) -> tuple[list[float], list[float]]:
        """A frequency and a scale for each pair of dimensions. Those without RoPE stand still."""
        frequencies, scale = self.rope
        still = self.mixer.head_size // 2 - len(frequencies) if isinstance(self.mixer, Attention) else 0
        return [*frequencies, *[0.0] * still], [scale] * len(frequencies) + [1.0] * still


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelShape):
    ropes: tuple[Rope, ...]  # By cache group.

    def cache_groups(self, rank: Rank = SOLE) -> list[CacheGroup[Any]]:
        groups = []
        for layers, rope in zip(self.cached_layers, self.ropes, strict=True):
            mixers: list[Any] = [self.all_mixers[index] for index in layers]
            if isinstance(mixer := mixers[0], Attention):
                windows = [one.window for one in mixers]
                mixer = replace(mixer, window=max(windows) if all(windows) else None)
            groups.append(CacheGroup(mixer.of(rank), len(layers), rope, self.norm_epsilon))
        return groups


def spec_of(config: Any, *, with_mtp_head: bool = False) -> ModelSpec:
    shape = shape_of(config, with_mtp_head=with_mtp_head)
    mixers = [shape.mixers[layers[0]] for layers in shape.cached_layers]
    ropes = (Rope() if isinstance(one, Recurrent) else _rope_of(config, one) for one in mixers)
    return ModelSpec(**vars(shape), ropes=tuple(ropes))


def _rope_of(config: Any, mixer: Attention | LatentAttention) -> Rope:
    rope = config.rope_parameters[mixer.rope] if mixer.rope else config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, mixer.rotary_size, 2) / mixer.rotary_size
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        own = config.per_layer_config[mixer.rope] if mixer.rope else config
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](own, layer_type=mixer.rope)
    return Rope(tuple(frequencies.tolist()), float(scale))
