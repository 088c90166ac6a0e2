"""What follows a layer's mixer: an MLP, experts, or both. Each gives the sum over the ranks."""

from collections.abc import Callable, Sequence
from typing import Generic

import torch
from torch import Tensor

from kvengine.models.architectures import MLP
from kvengine.models.layers.builder import Builder
from kvengine.models.layers.linear import alike
from kvengine.models.ops import Array, ExpertExtras, NormInput, Product
from kvengine.models.parts import SIGMOID, Experts


class Mlp(Generic[Array]):
    def __init__(self, build: Builder[Array], names: Sequence[str] = MLP) -> None:
        self._build: Builder[Array] = build
        self._gate_up: Product[Array] = build.matrix(*names[:2])
        self._down: Product[Array] = build.matrix(names[2], is_term=True)

    def apply(self, x: NormInput[Array]) -> Array:
        return self._build.summed(self._outward(self._build.ops.multiply_normed(self._gate_up, *x)))

    def term(self, normed: Array) -> Array:
        return self._outward(self._gate_up.multiply(normed))

    def _outward(self, gate_up: Array) -> Array:
        return self._build.ops.multiply_activated(self._down, gate_up, self._build.spec.activation)


class SparseMlp(Generic[Array]):
    def __init__(self, build: Builder[Array], experts: Experts) -> None:
        self._build: Builder[Array] = build
        self._router: Product[Array] = build.matrix(experts.router)
        self._mix: Callable[[Array, Array], Array] = _mixture(build, experts)
        self._shared: Mlp[Array] | None = Mlp(build, experts.shared_names) if experts.shared_size else None
        self._shared_gate: Product[Array] | None = None
        if experts.gates_shared:
            self._shared_gate = build.matrix(f"{experts.module}.shared_expert_gate")

    def apply(self, x: NormInput[Array]) -> Array:
        ops = self._build.ops
        normed = ops.add_rms_norm(*x)
        total = self._mix(normed, self._router.multiply(normed))
        if self._shared:
            shared = self._shared.term(normed)
            if self._shared_gate:
                shared = ops.gate(shared, self._shared_gate.multiply(normed), SIGMOID)
            ops.add(total, shared)
        return self._build.summed(total)


class MlpBesideExperts(Generic[Array]):
    def __init__(self, build: Builder[Array], experts: Experts) -> None:
        self._build: Builder[Array] = build
        self._mlp: Mlp[Array] = Mlp(build)
        self._router: Product[Array] = build.matrix(experts.router)
        self._mix: Callable[[Array, Array], Array] = _mixture(build, experts)
        self._norms: list[Array] = [
            build.array(build.floats("router.scale") / build.spec.hidden_size**0.5),
            *(
                build.norm(name)
                for name in (
                    "pre_feedforward_layernorm_2",
                    "post_feedforward_layernorm_1",
                    "post_feedforward_layernorm_2",
                )
            ),
        ]

    def apply(self, x: NormInput[Array]) -> Array:
        build, (for_router, for_experts, after_mlp, after_experts) = self._build, self._norms
        total = build.normed(self._mlp.apply(x), after_mlp)
        scores = self._router.multiply(build.normed(x.residual, for_router))
        mixed = build.summed(self._mix(build.normed(x.residual, for_experts), scores))
        build.ops.add(total, build.normed(mixed, after_experts))
        return total


def _mixture(build: Builder[Array], experts: Experts) -> Callable[[Array, Array], Array]:
    """It takes the inputs and the router's scores."""
    each = [experts.names(expert) for expert in range(experts.total)]

    def biases(part: slice, *, is_term: bool = False) -> Tensor | None:
        found = [build.bias(*names[part], is_term=is_term) for names in each]
        return None if found[0] is None else torch.stack([one for one in found if one is not None])

    gains = build.floats("router.per_expert_scale") if experts.beside_mlp else None
    extras = ExpertExtras(
        build.floats(f"{experts.router}.e_score_correction_bias") if experts.by_sigmoid else None,
        torch.full((experts.total,), experts.scale) if experts.scale != 1 else gains,
        biases(slice(2)),
        biases(slice(2, 3), is_term=True),
    )
    pairs = ((build.weight(gate, up), build.weight(down)) for gate, up, down in each)
    mixture = build.holder.hold(build.ops.mixture, experts, alike(pairs), extras)
    lora = build.lora
    adapters = lora.beside_experts(build.prefix, experts) if lora and lora.limits.covers_experts else None
    return lambda x, scores: mixture.mix(x, scores, adapters() if adapters else None)
