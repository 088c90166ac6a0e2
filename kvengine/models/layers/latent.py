"""Multi-head latent attention, in the absorbed form.

Queries are carried into the latents' space, and results out of it, so no key or value is ever expanded.
Prefill takes that form too, since it must give the bits that decoding does.
"""

from typing import Generic

import torch

from kvengine.models.layers.builder import Builder, rows_by_head
from kvengine.models.layers.linear import widened
from kvengine.models.ops import Array, LatentCache, NormInput, Product
from kvengine.models.parts import LatentAttention

_EPSILON = 1e-6  # transformers gives the latents' norms this one, whatever the config says.


class LatentLayer(Generic[Array]):
    def __init__(self, own: LatentAttention, layer: Builder[Array]) -> None:
        build = layer.within("self_attn")
        self._build: Builder[Array] = build
        order = torch.arange(own.rotary_size)
        order = order.view(-1, 2).T.flatten() if own.is_interleaved else order
        self._query_down: tuple[Product[Array], Array] | None = None
        if own.query_rank:
            self._query_down = build.matrix("q_a_proj"), build.norm("q_a_layernorm")
        plain, rotary = rows_by_head(own.heads, own.key_size, own.rotary_size)
        self._queries: list[Product[Array]] = build.matrices(
            ["q_b_proj" if own.query_rank else "q_proj"], plain, rotary[:, order]
        )
        rows = torch.cat([torch.arange(own.latent_size), own.latent_size + order])
        self._latents: Product[Array] = build.matrices(["kv_a_proj_with_mqa"], rows)[0]
        self._latent_norm: Array = build.norm("kv_a_layernorm")
        up = widened(build.weight("kv_b_proj"), build.weights.dtype)
        keys, values = rows_by_head(own.heads, own.key_size, own.value_size)
        self._into_latents: Product[Array] = build.head_matrices("kv_b_proj", up, keys, is_transposed=True)
        self._into_values: Product[Array] = build.head_matrices("kv_b_proj", up, values)
        self.out: Product[Array] = build.matrix("o_proj", is_term=True)

    def mix(self, x: NormInput[Array], cache: LatentCache[Array], layer: int) -> Array:
        source, rotary = self.store(x, cache, layer)
        queries = self._into_latents.multiply(self._queries[0].multiply(source))
        return self._into_values.multiply(cache.attend(layer, queries, rotary))

    def store(self, x: NormInput[Array], cache: LatentCache[Array], layer: int) -> tuple[Array, Array]:
        """Returns what the queries are made from, and their rotary part."""
        ops = self._build.ops
        normed = source = ops.add_rms_norm(*x)
        if self._query_down:
            down, norm = self._query_down
            source = ops.add_rms_norm(down.multiply(normed), None, norm, _EPSILON)
        rotary, latents = self._queries[1].multiply(source), self._latents.multiply(normed)
        return source, cache.rotate_and_store(layer, latents, self._latent_norm, _EPSILON, rotary)
