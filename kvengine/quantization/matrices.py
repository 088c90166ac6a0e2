"""Matrices of 4-bit or 8-bit codes, as loaders give them to any back end. Each back end packs its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Kind = Literal["int4", "int8", "fp4", "fp8"]
BITS: dict[Kind, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
# Every group is a multiple of this many columns.
RUN, FP4_RUN = 32, 16
# What each fp4 code stands for: a sign, two bits of exponent and one of fraction.
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# A back end may store a scale this often, even if the groups are longer.
LONGEST_GROUP = 256
# So that rounding needs little memory, and on a CPU stays in the cache.
_PIECE_VALUES = {"cpu": 1 << 17, "cuda": 1 << 24}
_REFITS = 3
FP8_PEAK = 448.0


@dataclass(frozen=True)
class Quantised:
    """A weight is `(code - zero) * scale`. An integer code is unsigned.

    An fp8 code is the bits of e4m3 and an fp4 code those of e2m1. Their zeros are 0.
    """

    kind: Kind
    group: int
    codes: Tensor  # [output, column], a byte each
    scales: Tensor  # [output, group], in `scale_dtype`
    zeros: Tensor
    columns: Tensor | None = (
        None  # The input that each column multiplies, if not its own; see `take_columns`.
    )

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def float(self) -> Tensor:
        """In the order of its columns."""
        scales, zeros = self.every(1)
        return (values_of(self.kind, self.codes) - zeros.float()) * scales.float()

    def every(self, step: int) -> tuple[Tensor, Tensor]:
        """The scales and zeros of every `step`-th column."""
        groups = torch.arange(0, self.shape[1], step, device=self.codes.device) // self.group
        return self.scales[:, groups], self.zeros[:, groups]


Weight = Tensor | Quantised


def values_of(kind: Kind, codes: Tensor) -> Tensor:
    """In float32, before any zero or scale."""
    if kind == "fp4":
        return torch.tensor(E2M1, device=codes.device)[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if kind == "fp8" else codes).float()


def scale_dtype(kind: Kind) -> torch.dtype:
    return torch.float16 if BITS[kind] == 4 else torch.float32


def values_per_group(kind: Kind) -> int:
    """A scale and a zero. fp4's groups are so short that room for a zero would count."""
    return 1 if kind == "fp4" else 2


def bytes_per_weight(kind: Kind, group: int) -> float:
    """A `group` of 0 is a whole row."""
    group_bytes = values_per_group(kind) * scale_dtype(kind).itemsize
    return BITS[kind] / 8 + group_bytes / min(group or LONGEST_GROUP, LONGEST_GROUP)


def stacked(parts: Sequence[Weight]) -> Weight:
    """Raises `ValueError` unless they are stored alike."""
    if len(floats := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(floats)
    coded = [part for part in parts if isinstance(part, Quantised)]
    forms = [(part.kind, part.group, part.columns is None or part.columns.tolist()) for part in coded]
    if floats or forms.count(forms[0]) < len(forms):
        raise ValueError("they are not quantised alike")
    codes, scales, zeros = map(torch.cat, zip(*((p.codes, p.scales, p.zeros) for p in coded), strict=True))
    return replace(coded[0], codes=codes, scales=scales, zeros=zeros)


def rows_of(weight: Weight, rows: Tensor) -> Weight:
    if torch.equal(rows, torch.arange(len(weight))):
        return weight
    if isinstance(weight, Tensor):
        return weight[rows]
    return replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=weight.zeros[rows])


def with_rows(weight: Weight, rows: int) -> Weight:
    """Adds rows of zeros."""

    def padded(values: Tensor) -> Tensor:
        return values if len(values) == rows else functional.pad(values, (0, 0, 0, rows - len(values)))

    if isinstance(weight, Tensor):
        return padded(weight)
    return replace(
        weight, codes=padded(weight.codes), scales=padded(weight.scales), zeros=padded(weight.zeros)
    )


def in_groups(kind: Kind, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> Quantised:
    """`groups[column]` may be in any order and of any sizes: the columns are then sorted and padded."""
    scales, zeros = scales.to(scale_dtype(kind)), zeros.to(scale_dtype(kind))
    used, numbers, counts = torch.unique(groups, return_inverse=True, return_counts=True)
    sizes = counts + -counts % (FP4_RUN if kind == "fp4" else RUN)
    if torch.equal(numbers, torch.arange(len(groups), device=groups.device) // sizes[0]):
        return Quantised(kind, int(sizes[0]), codes, scales[:, used], zeros[:, used])
    group, order = math.gcd(*sizes.tolist()), numbers.argsort(stable=True)
    padding_before = (sizes - counts).cumsum(0) - (sizes - counts)
    places = torch.arange(len(order), device=order.device) + padding_before[numbers[order]]
    owners = used.repeat_interleave(sizes)
    sorted_codes, columns = codes.new_zeros(len(codes), len(owners)), torch.full_like(owners, len(groups))
    sorted_codes[:, places], columns[places] = codes[:, order], order
    return Quantised(
        kind, group, sorted_codes, scales[:, owners[::group]], zeros[:, owners[::group]], columns
    )


def quantise(weight: Tensor, kind: Kind) -> Quantised:
    """int8 and fp8 have a scale for each row, and int4 a scale and a zero for each 32 weights."""
    outputs, inputs = weight.shape
    group = RUN if kind == "int4" else inputs + -inputs % RUN
    rounding = {"int4": _to_int4, "int8": _to_int8, "fp8": _to_fp8}[kind]
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales, zeros = weight.new_empty(2, outputs, -(-inputs // group), dtype=scale_dtype(kind))
    step = max(1, _PIECE_VALUES[weight.device.type] // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        values = functional.pad(weight[rows].float(), (0, -inputs % group)).view(-1, scales.shape[1], group)
        own, scales[rows], zeros[rows] = (part.flatten(1) for part in rounding(values))
        codes[rows] = own[:, :inputs]
    return Quantised(kind, group, codes, scales, zeros)


def fp8_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and the scale of each run along the last axis."""
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / FP8_PEAK
    return (values / scales).to(torch.float8_e4m3fn), scales


def _to_fp8(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales = fp8_rows(values)
    return codes.view(torch.uint8), scales, torch.zeros_like(scales)


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = values.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    return (values / scales).round_().add_(128), scales, torch.full_like(scales, 128)


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Spreads the codes over each group's range, then fits them to the weights by least squares."""
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
    unit = ((high - low) / 15).clamp(min=2**-22)
    # On this grid float32 sums are exact. So they are the same on every CPU, in whatever order it adds.
    exact = ((values - low) / unit * 64).round_() / 64
    total, codes = exact.sum(2, keepdim=True), exact.round()
    for _ in range(_REFITS):
        code_total = codes.sum(2, keepdim=True)
        spread = RUN * (codes * codes).sum(2, keepdim=True) - code_total * code_total
        slope = (RUN * (codes * exact).sum(2, keepdim=True) - code_total * total) / spread
        slope = slope.where(spread > 0, 1).clamp(0.5, 2)
        start = (total - slope * code_total) / RUN
        codes = ((exact - start) / slope).round_().clamp_(0, 15)
    scales = (slope * unit).half()
    return codes, scales, (-(low + start * unit) / scales).half()


def is_finite(tensor: Tensor) -> bool:
    """By its extremes, which NaN becomes too, so that no second tensor of its size is made."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
