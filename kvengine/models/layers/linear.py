"""Hands weights to a back end, which knows nothing of columns that are out of order."""

from typing import Generic

import torch

from kvengine.models.holdings import Holder
from kvengine.models.ops import Array, Backend, ExpertWeights, Matrix
from kvengine.quantization.matrices import Quantised, Weight
from kvrelay.errors import StartupError


class _Reordered(Generic[Array]):
    def __init__(self, ops: Backend[Array], matrix: Matrix[Array], columns: Array) -> None:
        self._ops: Backend[Array] = ops
        self._matrix: Matrix[Array] = matrix
        self._columns: Array = columns

    def multiply(self, x: Array) -> Array:
        return self._matrix.multiply(self._ops.take_columns(x, self._columns))

    def look_up(self, indices: Array) -> Array:
        raise NotImplementedError("embeddings are always in order")


def matrix_of(
    ops: Backend[Array], holder: Holder, weight: Weight, bias: torch.Tensor | None
) -> Matrix[Array]:
    matrix = holder.hold(ops.matrix, weight, bias)
    if isinstance(weight, Quantised) and weight.columns is not None:
        return _Reordered(ops, matrix, holder.hold(ops.view, weight.columns.clone()))
    return matrix


def widened(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight
    if weight.columns is not None:
        raise StartupError("latent attention is not supported with activation order (desc_act)")
    return weight.float().to(dtype)


def alike(experts: ExpertWeights) -> ExpertWeights:
    """A layer's experts share their inputs and their kernel, so none can have its own order or format."""
    forms = set()
    for matrices in experts:
        coded = [one if isinstance(one, Quantised) else None for one in matrices]
        if any(one and one.columns is not None for one in coded):
            raise StartupError(
                "quantised experts are not supported with activation order (desc_act), nor at a "
                "--tensor-parallel-size that cuts their groups"
            )
        forms.add(tuple(one and one.kind for one in coded))
        if len(forms) > 1:
            raise StartupError("only some of a layer's experts are quantised, which is not supported")
        yield matrices
