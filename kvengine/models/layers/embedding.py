"""The embedding or the output head: a row for each token, of which each rank keeps a run."""

from typing import Generic, NamedTuple

import torch

from kvengine.distributed.ranks import ranks_of
from kvengine.models.layers.builder import Builder
from kvengine.models.layers.linear import matrix_of
from kvengine.models.layers.lora import Lora
from kvengine.models.loader.tensors import PER_LAYER_EMBEDDING, vocabulary_layout
from kvengine.models.ops import Array, Backend, Matrix, Product
from kvengine.quantization.matrices import with_rows


class TokenMatrix(Generic[Array]):
    def __init__(self, build: Builder[Array], name: str) -> None:
        spec, ops, group, weight = build.spec, build.ops, build.group, build.weights.matrix(name)
        self._ops: Backend[Array] = ops
        size = spec.per_layer_input_size if name == PER_LAYER_EMBEDDING else spec.hidden_size
        root = float(torch.tensor(size**0.5, dtype=build.weights.dtype))  # Rounded, as it was in training.
        self._scale = root if spec.scales_embeddings else 1.0
        self._group, self._runs = (
            group,
            [vocabulary_layout(spec).span(one) for one in ranks_of(group.rank.tp_size)],
        )
        # Ranks can exchange only tensors of one size.
        self._own: Matrix[Array] = matrix_of(
            ops, build.holder, with_rows(weight, max(map(len, self._runs))), None
        )

    def as_embedding(self, lora: Lora[Array] | None, name: str) -> Product[Array]:
        """A look-up is the product with one-hot rows."""
        return lora.beside_embedding(_LookUp(self), name, self._scale) if lora else _LookUp(self)

    def look_up(self, token_ids: Array) -> Array:
        rows = self._rows(token_ids)
        if self._scale != 1:
            self._ops.add(rows, None, self._scale)
        return rows

    def _rows(self, token_ids: Array) -> Array:
        if len(self._runs) == 1:
            return self._own.look_up(token_ids)
        ids, own = torch.as_tensor(token_ids), self._runs[self._group.rank.number]
        candidates = self._own.look_up(self._ops.view((ids - own.start).clamp(0, len(own) - 1)))
        rows, *others = self._group.gather(torch.as_tensor(candidates))
        for run, theirs in zip(self._runs[1:], others, strict=True):
            rows = torch.where(ids[:, None] >= run.start, theirs, rows)
        return self._ops.view(rows)

    def multiply(self, x: Array) -> Array:
        own = self._own.multiply(x)
        if len(self._runs) == 1:
            return own
        parts = self._group.gather(torch.as_tensor(own))
        return self._ops.view(torch.cat([parts[i, :, : len(run)] for i, run in enumerate(self._runs)], 1))


class _LookUp(NamedTuple, Generic[Array]):
    matrix: TokenMatrix[Array]

    def multiply(self, x: Array) -> Array:
        return self.matrix.look_up(x)
