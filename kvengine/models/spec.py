"""A model's shape, read from its config: all that the engine needs to know about it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvrelay.blocks import KvGeometry
from kvrelay.errors import StartupError, explained

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# The other kinds change with a sequence's length, which would make KV depend on chunking.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "yarn")
_MIN_MLP_SIZE = 16


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    windows: tuple[int | None, ...]  # Per layer, how many positions a token sees.
    biased: tuple[str, ...]  # The projections that have a bias.
    head_norms: bool
    tied_embeddings: bool
    max_positions: int

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        projections = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (self.mlp_size, hidden),
            "mlp.up_proj": (self.mlp_size, hidden),
            "mlp.down_proj": (hidden, self.mlp_size),
        }
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
        layer |= {f"{name}.bias": projections[name][:1] for name in self.biased}
        layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if self.head_norms:
            layer |= {
                "self_attn.q_norm.weight": (self.head_size,),
                "self_attn.k_norm.weight": (self.head_size,),
            }
        shapes = {
            f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()
        }
        shapes |= {"model.embed_tokens.weight": (self.vocab_size, hidden), "model.norm.weight": (hidden,)}
        if not self.tied_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        return shapes

    def kv_geometry(self, dtype: torch.dtype) -> KvGeometry:
        return KvGeometry(self.layers, self.kv_heads, self.head_size, dtype.itemsize)

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    @property
    def parameters_per_step(self) -> int:
        """A step only looks rows up in the embedding, unless that is also the head."""
        return self.parameters - (0 if self.tied_embeddings else self.vocab_size * self.hidden_size)


def read_config(folder: Path) -> Any:
    with explained(f"cannot read {folder / 'config.json'}"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def spec_of(config: Any) -> ModelSpec:
    if config.hidden_act != "silu":
        raise StartupError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
    if config.intermediate_size < _MIN_MLP_SIZE:
        raise StartupError(f"intermediate_size is {config.intermediate_size}; the least is {_MIN_MLP_SIZE}")
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_scale = _rope(config, head_size)
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        norm_epsilon=float(config.rms_norm_eps),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=float(rope_scale),
        windows=_windows(config),
        biased=_biased(config),
        head_norms=config.model_type == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    if kind not in _FIXED_ROPE_SCALINGS:
        raise StartupError(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_FIXED_ROPE_SCALINGS)}"
        )
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    if 2 * len(frequencies) != head_size:
        raise StartupError("partial_rotary_factor is not supported")
    return frequencies, scale


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
        )
    return (config.sliding_window if config.model_type == "mistral" else None,) * int(
        config.num_hidden_layers
    )


def _biased(config: Any) -> tuple[str, ...]:
    names = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    if config.model_type != "qwen2":
        names = [*names, "self_attn.o_proj"] if getattr(config, "attention_bias", False) else []
    if getattr(config, "mlp_bias", False):
        names += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    return tuple(names)
