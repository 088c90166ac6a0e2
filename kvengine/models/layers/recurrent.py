"""Layers whose cache is a state of fixed size: short convolutions, and gated delta networks."""

from typing import Generic

import torch

from kvengine.models.layers.builder import Builder, rows_by_head
from kvengine.models.ops import Array, NormInput, Product, RecurrentCache
from kvengine.models.parts import PRODUCT, SILU, GatedDeltaNet, ShortConv


def _taps(build: Builder[Array], name: str) -> Array:
    """`[tap, channel]`, oldest first, and then the bias."""
    taps, bias = build.floats(f"{name}.weight")[:, 0].T, build.bias(name)
    return build.array(torch.cat([taps, torch.zeros_like(taps[:1]) if bias is None else bias[None].float()]))


class ConvLayer(Generic[Array]):
    def __init__(self, own: ShortConv, layer: Builder[Array]) -> None:
        build, self._width = layer.within("conv"), own.heads * own.channels
        self._build: Builder[Array] = build
        rows = torch.cat(rows_by_head(own.heads, *[own.channels] * 3))
        self._inward: Product[Array] = build.matrices(["in_proj"], rows)[0]
        self._taps: Array = _taps(build, "conv")
        self.out: Product[Array] = build.matrix("out_proj", is_term=True)

    def mix(self, x: NormInput[Array], cache: RecurrentCache[Array], layer: int) -> Array:
        ops = self._build.ops
        all_three = ops.multiply_normed(self._inward, *x)
        in_gate, out_gate, values = (ops.columns(all_three, index, self._width) for index in range(3))
        mixed = cache.convolve(layer, ops.gate(values, in_gate, PRODUCT), self._taps)
        return ops.gate(mixed, out_gate, PRODUCT)


class DeltaNetLayer(Generic[Array]):
    def __init__(self, own: GatedDeltaNet, layer: Builder[Array]) -> None:
        self._own, build = own, layer.within("linear_attn")
        self._build: Builder[Array] = build
        if own.is_fused:
            parts = rows_by_head(own.heads, own.channels, own.group * own.value_size)
            by_kind = torch.cat(rows_by_head(own.heads, own.group, own.group))
            inward = build.matrices(["in_proj_qkvz"], *parts) + build.matrices(["in_proj_ba"], by_kind)
        else:
            inward = [
                build.matrix("in_proj_qkv"),
                build.matrix("in_proj_z"),
                build.matrix("in_proj_b", "in_proj_a"),
            ]
        self._inward: list[Product[Array]] = inward
        self._taps: Array = _taps(build, "conv1d")
        self._rates: Array = build.array(torch.stack([build.floats("A_log").exp(), build.floats("dt_bias")]))
        self._norm: Array = build.array(build.floats("norm.weight"))  # This one has no offset.
        self.out: Product[Array] = build.matrix("out_proj", is_term=True)

    def mix(self, x: NormInput[Array], cache: RecurrentCache[Array], layer: int) -> Array:
        ops = self._build.ops
        normed = ops.add_rms_norm(*x)
        qkv, gates, writes_and_decays = (matrix.multiply(normed) for matrix in self._inward)
        mixed = cache.delta_rule(
            layer, cache.convolve(layer, qkv, self._taps), writes_and_decays, self._rates
        )
        by_head = self._build.normed(ops.reshape(mixed, self._own.value_size), self._norm)
        return ops.gate(
            ops.reshape(by_head, self._own.heads * self._own.group * self._own.value_size), gates, SILU
        )
