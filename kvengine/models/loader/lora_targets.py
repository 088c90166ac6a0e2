"""Which weights an adapter may change, and how much room that takes. No torch."""

from typing import NamedTuple, Self

from kvengine.distributed.ranks import Rank
from kvengine.models.loader.tensors import EMBEDDING, HEAD, Layout, layouts
from kvengine.models.shape import ModelShape
from kvrelay.settings import Settings


class AdapterLimits(NamedTuple):
    """What a slot has room for."""

    max_rank: int  # An expert's fused gate and up projections may have twice that.
    covers_experts: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.max_lora_rank, settings.enable_moe_lora)


def targets(shape: ModelShape, *, with_experts: bool = False) -> dict[str, Layout]:
    """The weights that an adapter may change."""
    found = {HEAD: layouts(shape)[EMBEDDING]} | dict(layouts(shape))
    return {
        name: layout
        for name, layout in found.items()
        if len(layout.shape) == 2
        and (with_experts or ".experts." not in name)
        and not name.startswith(shape.mtp_prefix)
    }


def most_values(shape: ModelShape, rank: Rank, limits: AdapterLimits) -> int:
    """About how many one rank holds of an adapter."""

    def values(lora_rank: int, layout: Layout, fused: int = 1) -> int:
        sides = layout.shape[1 - layout.axis] + fused * len(layout.span(rank))
        return -(-fused * lora_rank // 16) * 16 * sides

    total = sum(values(limits.max_rank, one) for one in targets(shape).values())
    if limits.covers_experts and (experts := shape.experts):
        for layer in filter(shape.experts_in, range(shape.layers)):
            gate, _, down = (layouts(shape)[f"model.layers.{layer}.{one}.weight"] for one in experts.names(0))
            total += experts.total * (values(limits.max_rank, gate, 2) + values(limits.max_rank, down))
    return total
