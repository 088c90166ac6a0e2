"""Qwen3-MoE: Qwen3 with experts in some layers or all."""

from typing import Any

from kvengine.models.architectures import Experts, Traits, attention_biases, one_window

CLASS_NAME = "Qwen3MoeForCausalLM"


def traits(config: Any) -> Traits:
    step = config.decoder_sparse_step
    experts = Experts(
        total=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
        layers=tuple(
            i for i in range(step - 1, config.num_hidden_layers, step) if i not in config.mlp_only_layers
        ),
    )
    return Traits(one_window(config), attention_biases(config), head_norms=True, experts=experts)
