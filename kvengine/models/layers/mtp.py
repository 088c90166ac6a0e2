"""A checkpoint's head for multi-token prediction: one more layer, which guesses the model's next token.

Its input at a position is that position's token, and the model's final hidden state at the one before. So its
KV depends on no later token, and can lie in the model's own blocks, under their hashes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic

from kvengine.models.layers.builder import Builder
from kvengine.models.layers.embedding import TokenMatrix
from kvengine.models.layers.lora import Lora
from kvengine.models.ops import Array, HiddenStates, KvStore, Product

if TYPE_CHECKING:
    from kvengine.models.decoder import Layer


class MtpHead(Generic[Array]):
    def __init__(
        self,
        build: Builder[Array],
        layer: "Layer[Array]",
        embedding: TokenMatrix[Array],
        output: TokenMatrix[Array],
    ) -> None:
        """`embedding` and `output` are the model's."""
        self.spec, self.group = build.spec, build.group
        self.lora: Lora[Array] | None = None  # It drafts for every adapter as for the base model.
        self._build: Builder[Array] = build
        self._layer: Layer[Array] = layer
        self._embedding: TokenMatrix[Array] = embedding
        self._output: TokenMatrix[Array] = output
        self._token_norm: Array = build.norm("enorm")
        self._hidden_norm: Array = build.norm("hnorm")
        self._projection: Product[Array] = build.matrix("eh_proj")
        self._final_norm: Array = build.norm("shared_head.norm")

    def store(self, token_ids: Array, caches: Sequence[KvStore], states: HiddenStates[Array]) -> None:
        """Only its KV, for a step of the model."""
        self._layer.store(self._input(token_ids, states), caches)

    def forward(
        self,
        token_ids: Array,
        logit_rows: Array,
        caches: Sequence[KvStore],
        states: HiddenStates[Array] | None,
    ) -> Array:
        """Drafts from one token of each sequence. Its own hidden states then stand in for the model's."""
        assert states, "a head's runner keeps hidden states"
        ops, residual = self._build.ops, self._input(token_ids, states)
        update = self._layer.finish(residual, self._layer.mix(residual, None, caches))
        hidden = ops.add_rms_norm(residual, update, self._final_norm, self.spec.norm_epsilon)
        states.write(hidden)
        return self._output.multiply(ops.take_rows(hidden, logit_rows))

    def _input(self, token_ids: Array, states: HiddenStates[Array]) -> Array:
        build = self._build
        tokens = build.normed(self._embedding.look_up(token_ids), self._token_norm)
        hidden = build.normed(states.before(token_ids), self._hidden_norm)
        return self._projection.multiply(build.ops.join_columns(tokens, hidden))
