"""Hands weights to a back end, which knows nothing of columns that are out of order."""

from typing import Generic

import torch

from kvengine.backends.base import Array, Backend, Matrix
from kvengine.quantised import Quantised, Weight
from kvrelay.errors import StartupError


class _Reordered(Generic[Array]):
    def __init__(self, ops: Backend[Array], matrix: Matrix[Array], columns: torch.Tensor) -> None:
        self._ops: Backend[Array] = ops
        self._matrix: Matrix[Array] = matrix
        self._columns: Array = ops.view(columns)

    def multiply(self, x: Array) -> Array:
        return self._matrix.multiply(self._ops.take_columns(x, self._columns))

    def look_up(self, indices: Array) -> Array:
        raise NotImplementedError("embeddings are always in order")


def matrix_of(ops: Backend[Array], weight: Weight, bias: torch.Tensor | None) -> Matrix[Array]:
    matrix = ops.matrix(weight, bias)
    if isinstance(weight, Quantised) and weight.columns is not None:
        return _Reordered(ops, matrix, weight.columns)
    return matrix


def in_order(expert: Weight) -> Weight:
    """Experts share their inputs, so they cannot each have an order."""
    if isinstance(expert, Quantised) and expert.columns is not None:
        raise StartupError(
            "quantised experts are not supported with activation order (desc_act), nor at a "
            "--tensor-parallel-size that cuts their groups"
        )
    return expert
