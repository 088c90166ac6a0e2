"""Gemma 4's per-layer embeddings: a small input of its own that each layer gates into the residual."""

from typing import Generic

from kvengine.models.layers.builder import Builder
from kvengine.models.layers.embedding import TokenMatrix
from kvengine.models.loader.tensors import PER_LAYER_EMBEDDING
from kvengine.models.ops import Array, Product


class PerLayerInputs(Generic[Array]):
    def __init__(self, build: Builder[Array]) -> None:
        spec, self._size = build.spec, build.spec.per_layer_input_size
        self._build: Builder[Array] = build
        table = TokenMatrix(build, PER_LAYER_EMBEDDING)
        self._embedding: Product[Array] = table.as_embedding(build.lora, PER_LAYER_EMBEDDING)
        self._projection: Product[Array] = build.matrix("per_layer_model_projection")
        self._norm: Array = build.norm("per_layer_projection_norm")
        self._layers: list[tuple[Product[Array], Product[Array], Array]] = [
            (
                one.matrix("per_layer_input_gate"),
                one.matrix("per_layer_projection"),
                one.norm("post_per_layer_input_norm"),
            )
            for one in (build.within(f"layers.{index}") for index in range(spec.layers))
        ]

    def of(self, token_ids: Array, embedded: Array) -> Array:
        """`[token, layer * size]`."""
        build, ops = self._build, self._build.ops
        projected = self._projection.multiply(ops.as_input(embedded))
        ops.add(projected, None, build.spec.hidden_size**-0.5)
        normed = build.normed(ops.reshape(projected, self._size), self._norm)
        inputs = self._embedding.multiply(token_ids)
        ops.add(inputs, ops.reshape(normed, build.spec.layers * self._size), 2**-0.5)
        return inputs

    def update(self, layer: int, residual: Array, inputs: Array) -> Array:
        build, ops, (gate, outward, norm) = self._build, self._build.ops, self._layers[layer]
        own, gates = ops.columns(inputs, layer, self._size), gate.multiply(ops.as_input(residual))
        return build.normed(outward.multiply(ops.gate(own, gates, build.spec.activation)), norm)
