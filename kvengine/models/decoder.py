"""The decoder that all the architectures are, as one rank computes it: in each layer, a mixer and an MLP.

A rank has some of the heads and part of each MLP, so both give it only a term of a sum over the ranks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol

from kvengine.distributed.group import Group
from kvengine.models.holdings import Holder, Holdings
from kvengine.models.layers.attention import AttentionLayer
from kvengine.models.layers.builder import Builder
from kvengine.models.layers.embedding import TokenMatrix
from kvengine.models.layers.latent import LatentLayer
from kvengine.models.layers.lora import Lora
from kvengine.models.layers.mlp import Mlp, MlpBesideExperts, SparseMlp
from kvengine.models.layers.mtp import MtpHead
from kvengine.models.layers.per_layer_inputs import PerLayerInputs
from kvengine.models.layers.recurrent import ConvLayer, DeltaNetLayer
from kvengine.models.loader.tensors import EMBEDDING, HEAD
from kvengine.models.loader.weights import Weights
from kvengine.models.ops import Array, Backend, HiddenStates, KvStore, NormInput, Product
from kvengine.models.parts import Attention, GatedDeltaNet, LatentAttention, ShortConv
from kvengine.models.spec import ModelSpec

_MIXERS: dict[type, Any] = {
    Attention: AttentionLayer,
    LatentAttention: LatentLayer,
    ShortConv: ConvLayer,
    GatedDeltaNet: DeltaNetLayer,
}


class MixerLayer(Protocol[Array]):
    out: Product[Array]

    def mix(self, x: NormInput[Array], cache: Any, layer: int) -> Array:
        """Returns the input of `out`. `layer` is its number within the cache's group."""


class Layer(Generic[Array]):
    def __init__(self, index: int, build: Builder[Array]) -> None:
        spec, mixer = build.spec, build.spec.all_mixers[index]
        self._build: Builder[Array] = build
        storing = index if (other := getattr(mixer, "kv_from", None)) is None else other
        self._group = next(group for group, layers in enumerate(spec.cached_layers) if storing in layers)
        self._place = spec.cached_layers[self._group].index(storing)
        self._mixer_norm: Array = build.norm("input_layernorm")
        self._mixer: MixerLayer[Array] = _MIXERS[type(mixer)](mixer.of(build.group.rank), build)
        self._mlp: Mlp[Array] | SparseMlp[Array] | MlpBesideExperts[Array]
        if experts := spec.experts_in(index):
            self._mlp = MlpBesideExperts(build, experts) if experts.beside_mlp else SparseMlp(build, experts)
        else:
            self._mlp = Mlp(build)
        self._mlp_norm: Array = build.norm("post_attention_layernorm")
        self._output_norms: tuple[Array, Array] | None = None
        if spec.norms_outputs:
            self._output_norms = self._mlp_norm, build.norm("post_feedforward_layernorm")
            self._mlp_norm = build.norm("pre_feedforward_layernorm")
        self.scale = (
            build.holder.hold(float, build.floats("layer_scalar").item()) if spec.scales_layers else 1.0
        )

    def mix(self, residual: Array, update: Array | None, caches: Sequence[KvStore]) -> Array:
        """Adds `update` to `residual` first."""
        x = NormInput(residual, update, self._mixer_norm, self._build.spec.norm_epsilon)
        return self._mixer.mix(x, caches[self._group], self._place)

    def store(self, residual: Array, caches: Sequence[KvStore]) -> None:
        """Only as much of `mix` as stores the KV."""
        assert isinstance(self._mixer, AttentionLayer | LatentLayer)
        cache: Any = caches[self._group]
        x = NormInput(residual, None, self._mixer_norm, self._build.spec.norm_epsilon)
        self._mixer.store(x, cache, self._place)

    def finish(self, residual: Array, mixed: Array) -> Array:
        """Returns what has yet to be added to `residual`."""
        build, norms = self._build, self._output_norms
        update = build.summed(self._mixer.out.multiply(mixed))
        update = build.normed(update, norms[0]) if norms else update
        update = self._mlp.apply(NormInput(residual, update, self._mlp_norm, build.spec.norm_epsilon))
        return build.normed(update, norms[1]) if norms else update


class Model(Protocol[Array]):
    """What a runner runs: a decoder, or its MTP head alone."""

    spec: ModelSpec
    group: Group
    lora: Lora[Array] | None

    def forward(
        self,
        token_ids: Array,
        logit_rows: Array,
        caches: Sequence[KvStore],
        states: HiddenStates[Array] | None,
    ) -> Array:
        """Returns logits: [logit row, vocabulary]. `states` are there if the spec has an MTP head."""


class Decoder(Generic[Array]):
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        ops: Backend[Array],
        group: Group,
        lora: Lora[Array] | None = None,
        holder: Holder | None = None,
    ) -> None:
        self._ops: Backend[Array] = ops
        self.spec, self.group, build = (
            spec,
            group,
            Builder(spec, weights, ops, group, holder or Holdings(), lora),
        )
        self.lora: Lora[Array] | None = lora
        embedding = TokenMatrix(build, EMBEDDING)
        head = embedding if spec.tied_embeddings else TokenMatrix(build, HEAD)
        self._embedding: Product[Array] = embedding.as_embedding(lora, EMBEDDING)
        self._head: Product[Array] = lora.beside_head(head, HEAD) if lora else head
        self._per_layer: PerLayerInputs[Array] | None = (
            PerLayerInputs(build) if spec.per_layer_input_size else None
        )
        self._layers: list[Layer[Array]] = [
            Layer(index, build.within(f"layers.{index}")) for index in range(spec.layers)
        ]
        self._final_norm: Array = build.norm("norm")
        self.mtp_head: MtpHead[Array] | None = None
        if spec.has_mtp_head:
            own = replace(build, lora=None).within(f"layers.{spec.layers}")
            self.mtp_head = MtpHead(own, Layer(spec.layers, own), embedding, head)
        if lora:
            lora.allocate(weights.dtype)

    def forward(
        self,
        token_ids: Array,
        logit_rows: Array,
        caches: Sequence[KvStore],
        states: HiddenStates[Array] | None,
    ) -> Array:
        ops, spec, per_layer, lora = self._ops, self.spec, self._per_layer, self.lora
        residual = self._embedding.multiply(token_ids)  # [token, hidden]
        inputs = per_layer.of(token_ids, residual) if per_layer else residual
        update = None
        for index, layer in enumerate(self._layers):
            mixed = layer.mix(residual, update, caches)
            if layer is self._layers[-1] and not states:
                # All caches are written now; only the rows that predict a token matter from here.
                residual, mixed = ops.take_rows(residual, logit_rows), ops.take_rows(mixed, logit_rows)
                inputs = ops.take_rows(inputs, logit_rows) if per_layer else residual
                if lora:
                    lora.keep_logit_rows()
            update = layer.finish(residual, mixed)
            if per_layer:
                ops.add(residual, update)
                update = per_layer.update(index, residual, inputs)
            if layer.scale != 1:
                ops.add(residual, update, layer.scale)
                update = None
        hidden = ops.add_rms_norm(residual, update, self._final_norm, spec.norm_epsilon)
        if self.mtp_head and states:
            states.write(hidden)
            self.mtp_head.store(token_ids, caches, states)
            hidden = ops.take_rows(hidden, logit_rows)
            if lora:
                lora.keep_logit_rows()
        logits = self._head.multiply(hidden)
        if spec.logit_cap:
            ops.soft_cap(logits, spec.logit_cap)
        return logits
