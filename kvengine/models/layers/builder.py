"""Turns one module's tensors into a back end's arrays and matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self

import torch
from torch import Tensor

from kvengine.distributed.group import Group
from kvengine.models.holdings import Holder
from kvengine.models.layers.linear import matrix_of
from kvengine.models.layers.lora import Lora
from kvengine.models.loader.weights import Weights
from kvengine.models.ops import Array, Backend, Product
from kvengine.models.spec import ModelSpec
from kvengine.quantization.matrices import Weight, rows_of


@dataclass(frozen=True)
class Builder(Generic[Array]):
    spec: ModelSpec
    weights: Weights
    ops: Backend[Array]
    group: Group
    holder: Holder
    lora: Lora[Array] | None = None
    prefix: str = "model."

    def within(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def array(self, values: Tensor) -> Array:
        return self.holder.hold(self.ops.array, values)

    def floats(self, name: str) -> Tensor:
        """Never rounded to the model's dtype."""
        return self.weights.read(self.prefix + name, as_saved=True).float()

    def norm_weight(self, name: str) -> Tensor:
        return self.weights.read(f"{self.prefix}{name}.weight").float() + self.spec.norm_offset

    def norm(self, name: str) -> Array:
        return self.array(self.norm_weight(name))

    def weight(self, *names: str) -> Weight:
        return self.weights.matrix(*map(self.name_of, names))

    def name_of(self, module: str) -> str:
        return f"{self.prefix}{module}.weight"

    def bias(self, *names: str, is_term: bool = False) -> Tensor | None:
        """Of a term of a sum over the ranks, only the first has it."""
        if not self.weights.has(f"{self.prefix}{names[0]}.bias") or (is_term and self.group.rank.number):
            return None
        return torch.cat([self.weights.read(f"{self.prefix}{name}.bias") for name in names])

    def matrix(self, *names: str, is_term: bool = False) -> Product[Array]:
        return self._adapted(
            matrix_of(self.ops, self.holder, self.weight(*names), self.bias(*names, is_term=is_term)), names
        )

    def matrices(self, names: list[str], *rows: Tensor) -> list[Product[Array]]:
        """Each has those rows of the stacked weights, in that order."""
        weight, bias = self.weight(*names), self.bias(*names)
        return [
            self._adapted(
                matrix_of(self.ops, self.holder, rows_of(weight, own), None if bias is None else bias[own]),
                names,
                own,
            )
            for own in map(torch.flatten, rows)
        ]

    def head_matrices(
        self, name: str, weight: Tensor, rows: Tensor, *, is_transposed: bool = False
    ) -> Product[Array]:
        """Each head has `rows[head]` of that module's weight."""
        base = self.holder.hold(self.ops.head_matrices, weight[rows].mT if is_transposed else weight[rows])
        if not self.lora:
            return base
        return self.lora.beside_heads(base, self.name_of(name), rows, is_transposed=is_transposed)

    def normed(self, x: Array, weight: Array) -> Array:
        return self.ops.add_rms_norm(x, None, weight, self.spec.norm_epsilon)

    def summed(self, term: Array) -> Array:
        if self.group.rank.tp_size > 1:
            self.group.all_reduce(torch.as_tensor(term))
        return term

    def _adapted(
        self, base: Product[Array], names: Sequence[str], rows: Tensor | None = None
    ) -> Product[Array]:
        return self.lora.beside(base, [*map(self.name_of, names)], rows) if self.lora else base


def rows_by_head(heads: int, *sizes: int, start: int = 0) -> list[Tensor]:
    """The row numbers, `[head, row]`, of each of the parts that every head has in turn."""
    return list(torch.arange(start, start + heads * sum(sizes)).view(heads, -1).split_with_sizes(sizes, 1))
