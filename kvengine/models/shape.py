"""A model's shape: which layers it has, and their sizes. No torch."""

from dataclasses import dataclass

from kvengine.distributed.ranks import check_tp_size, dividing_tp_sizes
from kvengine.models.parts import SILU, Activation, Attention, Experts, Mixer, Recurrent

MIN_MLP_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    mixers: tuple[Mixer, ...]  # For each layer: what mixes its tokens.
    mlp_sizes: tuple[int, ...]
    norm_epsilon: float
    tied_embeddings: bool
    max_positions: int
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    experts: Experts | None = None

    activation: Activation = SILU
    norm_offset: float = 0.0  # A norm multiplies by this plus its weight.
    norms_outputs: bool = False  # Of each mixer and MLP, as well as their inputs.
    scales_layers: bool = False  # Each layer multiplies the residual by its `layer_scalar`.
    scales_embeddings: bool = False  # By the root of their size.
    per_layer_input_size: int = 0  # Of a further embedding of each token, for each layer.
    logit_cap: float | None = None
    # Whether its head for multi-token prediction is loaded. That is layer number `layers`: see `all_mixers`.
    has_mtp_head: bool = False
    # Patterns and their replacements, which give a checkpoint's tensors the names in `loader.tensors`.
    renames: tuple[tuple[str, str], ...] = ()

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def all_mixers(self) -> tuple[Mixer, ...]:
        """With that of any MTP head, whose layer has full attention, and experts if the model has any."""
        full = (one for one in self.mixers if not isinstance(one, Recurrent))
        return (*self.mixers, next(full)) if self.has_mtp_head else self.mixers

    @property
    def mtp_prefix(self) -> str:
        """Of the names of an MTP head's tensors."""
        return f"model.layers.{self.layers}."

    @property
    def heads(self) -> int:
        """Of attention. MLPs and the vocabulary are divided among ranks in as many parts."""
        return self.mixers[self.cached_layers[0][0]].heads

    @property
    def cached_layers(self) -> list[list[int]]:
        """Those that store something, by cache group: first the one that grows, then any bounded one."""
        groups: list[list[int]] = [[], []]
        for index, mixer in enumerate(self.all_mixers):
            if not isinstance(mixer, Attention):
                groups[isinstance(mixer, Recurrent)].append(index)
            elif mixer.kv_from is None:
                groups[mixer.frees_blocks].append(index)
        return groups if groups[1] else groups[:1]

    def experts_in(self, layer: int) -> Experts | None:
        sparse = self.experts.layers if self.experts else ()
        return self.experts if layer in sparse or (sparse and layer == self.layers) else None

    def mlp_sizes_in(self, layer: int) -> tuple[int, int]:
        """Of the MLP that every token goes through, and of each expert. Either may be 0."""
        if not (experts := self.experts_in(layer)):
            return self.mlp_sizes[min(layer, self.layers - 1)], 0
        return self.mlp_sizes[layer] if experts.beside_mlp else experts.shared_size, experts.size

    @property
    def smallest_mlp(self) -> int:
        return min(size for layer in range(self.layers) for size in self.mlp_sizes_in(layer) if size)

    @property
    def tp_sizes(self) -> list[int]:
        """The numbers of ranks that it can be divided among."""
        most = min(self.smallest_mlp // MIN_MLP_SIZE, self.vocab_size)
        each = [set(dividing_tp_sizes(one.heads, one.kv_heads)) for one in set(self.mixers)]
        return sorted(tp_size for tp_size in set.intersection(*each) if tp_size <= most)

    def check_tp_size(self, tp_size: int) -> None:
        for one in self.mixers:
            if tp_size not in dividing_tp_sizes(one.heads, one.kv_heads):
                heads = f"{one.heads} attention heads and {one.kv_heads} KV heads"
                heads = f"recurrent layers, in {one.heads} parts," if isinstance(one, Recurrent) else heads
                check_tp_size(tp_size, self.tp_sizes, f"does not divide the model's {heads} evenly")
        check_tp_size(tp_size, self.tp_sizes, f"leaves a rank fewer than {MIN_MLP_SIZE} columns of an MLP")
