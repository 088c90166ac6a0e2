"""What a back end provides. `Array` is its own type for activations and indices, a row per token."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import torch

from kvengine.models.parts import Activation, Experts
from kvengine.models.spec import CacheGroup
from kvengine.platform.device import Device, Mark
from kvengine.quantization.matrices import Weight
from kvrelay.blocks import KvGeometry, KvRegion

Array = TypeVar("Array")
# For each expert in turn, its gate and up projections as one matrix, and its down projection.
ExpertWeights = Iterable[tuple[Weight, Weight]]


class ExpertExtras(NamedTuple):
    """Each has a row for each expert."""

    choice_bias: torch.Tensor | None = None  # Added to its probability, only to choose.
    gains: torch.Tensor | None = None  # Of its weight.
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


NO_EXTRAS = ExpertExtras()


class NormInput(NamedTuple, Generic[Array]):
    """The arguments of `add_rms_norm`, which a layer may fuse with its first product."""

    residual: Array
    update: Array | None
    weight: Array
    epsilon: float


class Product(Protocol[Array]):
    def multiply(self, x: Array) -> Array:
        """`x @ weight.T + bias`."""


class Matrix(Product[Array], Protocol[Array]):
    def look_up(self, indices: Array) -> Array:
        """`weight[indices]`, in float32."""


class LoraParts(NamedTuple, Generic[Array]):
    """The runs of one product's outputs that each have an A and a B of their own."""

    spans: Array  # [part, (its row in the table, first input, inputs, first output, outputs)]
    inputs: int  # Of each. A first input is a multiple of it.
    most_outputs: int
    most_rank: int  # A multiple of 16.
    alignment: int  # It divides every first output and count of outputs.
    looks_up: bool  # `x` holds token ids, as for an embedding.


class LoraKernels(Protocol[Array]):
    """They read `values[slot]`. There, `table[slot, part]` gives a rank and the start of A, which B follows.

    A is `[rank, input]`, and B is `[output, rank]`. Both have zeros up to a multiple of 16 rows.
    """

    @property
    def tile_rows(self) -> int: ...

    def pack(self, matrix: torch.Tensor) -> torch.Tensor:
        """An A or a B on the host, flat, in the order that the kernels read."""

    def add(self, out: Array, x: Array, tiles: Array, parts: LoraParts[Array]) -> None:
        """`out += x @ A.T @ B.T`. Each of `tiles` is a slot, and then its rows. Padding is -1.

        A tile of one expert's pairs has `slot + expert * slots`, and takes the part so many rows further on.
        """


class ExpertLora(NamedTuple, Generic[Array]):
    """A step's adapters, for one layer's experts. Each of the two products has the first expert's part."""

    kernels: LoraKernels[Array]
    slots: int
    tiles: Array  # Of tokens.
    gate_up: LoraParts[Array]
    down: LoraParts[Array]

    def most_tiles(self, pairs: int, experts: int) -> int:
        """Of so many pairs of a token and an expert, once they are grouped by expert and adapter."""
        groups = min(pairs, experts * self.slots)
        return groups + (pairs - groups) // self.kernels.tile_rows


class Mixture(Protocol[Array]):
    def mix(self, x: Array, scores: Array, lora: ExpertLora[Array] | None = None) -> Array:
        """The weighted sum of the experts that `scores[token, expert]` choose. Of equals, the first wins."""


class KvStore(Protocol):
    """A cache group's pool as transfers see it. Both calls are safe during a step that uses other blocks.

    The bytes are in wire order, on the host or on `device`. They are in use until the mark is reached.
    """

    device: Device
    geometry: KvGeometry

    def gather(self, blocks: Sequence[int], region: KvRegion, out: torch.Tensor) -> Mark:
        """Copies out part of the KV of the sequence that holds `blocks`."""

    def scatter(self, blocks: Sequence[int], region: KvRegion, data: torch.Tensor) -> Mark:
        """The inverse. It takes effect before any step that is launched later."""


class AttentionCache(KvStore, Protocol[Array]):
    """A pool as the model sees it, once the runner has told it the step's batch."""

    def rotate_and_store(self, layer: int, qkv: Array, head_norms: Array | None) -> Array:
        """Applies RoPE, stores any keys and values in `qkv`, and returns the queries. May overwrite `qkv`.

        The rows of `head_norms` weigh an RMS norm on each query head, key head and perhaps value head.
        """

    def attend(
        self, layer: int, queries: Array, window: int | None = None, sinks: Array | None = None
    ) -> Array:
        """Causal attention over KV as stored, this step's included. It reads no block behind `window`."""


class LatentCache(KvStore, Protocol[Array]):
    def rotate_and_store(
        self, layer: int, latents: Array, norm: Array, epsilon: float, rotary: Array
    ) -> Array:
        """Stores each token's latent, normalised, with its key. Returns `rotary`, the queries, after RoPE."""

    def attend(self, layer: int, queries: Array, rotary: Array) -> Array:
        """Each head's weighted sum of the latents."""


