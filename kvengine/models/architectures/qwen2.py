"""Qwen2 and 2.5: queries, keys and values have biases."""

from typing import Any

from kvengine.models.architectures import QKV, Traits, windows_by_layer_type

CLASS_NAME = "Qwen2ForCausalLM"


def traits(config: Any) -> Traits:
    return Traits(windows=windows_by_layer_type(config), biased=QKV)
