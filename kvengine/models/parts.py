"""The kinds of layer that architectures are made of, by their sizes. `layers/` computes them. No torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from kvengine.distributed.ranks import Rank


class Activation(NamedTuple):
    """Gates a value `v` by `g`: `(v + offset) * g * sigmoid(slope * g + cubic * g**3)`."""

    slope: float = 1.0  # With 0, the sigmoid is left out.
    cubic: float = 0.0
    limit: float = math.inf  # `g` is cut off above it, and `v` on both sides.
    offset: float = 0.0
    is_sigmoid: bool = False  # The factor `g` is left out.


SILU, SIGMOID, PRODUCT = Activation(), Activation(is_sigmoid=True), Activation(0.0)
GELU_TANH = Activation(2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int  # RoPE turns only so many of a head's first dimensions.
    rope: str | None = None  # Its key in the config's `rope_parameters`, if layer types have their own.
    scale: float | None = None  # Of scores. By default, by the root of the head size.
    window: int | None = None  # How many positions a token sees.
    frees_blocks: bool = False  # Behind the window. Otherwise that is only a mask.
    # RMS norms of queries and keys: by head, by head and of values too, or over all the heads.
    norms: Literal["head", "head and value", "whole"] | None = None
    has_sinks: bool = False  # Each head has a score that takes weight and adds no value.
    has_gate: bool = False  # On its output. `q_proj` has it after each head's query.
    values_from_keys: bool = False  # It has no `v_proj`.
    kv_from: int | None = None  # The layer whose KV it reads, if it has none of its own.
    # `(beta, period)`: queries grow by `1 + beta * log(1 + position // period)`.
    query_growth: tuple[float, int] | None = None

    def of(self, rank: Rank) -> Self:
        return replace(self, heads=len(rank.part(self.heads)), kv_heads=len(rank.part(self.kv_heads)))

    @property
    def score_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_size)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """A token stores one latent for all the heads' keys and values, and one key for RoPE."""

    heads: int
    query_rank: int | None
    latent_size: int
    rotary_size: int
    key_size: int  # Without the rotary part.
    value_size: int
    score_scale: float
    is_interleaved: bool  # RoPE turns neighbours, and not halves.
    kv_heads: int = 1
    rope: None = None

    def of(self, rank: Rank) -> Self:
        return replace(self, heads=len(rank.part(self.heads)))

    @property
    def head_size(self) -> int:
        return self.latent_size + self.rotary_size


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A layer whose state has each channel's last inputs, for a convolution.

    Its channels are dealt into equal `heads`, by which ranks and transfers divide it.
    """

    heads: int
    channels: int  # Of a head.
    taps: int

    def of(self, rank: Rank) -> Self:
        return replace(self, heads=len(rank.part(self.heads)))

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def tail_size(self) -> int:
        """A head's state is `[input, channel]`, oldest first."""
        return (self.taps - 1) * self.channels

    @property
    def head_size(self) -> int:
        return self.tail_size


class ShortConv(Recurrent):
    """That convolution alone, with a gate before it and one after."""


STATE_COLUMNS = 16


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    """A convolution, and then the gated delta rule.

    A head's channels are a query, a key, and the values of `group` value heads. After its tail, its state has
    a matrix for each of those: `[value head, run of STATE_COLUMNS value dims, key dim, dim in the run]`.
    """

    key_size: int
    value_size: int
    group: int
    is_fused: bool  # Whether the checkpoint has `in_proj_qkvz` and `in_proj_ba`, by head.

    @property
    def head_size(self) -> int:
        return self.tail_size + self.group * self.key_size * self.value_size


Mixer = Attention | LatentAttention | Recurrent


class Experts(NamedTuple):
    """Each token goes through the `chosen` likeliest of `total` MLPs, weighted by their probabilities."""

    total: int
    chosen: int
    size: int
    renormalise: bool  # Whether the chosen ones' weights are scaled to a sum of 1.
    layers: tuple[int, ...]  # The others have a plain MLP.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    activation: Activation = SILU
    # Each probability is a sigmoid, not a share of a softmax, and a bias sways the choice alone.
    by_sigmoid: bool = False
    groups: tuple[int, int] = (1, 1)  # Of so many runs of experts, so many count: those with the best two.
    scale: float = 1.0  # Of the weights.
    shared_size: int = 0  # Of an MLP that every token goes through as well.
    gates_shared: bool = False
    has_biases: bool = False  # The router too.
    is_interleaved: bool = False  # In a checkpoint, gate and up alternate in one transposed tensor.
    beside_mlp: bool = False  # Gemma 4's: the layer keeps its MLP, and each of the two has its own norms.

    @property
    def router(self) -> str:
        return f"{self.module}.gate"

    @property
    def shared_names(self) -> list[str]:
        return [f"{self.module}.shared_expert.{projection}" for projection in self.projections]

    def names(self, expert: int) -> list[str]:
        """Of its gate, up and down projections."""
        return [f"{self.module}.experts.{expert}.{projection}" for projection in self.projections]
