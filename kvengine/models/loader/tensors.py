"""The tensors that a checkpoint must hold, and which part of each a rank takes. No torch."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from kvengine.distributed.ranks import SOLE, Rank
from kvengine.models.architectures import MLP
from kvengine.models.parts import Attention, Experts, GatedDeltaNet, LatentAttention, Mixer
from kvengine.models.shape import ModelShape
from kvengine.quantization.formats import MXFP4_GROUP

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
# What each value of the tensor with that name counts for, such as its bytes.
Unit = Callable[[str], float]


class Layout(NamedTuple):
    """A tensor is cut along `axis` into near-equal `units`, alike at any TP size. Ranks take whole units."""

    shape: tuple[int, ...]
    units: int = 1
    axis: int = 0
    # If its rows are several runs that each have all the units, their lengths. It is read unit by unit.
    sections: tuple[int, ...] = ()
    is_projection: bool = False  # Only these are quantised.

    def edge(self, unit: int) -> int:
        return self.shape[self.axis] * unit // self.units

    def span(self, rank: Rank) -> range:
        units = rank.part(self.units)
        return range(self.edge(units.start), self.edge(units.stop))

    def own(self, rank: Rank) -> tuple[slice | list[int], slice]:
        """The rank's rows and columns of a matrix."""
        own = slice((span := self.span(rank)).start, span.stop)
        return (
            (slice(None), own)
            if self.axis
            else (self.rows_by_unit()[own] if self.sections else own, slice(None))
        )

    def size(self, rank: Rank = SOLE) -> int:
        return math.prod(self.shape) // self.shape[self.axis] * len(self.span(rank))

    def rows_by_unit(self) -> list[int]:
        runs = list(
            zip(
                accumulate(self.sections, initial=0),
                (one // self.units for one in self.sections),
                strict=False,
            )
        )
        return [
            start + unit * size + row
            for unit in range(self.units)
            for start, size in runs
            for row in range(size)
        ]


Layouts = dict[str, Layout]


def vocabulary_layout(spec: ModelShape, width: int = 0) -> Layout:
    return Layout((spec.vocab_size, width or spec.hidden_size), spec.heads)


@lru_cache(2)  # A large model has a hundred thousand.
def layouts(spec: ModelShape) -> Mapping[str, Layout]:
    found = {EMBEDDING: vocabulary_layout(spec), "model.norm.weight": Layout((spec.hidden_size,))}
    if not spec.tied_embeddings:
        found[HEAD] = vocabulary_layout(spec)
    if size := spec.per_layer_input_size:
        found[PER_LAYER_EMBEDDING] = vocabulary_layout(spec, spec.layers * size)
        found["model.per_layer_model_projection.weight"] = _split(spec.layers * size, spec.hidden_size, 1)
        found["model.per_layer_projection_norm.weight"] = Layout((size,))
    for index in range(len(spec.all_mixers)):
        found |= {f"model.layers.{index}.{name}": one for name, one in _layer(spec, index).items()}
    if spec.has_mtp_head:
        found[f"{spec.mtp_prefix}eh_proj.weight"] = Layout((spec.hidden_size, 2 * spec.hidden_size))
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            found[f"{spec.mtp_prefix}{norm}.weight"] = Layout((spec.hidden_size,))
    return found


def parameters(spec: ModelShape, rank: Rank = SOLE, unit: Unit = lambda name: 1) -> int:
    return round(sum(layout.size(rank) * unit(name) for name, layout in layouts(spec).items()))


def parameters_read(spec: ModelShape, tokens: int = 1, unit: Unit = lambda name: 1) -> int:
    """By a step of that many tokens, if they choose experts at random."""

    def read(name: str) -> float:
        if (experts := spec.experts) and f"{experts.module}.experts." in name:
            return unit(name) * (1 - (1 - experts.chosen / experts.total) ** tokens)
        # A step only looks rows up in an embedding, unless that is also the head.
        return unit(name) * (name != PER_LAYER_EMBEDDING and (name != EMBEDDING or spec.tied_embeddings))

    return parameters(spec, SOLE, read)


def _split(outputs: int, inputs: int, units: int, sections: tuple[int, ...] = ()) -> Layout:
    """A projection of which a rank computes some outputs."""
    return Layout((outputs, inputs), units, 0, sections, is_projection=True)


def _summed(outputs: int, inputs: int, units: int) -> Layout:
    """One of which it computes a term."""
    return Layout((outputs, inputs), units, 1, is_projection=True)


def _layer(spec: ModelShape, index: int) -> Layouts:
    hidden, experts = spec.hidden_size, spec.experts_in(index)
    modules, others = _mixer(spec.all_mixers[index], hidden)
    norms, biased = ["input_layernorm", "post_attention_layernorm"], list(spec.biased)
    if spec.norms_outputs:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if not experts or experts.beside_mlp:
        modules |= _mlp(spec, list(MLP), spec.mlp_sizes_in(index)[0], spec.heads)
    if experts:
        modules |= (own := _experts(spec, experts))
        biased += own if experts.has_biases else ()
        if experts.by_sigmoid:
            others[f"{experts.router}.e_score_correction_bias"] = Layout((experts.total,))
        if experts.beside_mlp:
            norms += [
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            ]
            others |= {"router.scale": Layout((hidden,)), "router.per_expert_scale": Layout((experts.total,))}
    if size := spec.per_layer_input_size:
        modules |= {
            "per_layer_input_gate": _split(size, hidden, 1),
            "per_layer_projection": _split(hidden, size, 1),
        }
        norms.append("post_per_layer_input_norm")
    if spec.scales_layers:
        others["layer_scalar"] = Layout((1,))
    for name in modules.keys() & biased:
        one = modules[name]
        others[f"{name}.bias"] = Layout(one.shape[:1], 1 if one.axis else one.units, sections=one.sections)
    modules |= dict.fromkeys(norms, Layout((hidden,)))
    return {f"{name}.weight": layout for name, layout in modules.items()} | others


def _mlp(spec: ModelShape, names: list[str], size: int, units: int) -> Layouts:
    inward, outward = _split(size, spec.hidden_size, units), _summed(spec.hidden_size, size, units)
    return dict(zip(names, (inward, inward, outward), strict=True))


def _expert_units(spec: ModelShape, experts: Experts) -> int:
    """gpt-oss's are cut between MXFP4's groups, if each rank then gets one.

    The units are part of the weights id, so other architectures must keep theirs.
    """
    groups, rest = divmod(experts.size, MXFP4_GROUP)
    return groups if experts.is_interleaved and not rest and groups >= spec.heads else spec.heads


def _experts(spec: ModelShape, experts: Experts) -> Layouts:
    modules = {experts.router: Layout((experts.total, spec.hidden_size))}
    for expert in range(experts.total):
        modules |= _mlp(spec, experts.names(expert), experts.size, _expert_units(spec, experts))
    if experts.shared_size:
        modules |= _mlp(spec, experts.shared_names, experts.shared_size, spec.heads)
    if experts.gates_shared:
        modules[f"{experts.module}.shared_expert_gate"] = Layout((1, spec.hidden_size))
    return modules


def _mixer(mixer: Mixer, hidden: int) -> tuple[Layouts, Layouts]:
    """The modules that have a `weight`, and any other tensors."""
    if isinstance(mixer, Attention):
        module, (modules, others) = "self_attn", _attention(mixer, hidden)
    elif isinstance(mixer, LatentAttention):
        module, modules, others = "self_attn", _latent_attention(mixer, hidden), {}
    elif isinstance(mixer, GatedDeltaNet):
        module, modules = "linear_attn", _delta_net(mixer, hidden)
        others = dict.fromkeys(("A_log", "dt_bias"), Layout((mixer.heads * mixer.group,), mixer.heads))
    else:
        module, others = "conv", {}
        modules = {
            "in_proj": _split(3 * hidden, hidden, mixer.heads, (hidden,) * 3),
            "conv": Layout((hidden, 1, mixer.taps), mixer.heads),
            "out_proj": _summed(hidden, hidden, mixer.heads),
        }
    return (
        {f"{module}.{name}": one for name, one in modules.items()},
        {f"{module}.{name}": one for name, one in others.items()},
    )


def _attention(mixer: Attention, hidden: int) -> tuple[Layouts, Layouts]:
    queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
    modules = {
        "q_proj": _split(queries * (1 + mixer.has_gate), hidden, mixer.heads),
        "k_proj": _split(keys, hidden, mixer.kv_heads),
        "v_proj": _split(keys, hidden, mixer.kv_heads),
        "o_proj": _summed(hidden, queries, mixer.heads),
    }
    if mixer.norms == "whole":
        modules |= {"q_norm": Layout((queries,), mixer.heads), "k_norm": Layout((keys,), mixer.kv_heads)}
    elif mixer.norms:
        modules |= dict.fromkeys(("q_norm", "k_norm"), Layout((mixer.head_size,)))
    absent = (
        ("k_proj", "v_proj", "k_norm") if mixer.kv_from is not None else ("v_proj",) * mixer.values_from_keys
    )
    sinks = {"sinks": Layout((mixer.heads,), mixer.heads)} if mixer.has_sinks else {}
    return {name: one for name, one in modules.items() if name not in absent}, sinks


def _latent_attention(mixer: LatentAttention, hidden: int) -> Layouts:
    heads, queries = mixer.heads, mixer.heads * (mixer.key_size + mixer.rotary_size)
    modules = {
        "kv_a_proj_with_mqa": _split(mixer.head_size, hidden, 1),
        "kv_a_layernorm": Layout((mixer.latent_size,)),
        "kv_b_proj": Layout((heads * (mixer.key_size + mixer.value_size), mixer.latent_size), heads),
        "o_proj": _summed(hidden, heads * mixer.value_size, heads),
    }
    if not (rank := mixer.query_rank):
        return modules | {"q_proj": _split(queries, hidden, heads)}
    return modules | {
        "q_a_proj": _split(rank, hidden, 1),
        "q_a_layernorm": Layout((rank,)),
        "q_b_proj": _split(queries, rank, heads),
    }


def _delta_net(mixer: GatedDeltaNet, hidden: int) -> Layouts:
    heads, value_heads = mixer.heads, mixer.heads * mixer.group
    keys, values = heads * mixer.key_size, value_heads * mixer.value_size
    sections = keys, keys, values
    modules = {
        "conv1d": Layout((sum(sections), 1, mixer.taps), heads, sections=sections),
        "norm": Layout((mixer.value_size,)),
        "out_proj": _summed(hidden, values, heads),
    }
    if mixer.is_fused:
        return modules | {
            "in_proj_qkvz": _split(sum(sections) + values, hidden, heads),
            "in_proj_ba": Layout((2 * value_heads, hidden), heads),
        }
    return modules | {
        "in_proj_qkv": _split(sum(sections), hidden, heads, sections),
        "in_proj_z": _split(values, hidden, heads),
        "in_proj_b": Layout((value_heads, hidden), heads),
        "in_proj_a": Layout((value_heads, hidden), heads),
    }
