"""An adapter's values, and how those of routed experts get one form, whichever way PEFT saved them.

From transformers 5, PEFT saves one A and one B for all of a layer's experts, with gate and up fused: a
*stack*. Before that, it saved them for each expert's three projections. Here each expert has two products.
"""

import re
from collections.abc import Iterator, Mapping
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


def by_expert(factors: Mapping[str, Factors], experts: Experts) -> dict[str, Factors]:
    """An expert's are then under `MODULE.experts.NUMBER.` and `GATE_UP` or `DOWN`. The rest stay."""
    found, apart = dict[str, Factors](), set[str]()
    for name, own in factors.items():
        if stack := _STACK.fullmatch(name):
            found.update(_unstacked(own, experts, *stack.groups()))
        elif projection := _PROJECTION.fullmatch(name):
            apart.add(projection[1])
        else:
            found[name] = own
    for expert in apart:
        gate, up, down = (factors.get(f"{expert}.{one}.weight") for one in experts.projections)
        if gate or up:
            found[f"{expert}.{GATE_UP}"] = _fused(gate, up, experts.size)
        if down:
            found[f"{expert}.{DOWN}"] = down
    return found


def _unstacked(stack: Factors, experts: Experts, module: str, product: str) -> Iterator[tuple[str, Factors]]:
    """A's rows go expert by expert, but B's columns go rank by rank."""
    a, b = stack.a.chunk(experts.total), stack.b.view(len(stack.b), -1, experts.total)
    if experts.is_interleaved and product == GATE_UP:
        b = torch.cat([b[::2], b[1::2]])
    for expert, own in enumerate(b.permute(2, 0, 1).contiguous()):
        yield f"{module}.{expert}.{product}", Factors(a[expert], own, stack.scale)


def _fused(gate: Factors | None, up: Factors | None, size: int) -> Factors:
    """Each has ranks of its own, which give nothing to the other's outputs."""
    blocks = [one.b.float() * one.scale if one else torch.empty(size, 0) for one in (gate, up)]
    b = torch.block_diag(*blocks)  # type: ignore[no-untyped-call]
    return Factors(torch.cat([one.a for one in (gate, up) if one]), b, 1.0)
