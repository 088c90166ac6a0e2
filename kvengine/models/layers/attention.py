"""Attention over paged keys and values."""

from typing import Generic

import torch

from kvengine.models.layers.builder import Builder, rows_by_head
from kvengine.models.ops import Array, AttentionCache, NormInput, Product
from kvengine.models.parts import SIGMOID, Attention


class AttentionLayer(Generic[Array]):
    def __init__(self, own: Attention, layer: Builder[Array]) -> None:
        self._own, build = own, layer.within("self_attn")
        self._build: Builder[Array] = build
        names = ["q_proj", "k_proj", "k_proj" if own.values_from_keys else "v_proj"]
        stores, size, order = own.kv_from is None, own.head_size, _rotary_order(own)
        queries, gates = rows_by_head(own.heads, size, size * own.has_gate)
        first_key = queries.numel() + gates.numel()
        keys, values = (
            torch.arange(2 * stores * own.kv_heads * size).view(2, stores * own.kv_heads, size) + first_key
        )
        rows = torch.cat([queries[:, order], keys[:, order], values])
        matrices = build.matrices(names if stores else names[:1], rows, *[gates] * own.has_gate)
        self._qkv: Product[Array] = matrices[0]
        self._gate: Product[Array] | None = matrices[1] if own.has_gate else None
        self.out: Product[Array] = build.matrix("o_proj", is_term=True)
        self._sinks: Array | None = build.array(build.floats("sinks")) if own.has_sinks else None
        self._norms: Array | None = None
        if own.norms:
            norms = [
                build.norm_weight(name).view(-1, size)
                for name in ("q_norm", "k_norm" if stores else "q_norm")
            ]
            norms += [torch.ones_like(norms[0])] * (own.norms == "head and value")
            self._norms = build.array(torch.cat(norms)[:, order])

    def mix(self, x: NormInput[Array], cache: AttentionCache[Array], layer: int) -> Array:
        ops = self._build.ops
        if self._gate:
            normed = ops.add_rms_norm(*x)
            qkv, gates = self._qkv.multiply(normed), self._gate.multiply(normed)
        else:
            qkv = ops.multiply_normed(self._qkv, *x)
        queries = self._rotate_and_store(qkv, cache, layer, x.epsilon)
        mixed = cache.attend(layer, queries, self._own.window, self._sinks)
        return ops.gate(mixed, gates, SIGMOID) if self._gate else mixed

    def store(self, x: NormInput[Array], cache: AttentionCache[Array], layer: int) -> None:
        self._rotate_and_store(self._build.ops.multiply_normed(self._qkv, *x), cache, layer, x.epsilon)

    def _rotate_and_store(
        self, qkv: Array, cache: AttentionCache[Array], layer: int, epsilon: float
    ) -> Array:
        own, ops, head_norms = self._own, self._build.ops, self._norms
        if own.norms == "whole" and head_norms is not None:
            widths = own.heads * own.head_size, own.kv_heads * own.head_size
            squares, build = ops.sum_squares(qkv, widths), self._build
            # Ranks that hold copies of a KV head add to the sum and to the count alike.
            ops.normalise(qkv, build.summed(squares), widths, build.group.rank.tp_size, head_norms, epsilon)
            head_norms = None
        return cache.rotate_and_store(layer, qkv, head_norms)


def _rotary_order(own: Attention) -> list[int]:
    """Kernels turn the two halves of a whole head. Scores are the same in any order of its dimensions."""
    dims, half = range(own.head_size), own.rotary_size // 2
    middle = own.rotary_size + (own.head_size - own.rotary_size) // 2
    return [*dims[:half], *dims[2 * half : middle], *dims[half : 2 * half], *dims[middle:]]
