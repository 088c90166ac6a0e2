"""The decoder-only transformer that Llama, Mistral, Qwen2 and Qwen3 all are."""

from typing import Generic

import torch

from kvengine.backends.base import Array, Backend, Cache, Matrix
from kvengine.models.spec import ModelSpec
from kvengine.models.weights import Weights


class Layer(Generic[Array]):
    def __init__(self, index: int, spec: ModelSpec, weights: Weights, ops: Backend[Array]) -> None:
        def read(name: str) -> torch.Tensor:
            return weights.read(f"model.layers.{index}.{name}")

        def fused(*names: str) -> Matrix[Array]:
            bias = torch.cat([read(f"{name}.bias") for name in names]) if names[0] in spec.biased else None
            return ops.matrix(torch.cat([read(f"{name}.weight") for name in names]), bias)

        self.attention_norm: Array = ops.array(read("input_layernorm.weight"))
        self.qkv: Matrix[Array] = fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.head_norms: Array | None = None
        if spec.head_norms:
            self.head_norms = ops.array(
                torch.stack([read("self_attn.q_norm.weight"), read("self_attn.k_norm.weight")])
            )
        self.attention_out: Matrix[Array] = fused("self_attn.o_proj")
        self.mlp_norm: Array = ops.array(read("post_attention_layernorm.weight"))
        self.gate_up: Matrix[Array] = fused("mlp.gate_proj", "mlp.up_proj")
        self.down: Matrix[Array] = fused("mlp.down_proj")


class Decoder(Generic[Array]):
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Backend[Array]) -> None:
        self._ops: Backend[Array] = ops
        self.spec = spec
        self._embedding: Matrix[Array] = ops.matrix(weights.read("model.embed_tokens.weight"), None)
        self._head: Matrix[Array] = (
            self._embedding if spec.tied_embeddings else ops.matrix(weights.read("lm_head.weight"), None)
        )
        self._layers: list[Layer[Array]] = [Layer(index, spec, weights, ops) for index in range(spec.layers)]
        self._final_norm: Array = ops.array(weights.read("model.norm.weight"))

    def forward(self, token_ids: Array, logit_rows: Array, cache: Cache[Array]) -> Array:
        """Returns logits: [logit row, vocabulary]."""
        ops, epsilon = self._ops, self.spec.norm_epsilon
        residual = self._embedding.look_up(token_ids)  # [token, hidden]
        update = None
        for index, layer in enumerate(self._layers):
            x = ops.add_rms_norm(residual, update, layer.attention_norm, epsilon)
            queries = cache.rotate_and_store(index, layer.qkv.multiply(x), layer.head_norms)
            mixed = cache.attend(index, queries)  # [token, heads * head size]
            if layer is self._layers[-1]:
                # All KV is stored now; only the rows that predict a token matter from here.
                residual, mixed = (
                    ops.take_rows(residual, logit_rows),
                    ops.take_rows(mixed, logit_rows),
                )
            x = ops.add_rms_norm(residual, layer.attention_out.multiply(mixed), layer.mlp_norm, epsilon)
            update = layer.down.multiply(ops.silu_multiply(layer.gate_up.multiply(x)))
        return self._head.multiply(ops.add_rms_norm(residual, update, self._final_norm, epsilon))
