"""gpt-oss: attention sinks, a short window in every other layer, and experts with a clamped SwiGLU."""

from typing import Any

from kvengine.models.architectures import attention, attention_biases, decoder, with_windows
from kvengine.models.parts import Activation, Experts
from kvengine.models.shape import ModelShape

CLASS_NAMES = ("GptOssForCausalLM",)


def shape(config: Any) -> ModelShape:
    experts = Experts(
        total=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=config.intermediate_size,
        renormalise=True,
        layers=tuple(range(config.num_hidden_layers)),
        activation=Activation(
            float(getattr(config, "swiglu_alpha", 1.702)),
            limit=float(getattr(config, "swiglu_limit", 7)),
            offset=1.0,
        ),
        has_biases=True,
        is_interleaved=True,
    )
    mixer = attention(config, has_sinks=True)
    return decoder(
        config,
        with_windows(config, mixer, mixer),
        biased=attention_biases(config),
        experts=experts,
        renames=((r"mlp\.router\.", "mlp.gate."),),
    )
