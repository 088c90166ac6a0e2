"""Reads a config as transformers does, and refuses one by which it would compute what the engine does not.

No torch.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from kvengine.models.architectures import MTP_TYPES, RENAMED_TYPES, WRAPPER_TYPES, architectures
from kvengine.models.parts import STATE_COLUMNS, Attention, GatedDeltaNet, LatentAttention, Mixer, Recurrent
from kvengine.models.shape import MIN_MLP_SIZE, ModelShape
from kvrelay.errors import StartupError, explained
from kvrelay.model_config import read_overridden
from kvrelay.vocabulary import read_model_json

log = logging.getLogger(__name__)

# The other kinds change with a sequence's length, which would make KV depend on chunking.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "proportional", "yarn")
_INHERITED_FROM_WRAPPERS = ("dtype", "quantization_config", "tie_word_embeddings", "transformers_weights")
_COUNTS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "kv_lora_rank", "v_head_dim",
    "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim",
)  # fmt: skip


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> Any:
    """Of a checkpoint that also has a vision or audio tower, the text model's."""
    with explained(f"cannot read {folder / 'config.json'}{' with --hf-overrides' if overrides else ''}"):
        if kind := RENAMED_TYPES.get(str(read_model_json(folder / "config.json").get("model_type"))):
            overrides = {"model_type": kind, **(overrides or {})}
        if not overrides:
            return _text_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        # Through a file, since transformers sets keyword overrides only after it has derived other keys.
        with TemporaryDirectory() as copy:
            Path(copy, "config.json").write_text(json.dumps(read_overridden(folder, overrides)))
            return _text_config(AutoConfig.from_pretrained(copy, trust_remote_code=False))


def shape_of(config: Any, *, with_mtp_head: bool = False) -> ModelShape:
    if not (architecture := architectures().get(config.model_type)):
        raise StartupError(
            f"the model type {config.model_type!r} is not one of: {', '.join(architectures())}"
        )
    if not getattr(config, "is_causal", True):
        raise StartupError("is_causal is false, and only causal attention is supported")
    if with_mtp_head and config.model_type not in MTP_TYPES:
        raise StartupError(
            f"--speculative mtp is not supported for the model type {config.model_type!r}, only for: "
            f"{', '.join(MTP_TYPES)}"
        )
    for name in _COUNTS:
        if (count := vars(config).get(name)) is not None and count < 1:
            raise StartupError(f"{name} is {count}; it must be at least 1")
    if (vars(config).get("sliding_window") or 0) < 0 and "sliding_attention" in (
        getattr(config, "layer_types", None) or ()
    ):
        raise StartupError(f"sliding_window is {config.sliding_window}; it must be at least 1")
    shape: ModelShape = architecture.shape(config)
    if not shape.cached_layers[0]:
        raise StartupError("a model with no layer of full attention is not supported")
    for mixer in dict.fromkeys(shape.mixers):
        _check_mixer(config, mixer)
    if experts := shape.experts:
        runs, chosen_runs = experts.groups
        if not (
            1 <= chosen_runs <= runs and experts.total % runs == 0 and (runs == 1 or experts.total > runs)
        ):
            raise StartupError(
                f"topk_group {chosen_runs} of n_group {runs} does not fit {experts.total} experts"
            )
        if not 1 <= experts.chosen <= (most := experts.total // runs * chosen_runs):
            raise StartupError(f"num_experts_per_tok is {experts.chosen}; it must be from 1 to {most}")
    if (size := shape.smallest_mlp) < MIN_MLP_SIZE:
        raise StartupError(f"an MLP's intermediate_size is {size}; the least is {MIN_MLP_SIZE}")
    return replace(shape, max_positions=_max_positions(config, shape), has_mtp_head=with_mtp_head)


def _text_config(config: Any) -> Any:
    if config.model_type not in WRAPPER_TYPES:
        return config
    for name in _INHERITED_FROM_WRAPPERS:
        if value := getattr(config, name, None):
            setattr(config.text_config, name, value)
    return config.text_config


def _check_mixer(config: Any, mixer: Mixer) -> None:
    if mixer.kv_heads < 1 or mixer.heads % mixer.kv_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    if isinstance(mixer, GatedDeltaNet) and mixer.value_size % STATE_COLUMNS:
        raise StartupError(f"linear_value_head_dim must be a multiple of {STATE_COLUMNS}")
    if isinstance(mixer, LatentAttention) and (mixer.latent_size % 16 or mixer.rotary_size % 16):
        raise StartupError("kv_lora_rank and qk_rope_head_dim must be multiples of 16")
    if not isinstance(mixer, Recurrent):
        _check_rope(config, mixer)
    elif mixer.taps < 2:
        raise StartupError("a convolution over fewer than two tokens is not supported")


def _check_rope(config: Any, mixer: Attention | LatentAttention) -> None:
    if mixer.rope and "factor" in config.rope_parameters:
        raise StartupError("this model's rope_parameters go under full_attention and sliding_attention")
    rope = config.rope_parameters[mixer.rope] if mixer.rope else config.rope_parameters
    if (kind := rope["rope_type"]) == "default":
        return
    if kind not in _FIXED_ROPE_SCALINGS:
        raise StartupError(
            f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_FIXED_ROPE_SCALINGS)}"
        )
    size = mixer.head_size if isinstance(mixer, Attention) else mixer.rotary_size
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    if int(size * share) != mixer.rotary_size:
        raise StartupError("partial_rotary_factor is not supported")


def _max_positions(config: Any, shape: ModelShape) -> int:
    most, rope = shape.max_positions, config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope["factor"]:
        # Some configs give the stretched length, and others the one that the model was trained on.
        most = max(most, int(rope["factor"] * rope["original_max_position_embeddings"]))
    # transformers' cache forgets by these keys, even in an architecture whose attention ignores them.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * shape.layers
    sliding = (one for kind, one in zip(kinds, shape.mixers, strict=True) if kind == "sliding_attention")
    if not all(getattr(one, "window", None) for one in sliding):
        for key in ("sliding_window", "attention_chunk_size"):
            if 0 < (size := getattr(config, key, None) or 0) < most:
                log.info("the context ends at %s, %d, which %s does not apply", key, size, config.model_type)
                return size
    return most
