"""The supported architectures: a file for each, named for its `model_type` in transformers. No torch.

A file has the `CLASS_NAME` that configs list, and `traits(config)`, which says how it differs from the
plain decoder.
"""

import importlib
import pkgutil
from typing import Any, NamedTuple

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


class Experts(NamedTuple):
    """Each token goes through the `chosen` likeliest of `total` MLPs, weighted by their probabilities."""

    total: int
    chosen: int
    size: int
    renormalise: bool  # Whether the chosen ones' weights are scaled to a sum of 1.
    layers: tuple[int, ...]  # The others have a plain MLP.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def router(self) -> str:
        return f"{self.module}.gate"

    def names(self, expert: int) -> list[str]:
        """Of its gate, up and down projections."""
        return [f"{self.module}.experts.{expert}.{projection}" for projection in self.projections]


class Traits(NamedTuple):
    windows: tuple[int | None, ...] = ()  # Per layer, how many positions a token sees. By default, all.
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    head_norms: bool = False
    experts: Experts | None = None


def architectures() -> dict[str, Any]:
    """The modules, by `model_type`."""
    return {
        one.name: importlib.import_module(f".{one.name}", __name__) for one in pkgutil.iter_modules(__path__)
    }


def attention_biases(config: Any) -> tuple[str, ...]:
    return (*QKV, "self_attn.o_proj") if config.attention_bias else ()


def one_window(config: Any) -> tuple[int | None, ...]:
    return (config.sliding_window,) * int(config.num_hidden_layers)


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    return tuple(
        config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
    )
