"""An adapter's values, and how those of routed experts get one form, whichever way PEFT saved them.

From transformers 5, PEFT saves one A and one B for all of a layer's experts, with gate and up fused: a
*stack*. Before that, it saved them for each expert's three projections. Here each expert has two products.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvengine.models.parts import Experts

GATE_UP, DOWN = "gate_up_proj", "down_proj"
_STACK = re.compile(rf"(.*\.experts)\.({GATE_UP}|{DOWN})")
_PROJECTION = re.compile(r"(.*\.experts\.\d+)\.\w+\.weight")


class Factors(NamedTuple):
    """A module's weight gains `scale * b @ a`. An embedding's gains the transpose."""

    a: Tensor  # [rank, input]
    b: Tensor  # [output, rank]
    scale: float


def stack_sizes(experts: Experts, hidden: int) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each product."""
    return {GATE_UP: (hidden, 2 * experts.size), DOWN: (experts.size, hidden)}


def are_swapped(
    saved: Collection[tuple[int, ...]], experts: Experts, hidden: int, peft_version: object
) -> bool:
    """Before 0.19, PEFT took most stacks' inputs for their outputs. `saved` has what it took them for."""
    right = stack_sizes(experts, hidden).values()
    if oblong := next((one for one in saved if one != one[::-1]), None):
        return oblong[::-1] in right
    if experts.is_interleaved or not any(one in right for one in saved):
        return False
    if not (release := re.fullmatch(r"(\d+)\.(\d+)\.\d+", str(peft_version))):
        raise ValueError(
            "its experts' matrices are square, so peft_version must name the release that saved it"
        )
    return (int(release[1]), int(release[2])) < (0, 19)


def by_expert(
    factors: Mapping[str, Factors], experts: Experts, *, is_swapped: bool
) -> Iterator[tuple[str, Factors]]:
    """An expert's are then under `MODULE.experts.NUMBER.` and `GATE_UP` or `DOWN`. The rest stay."""
    apart = set[str]()
    for name, own in factors.items():
        if stack := _STACK.fullmatch(name):
            for expert, one in enumerate(_unstacked(own, experts.total, is_swapped)):
                is_interleaved = experts.is_interleaved and stack[2] == GATE_UP
                b = torch.cat([one.b[::2], one.b[1::2]]) if is_interleaved else one.b
                yield f"{stack[1]}.{expert}.{stack[2]}", one._replace(b=b)
        elif projection := _PROJECTION.fullmatch(name):
            apart.add(projection[1])
        else:
            yield name, own
    for module in sorted(apart):
        gate, up, down = (factors.get(f"{module}.{one}.weight") for one in experts.projections)
        if gate or up:
            yield f"{module}.{GATE_UP}", _fused(gate, up, experts.size)
        if down:
            yield f"{module}.{DOWN}", down


def _unstacked(stack: Factors, count: int, is_swapped: bool) -> Iterator[Factors]:
    """A's rows go expert by expert, but B's columns go rank by rank."""
    every_b = stack.b.view(len(stack.b), -1, count).permute(2, 0, 1).contiguous()
    for a, b in zip(stack.a.chunk(count), every_b, strict=True):
        yield Factors(b.T, a.T, stack.scale) if is_swapped else Factors(a, b, stack.scale)


def _fused(gate: Factors | None, up: Factors | None, size: int) -> Factors:
    """Each has ranks of its own, which give nothing to the other's outputs."""
    blocks = [one.b.float() * one.scale if one else torch.empty(size, 0) for one in (gate, up)]
    b = torch.block_diag(*blocks)  # type: ignore[no-untyped-call]
    return Factors(torch.cat([one.a for one in (gate, up) if one]), b, 1.0)
