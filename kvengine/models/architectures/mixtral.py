"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from kvengine.models.architectures import Experts, Traits, one_window

CLASS_NAME = "MixtralForCausalLM"


def traits(config: Any) -> Traits:
    experts = Experts(
        total=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=config.intermediate_size,
        renormalise=True,
        layers=tuple(range(config.num_hidden_layers)),
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return Traits(windows=one_window(config), experts=experts)
