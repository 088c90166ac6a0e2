"""Qwen3: each query and key head is normalised."""

from typing import Any

from kvengine.models.architectures import Traits, attention_biases, windows_by_layer_type

CLASS_NAME = "Qwen3ForCausalLM"


def traits(config: Any) -> Traits:
    return Traits(windows=windows_by_layer_type(config), biased=attention_biases(config), head_norms=True)
