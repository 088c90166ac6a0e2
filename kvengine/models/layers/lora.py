"""LoRA adapters beside the model's products: which part of an adapter each takes, and the device's slots."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from kvengine.distributed.ranks import Rank
from kvengine.models.loader.lora_factors import DOWN, GATE_UP, Factors
from kvengine.models.loader.lora_targets import AdapterLimits, targets
from kvengine.models.ops import Array, Backend, ExpertLora, LoraKernels, LoraParts, Product
from kvengine.models.parts import Experts
from kvengine.models.spec import ModelSpec
from kvengine.platform.device import Device
from kvengine.quantization.matrices import is_finite

Pair = tuple[Tensor, Tensor]  # An A and a B.


class _Part(NamedTuple):
    weight: str
    inputs: range
    outputs: range
    cut: Callable[[Tensor, Tensor], Pair]  # From the whole module's.
    fused: int = 1  # The projections in it, each of which may bring the highest rank.


class PackedAdapter(NamedTuple):
    """One rank's part, on the host, as a slot holds it."""

    values: Tensor
    table: Tensor


class Lora(Generic[Array]):
    """The model first wraps its products, and then calls `allocate`."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Backend[Array],
        rank: Rank,
        device: Device,
        slots: int,
        limits: AdapterLimits,
    ) -> None:
        self.slots, self.limits, self._rank, self._device = slots, limits, rank, device
        self._layouts = targets(spec, with_experts=limits.covers_experts)
        self._ops: Backend[Array] = ops
        self._parts: list[_Part] = []
        self._tiles: list[Array] = []  # For the rows that the step has now, and then for its logit rows.

    def beside(self, base: Product[Array], weights: Sequence[str], rows: Tensor | None) -> Product[Array]:
        """`base` has those rows of this rank's part of the stacked weights."""
        layouts, parts = [self._layouts[name] for name in weights], list[_Part]()
        sizes = [one.shape[0] if one.axis else len(one.span(self._rank)) for one in layouts]
        owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        rows = torch.arange(len(owners)) if rows is None else rows
        first = 0
        for owner, run in groupby(owners[rows].tolist()):
            layout, count = layouts[owner], len([*run])
            own_rows, columns = layout.own(self._rank)
            picked = torch.arange(layout.shape[0])[own_rows][rows[first : first + count] - sum(sizes[:owner])]
            inputs = range(len(range(layout.shape[1])[columns]))
            parts.append(
                _Part(weights[owner], inputs, range(first, first + count), partial(_cut, picked, columns))
            )
            first += count
        return self._adapted(base, parts)

    def beside_heads(
        self, base: Product[Array], weight: str, rows: Tensor, *, is_transposed: bool
    ) -> Product[Array]:
        """`base` has a matrix for each head: `rows[head]` of this rank's part of the weight."""
        layout = self._layouts[weight]
        rows = torch.arange(layout.shape[0])[layout.own(self._rank)[0]][rows]
        outputs, inputs = (rows.shape[1], layout.shape[1])[:: -1 if is_transposed else 1]
        cut = _cut_transposed if is_transposed else _cut
        parts = [
            _Part(weight, _run(head, inputs), _run(head, outputs), partial(cut, own, slice(None)))
            for head, own in enumerate(rows)
        ]
        return self._adapted(base, parts)

    def beside_head(self, base: Product[Array], weight: str) -> Product[Array]:
        """Every rank has all the logits, so each adds all of the adapter's part."""
        outputs, inputs = self._layouts[weight].shape
        return self._adapted(base, [_Part(weight, range(inputs), range(outputs), lambda a, b: (a, b))])

    def beside_embedding(self, base: Product[Array], weight: str, scale: float) -> Product[Array]:
        """Likewise. `base` takes token ids."""
        tokens, width = self._layouts[weight].shape
        part = _Part(weight, range(tokens), range(width), lambda a, b: (a, b * scale))
        return self._adapted(base, [part], looks_up=True)

    def beside_experts(self, prefix: str, experts: Experts) -> Callable[[], ExpertLora[Array] | None]:
        """The result gives what that layer's mixture must add in the current step."""
        gate = self._layouts[f"{prefix}{experts.names(0)[0]}.weight"]
        own, hidden = gate.span(self._rank), range(gate.shape[1])
        span, every = slice(own.start, own.stop), slice(None)
        halves = torch.arange(2 * experts.size).view(2, -1)[:, span].flatten()
        products = []
        for part in (
            _Part(GATE_UP, hidden, range(len(halves)), partial(_cut, halves, every), fused=2),
            _Part(DOWN, range(len(own)), hidden, partial(_cut, every, span)),
        ):
            first, *others = (
                part._replace(weight=f"{prefix}{experts.module}.experts.{expert}.{part.weight}")
                for expert in range(experts.total)
            )
            products.append(self._register([first]))
            self._parts += others

        def in_this_step() -> ExpertLora[Array] | None:
            tiles = self._tiles[0]
            return ExpertLora(self.kernels, self.slots, tiles, *products) if len(tiles) else None  # type: ignore[arg-type]

        return in_this_step

    def allocate(self, dtype: torch.dtype) -> None:
        place = self._device.torch
        capacity = sum(
            self._most_rank(one) * (len(one.inputs) + _padded(len(one.outputs))) for one in self._parts
        )
        self._values = self._ops.lora_values(self.slots, capacity, dtype)
        self._table = torch.zeros(self.slots, len(self._parts), 2, dtype=torch.int64, device=place)
        self.kernels: LoraKernels[Array] = self._ops.lora_kernels(self._values, self._table)
        self._stream = self._device.new_stream(1)
        self._rows_of = defaultdict[str, list[int]](list)  # In the table, by weight.
        for index, part in enumerate(self._parts):
            self._rows_of[part.weight].append(index)

    def pack(self, factors: Iterable[tuple[str, Factors]]) -> PackedAdapter:
        # Pages that are never written take no memory.
        values, start = torch.empty(self._values.shape[1], dtype=self._values.dtype), 0
        table = [(0, 0)] * len(self._parts)
        for name, own in factors:
            for index in self._rows_of.get(name, ()):
                a, b = self._parts[index].cut(own.a, own.b.float())
                table[index] = (rank := _padded(len(a))), start
                for piece in (
                    self._packed(a, rank, a.shape[1]),
                    self._packed(b * own.scale, _padded(len(b)), rank),
                ):
                    if not is_finite(piece):
                        raise ValueError(f"its values are too large for {values.dtype}")
                    values[start : start + len(piece)] = piece
                    start += len(piece)
        return PackedAdapter(values[:start], torch.tensor(table))

    def put(self, slot: int, adapter: PackedAdapter) -> None:
        """Any thread may call it, while steps use the other slots."""
        with self._device.on(self._stream):
            self._values[slot, : len(adapter.values)] = adapter.values
            self._table[slot] = adapter.table
            self._device.mark().synchronize()

    def begin_step(self, token_tiles: Array, logit_tiles: Array) -> None:
        self._tiles = [token_tiles, logit_tiles]

    def keep_logit_rows(self) -> None:
        """The step has dropped its other rows."""
        del self._tiles[:-1]

    def add(self, out: Array, x: Array, parts: LoraParts[Array]) -> None:
        if len(tiles := self._tiles[0]):  # type: ignore[arg-type]
            self.kernels.add(out, x, tiles, parts)

    def _packed(self, matrix: Tensor, rows: int, columns: int) -> Tensor:
        padded = torch.zeros(rows, columns, dtype=self._values.dtype)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        return self.kernels.pack(padded)

    def _most_rank(self, part: _Part) -> int:
        return _padded(part.fused * self.limits.max_rank)

    def _adapted(self, base: Product[Array], parts: list[_Part], *, looks_up: bool = False) -> Product[Array]:
        return _Adapted(base, self, self._register(parts, looks_up=looks_up))

    def _register(self, parts: list[_Part], *, looks_up: bool = False) -> LoraParts[Array]:
        spans = [
            (index, one.inputs.start, len(one.inputs), one.outputs.start, len(one.outputs))
            for index, one in enumerate(parts, len(self._parts))
        ]
        self._parts += parts
        outputs = [len(one.outputs) for one in parts]
        on_device = self._ops.view(torch.tensor(spans, dtype=torch.int32, device=self._device.torch))
        sizes = len(parts[0].inputs), max(outputs), self._most_rank(parts[0]), math.gcd(16, *outputs)
        return LoraParts(on_device, *sizes, looks_up)


class _Adapted(NamedTuple, Generic[Array]):
    base: Product[Array]
    lora: Lora[Array]
    parts: LoraParts[Array]

    def multiply(self, x: Array) -> Array:
        out = self.base.multiply(x)
        self.lora.add(out, x, self.parts)
        return out


def _cut(rows: Tensor | slice, columns: slice, a: Tensor, b: Tensor) -> Pair:
    return a[:, columns], b[rows]


def _cut_transposed(rows: Tensor, columns: slice, a: Tensor, b: Tensor) -> Pair:
    return b[rows].T, a[:, columns].T.float()


def _run(index: int, size: int) -> range:
    return range(index * size, (index + 1) * size)


def _padded(count: int) -> int:
    return count + -count % 16