class RecurrentCache(KvStore, Protocol[Array]):
    """Both operations go token by token, so no chunking changes a bit. See `batch.StateSpan`."""

    def convolve(self, layer: int, x: Array, taps: Array) -> Array:
        """For a delta network, with SiLU after it."""

    def delta_rule(self, layer: int, qkv: Array, gates: Array, rates: Array) -> Array:
        """`gates` has each value head's b, and then each one's a. `rates` is `[exp(A_log), dt_bias]`.

        With unit queries and keys: `S *= exp(-rates[0] * softplus(a + rates[1]))`, and then
        `S += outer(k, sigmoid(b) * (v - k @ S))`. It gives `q @ S / sqrt(key size)`.
        """

    def accept_drafts(self, spans: Array) -> None:
        """Takes the state on through the drafts that stand, from the inputs that the step saved for them."""


class HiddenStates(Protocol[Array]):
    """Those after the final norm, which an MTP head reads. The runner has told it the step's batch."""

    def write(self, hidden: Array) -> None:
        """A row for each token of the step."""

    def before(self, token_ids: Array) -> Array:
        """For each token of the step, that of the position before. It may be from an earlier step."""


class Backend(Protocol[Array]):
    def array(self, values: torch.Tensor) -> Array: ...

    def view(self, values: torch.Tensor) -> Array:
        """The inverse of `torch.as_tensor`. Neither copies."""

    def mixture(
        self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras = NO_EXTRAS
    ) -> Mixture[Array]: ...

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> Matrix[Array]: ...

    def head_matrices(self, weights: torch.Tensor) -> Product[Array]:
        """`weights[head, output, input]`. Each head's columns of `x` take that head's matrix."""

    def lora_kernels(self, values: torch.Tensor, table: torch.Tensor) -> LoraKernels[Array]: ...

    def lora_values(self, slots: int, capacity: int, dtype: torch.dtype) -> torch.Tensor:
        """`dtype` is that of the weights."""
        return torch.empty(slots, capacity, dtype=dtype)

    def block_bytes(self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int) -> int:
        """State has blocks of one token."""
        return group.geometry(dtype).token_bytes * block_size

    def cache(
        self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int, num_blocks: int, drafts: int = 0
    ) -> KvStore:
        """`drafts` is the most draft tokens in a step."""

    def reshape(self, x: Array, width: int) -> Array:
        """The same memory."""
        return cast(Array, cast(Any, x).reshape(-1, width))

    def columns(self, x: Array, index: int, width: int) -> Array:
        """That run of its columns, in the same memory. Only `gate` takes these."""
        return cast(Array, cast(Any, x)[:, index * width : (index + 1) * width])

    def as_input(self, x: Array) -> Array:
        """The residual, or an embedding, in the type that matrices take."""
        return x

    def take_rows(self, x: Array, rows: Array) -> Array: ...

    def take_columns(self, x: Array, columns: Array) -> Array:
        """The one after the last is all zeros."""

    def join_columns(self, left: Array, right: Array) -> Array: ...

    def copy_rows(self, target: Array, source: Array) -> None:
        """Overwrites the first rows of `target`."""

    def add_rms_norm(self, residual: Array, update: Array | None, weight: Array, epsilon: float) -> Array:
        """Adds `update` to `residual` in place, and returns the normalised sum."""

    def add(self, total: Array, term: Array | None, factor: float = 1.0) -> None:
        """`total = (total + term) * factor`."""

    def gate(self, values: Array, gates: Array, activation: Activation) -> Array:
        """One column of `gates` may stand for all."""

    def soft_cap(self, logits: Array, cap: float) -> None:
        """`logits = cap * tanh(logits / cap)`."""

    def sum_squares(self, x: Array, widths: tuple[int, int]) -> Array:
        """Of each of the first two runs of its columns: `[token, 2]`, in float32."""

    def normalise(
        self, x: Array, squares: Array, widths: tuple[int, int], ranks: int, weights: Array, epsilon: float
    ) -> None:
        """An RMS norm of each of those runs, in place, given the sums of so many ranks."""

    def activate(self, gate_up: Array, activation: Activation) -> Array:
        width = cast(Any, gate_up).shape[1] // 2
        return self.gate(self.columns(gate_up, 1, width), self.columns(gate_up, 0, width), activation)

    def multiply_normed(
        self, matrix: Product[Array], residual: Array, update: Array | None, weight: Array, epsilon: float
    ) -> Array:
        """One operation, so that a back end can write the norm in the form that the matrix takes."""
        return matrix.multiply(self.add_rms_norm(residual, update, weight, epsilon))

    def multiply_activated(self, matrix: Product[Array], gate_up: Array, activation: Activation) -> Array:
        """Likewise."""
        return matrix.multiply(self.activate(gate_up, activation))

    def rates(self) -> tuple[float, float] | None:
        """The bytes and FLOP per second that a GPU was measured at."""
        return None

    def sleep(self) -> None:
        """Frees the KV pools, and moves weights from a GPU to the host. Nothing may run until `wake`."""
        return

    def wake(self) -> None:
        """Everything is then at another address. If there is no room, it sleeps on and raises."""
        return

    def numerics(self) -> list[object]:
        """What decides a result's bits, beside the back end's name and the device. Ask after a step."""
        return []

    def end_tuning(self) -> None:
        """Until this is called, a step of a new size may stop to time kernels."""
        return
