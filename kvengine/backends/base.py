"""What a back end provides. `Array` is its own type for activations, a row per token."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from kvengine.batch import Batch, Indices
from kvengine.models.spec import ModelSpec
from kvengine.plan import Draw
from kvrelay.blocks import KvRegion

Array = TypeVar("Array")


class Matrix(Protocol[Array]):
    def multiply(self, x: Array) -> Array:
        """`x @ weight.T + bias`."""

    def look_up(self, indices: Indices) -> Array:
        """`weight[indices]`."""


class Cache(Protocol[Array]):
    """The KV pool's memory, and the operations that touch it."""

    def begin_step(self, batch: Batch) -> None:
        """Prepares what every layer of this step shares."""

    def rotate_and_store(self, layer: int, qkv: Array, head_norms: Array | None) -> Array:
        """Applies RoPE, stores keys and values, and returns the queries. May overwrite `qkv`.

        `head_norms[2, head size]` weighs an RMS norm on each query and key head, before RoPE.
        """

    def attend(self, layer: int, queries: Array) -> Array:
        """Causal attention over KV as stored, this step's tokens included."""

    def read(self, blocks: Sequence[int], region: KvRegion) -> bytes:
        """Part of the KV of the sequence that holds `blocks`, in wire order."""

    def write(self, blocks: Sequence[int], region: KvRegion, data: bytes) -> None:
        """The inverse of `read`. Both are safe during a step that writes other tokens."""


class Backend(Protocol[Array]):
    def array(self, values: torch.Tensor) -> Array: ...

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix[Array]: ...

    def block_bytes(self, spec: ModelSpec, dtype: torch.dtype, block_size: int) -> int: ...

    def cache(
        self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int
    ) -> Cache[Array]: ...

    def take_rows(self, x: Array, rows: Indices) -> Array: ...

    def add_rms_norm(self, residual: Array, update: Array | None, weight: Array, epsilon: float) -> Array:
        """Adds `update` to `residual` in place, and returns the normalised sum."""

    def silu_multiply(self, gate_up: Array) -> Array: ...

    def mask(self, logits: Array, row: int, allowed: NDArray[np.bool_]) -> None: ...

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]: ...
