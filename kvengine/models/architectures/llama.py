"""Llama 2 and 3, SmolLM2 and their kin."""

from typing import Any

from kvengine.models.architectures import MLP, Traits, attention_biases

CLASS_NAME = "LlamaForCausalLM"


def traits(config: Any) -> Traits:
    return Traits(biased=attention_biases(config) + (MLP if config.mlp_bias else ()))
