"""All the operations but the caches'."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvengine.backends.oracle.attention import TorchCache, TorchLatentCache, rms_norm
from kvengine.backends.oracle.lora import TorchLora, tiles_of_expert
from kvengine.backends.oracle.recurrent import TorchRecurrentCache
from kvengine.batch import Batch, Indices
from kvengine.models.ops import NO_EXTRAS, Backend, ExpertExtras, ExpertLora, ExpertWeights
from kvengine.models.parts import Activation, Experts, LatentAttention, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.plan import Draw
from kvengine.quantization.matrices import Quantised, Weight, fp8_rows


def gate(values: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, offset, is_sigmoid = activation
    gates, values = gates.clamp(max=limit), values.clamp(-limit, limit) + offset
    opening = ((slope + cubic * gates * gates) * gates).sigmoid() if slope else 1
    return values * opening * (1 if is_sigmoid else gates)


def rounded_to_fp8(x: Tensor) -> Tensor:
    codes, scales = fp8_rows(x)
    return codes.float() * scales


def route(experts: Experts, scores: Tensor, extras: ExpertExtras) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts."""
    odds = scores.sigmoid() if experts.by_sigmoid else scores.softmax(1)
    merit = odds if extras.choice_bias is None else odds + extras.choice_bias
    runs, chosen_runs = experts.groups
    if chosen_runs < runs:
        by_run = merit.view(len(merit), runs, experts.total // runs)
        losers = by_run.topk(2).values.sum(2).sort(descending=True, stable=True).indices[:, chosen_runs:]
        merit = by_run.scatter(1, losers[..., None].expand(-1, -1, by_run.shape[2]), -torch.inf).flatten(1)
    picks = merit.sort(descending=True, stable=True).indices[:, : experts.chosen]
    weights = odds.gather(1, picks)
    if experts.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights if extras.gains is None else weights * extras.gains[picks], picks


def mix(
    experts: Experts,
    x: Tensor,
    scores: Tensor,
    extras: ExpertExtras,
    matrices_of: Callable[[int], Sequence["TorchMatrix"]],
    lora: ExpertLora[Tensor] | None = None,
) -> Tensor:
    (weights, picks), out = route(experts, scores, extras), torch.zeros_like(x)
    for expert in torch.unique(picks).tolist():
        (gate_up, down), (rows, choices) = matrices_of(expert), torch.where(picks == expert)
        inner, outer = (0 if bias is None else bias[expert].float() for bias in extras[2:])
        both = gate_up.multiply(x[rows]) + inner
        if lora:
            lora.kernels.add(both, x[rows], tiles := tiles_of_expert(lora, expert, rows), lora.gate_up)
        gates, ups = both.chunk(2, dim=-1)
        result = down.multiply(hidden := gate(ups, gates, experts.activation)) + outer
        if lora:
            lora.kernels.add(result, hidden, tiles, lora.down)
        out[rows] += weights[rows, choices, None] * result
    return out


class TorchMatrix:
    def __init__(self, weight: Weight, bias: Tensor | None, *, takes_fp8: bool = False) -> None:
        self._takes_fp8 = takes_fp8
        self.put(weight, bias)

    def put(self, weight: Weight, bias: Tensor | None) -> None:
        self._weight = weight.to(torch.float32, copy=True) if isinstance(weight, Tensor) else weight.float()
        self._bias = None if bias is None else bias.float()

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(rounded_to_fp8(x) if self._takes_fp8 else x, self._weight, self._bias)

    def look_up(self, indices: Tensor) -> Tensor:
        return self._weight[indices]


@dataclass
class TorchMixture:
    experts: Experts
    extras: ExpertExtras
    matrices: list[list[TorchMatrix]]

    def put(self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras) -> None:
        self.extras = extras
        for matrix, weight in zip(chain(*self.matrices), chain(*weights), strict=True):
            matrix.put(weight, None)

    def mix(self, x: Tensor, scores: Tensor, lora: ExpertLora[Tensor] | None = None) -> Tensor:
        return mix(self.experts, x, scores, self.extras, self.matrices.__getitem__, lora)


class TorchHeadMatrices(NamedTuple):
    weights: Tensor

    def put(self, weights: Tensor) -> None:
        self.weights.copy_(weights)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.view(len(x), len(self.weights), -1), self.weights).flatten(1)


class TorchBackend(Backend[Tensor]):
    def __init__(self, *, fp8_activations: bool = False) -> None:
        self._fp8_activations = fp8_activations

    def numerics(self) -> list[object]:
        return ["fp8 activations"] * self._fp8_activations

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def replaying(self, step: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
        return step

    def array(self, values: Tensor) -> Tensor:
        return values.float().clone()

    def indices(self, values: Indices) -> Tensor:
        return torch.from_numpy(values)

    def matrix(self, weight: Weight, bias: Tensor | None) -> TorchMatrix:
        is_fp8 = isinstance(weight, Quantised) and weight.kind == "fp8"
        return TorchMatrix(weight, bias, takes_fp8=is_fp8 and self._fp8_activations)

    def view(self, values: Tensor) -> Tensor:
        return values

    def mixture(
        self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras = NO_EXTRAS
    ) -> TorchMixture:
        return TorchMixture(experts, extras, [[self.matrix(one, None) for one in pair] for pair in weights])

    def head_matrices(self, weights: Tensor) -> TorchHeadMatrices:
        return TorchHeadMatrices(weights.float().clone())

    def lora_kernels(self, values: Tensor, table: Tensor) -> TorchLora:
        return TorchLora(values, table)

    def cache(
        self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int, num_blocks: int, drafts: int = 0
    ) -> TorchCache | TorchLatentCache | TorchRecurrentCache:
        if isinstance(group.mixer, Recurrent):
            return TorchRecurrentCache(group, num_blocks)
        kind = TorchLatentCache if isinstance(group.mixer, LatentAttention) else TorchCache
        return kind(group, dtype, block_size, num_blocks)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return functional.pad(x, (0, 1))[:, columns]

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def copy_rows(self, target: Tensor, source: Tensor) -> None:
        target[: len(source)] = source

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def add(self, total: Tensor, term: Tensor | None, factor: float = 1.0) -> None:
        total.add_(0 if term is None else term).mul_(factor)

    def gate(self, values: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return gate(values, gates, activation)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def sum_squares(self, x: Tensor, widths: tuple[int, int]) -> Tensor:
        return torch.stack(
            [run.square().sum(1) for run in x[:, : sum(widths)].split_with_sizes(widths, 1)], 1
        )

    def normalise(
        self, x: Tensor, squares: Tensor, widths: tuple[int, int], ranks: int, weights: Tensor, epsilon: float
    ) -> None:
        scales = (squares / (counts := torch.tensor(widths)) / ranks + epsilon).rsqrt()
        x[:, : sum(widths)] *= scales.repeat_interleave(counts, 1) * weights.flatten()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], Tensor]:
        rows = [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return [token for token, _ in rows], torch.tensor([cutoff for _, cutoff in rows])


def _sample_row(logits: Tensor, draw: Draw) -> tuple[int, float]:
    if draw.temperature == 0:
        return int(logits.argmax()), -torch.inf
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    ranked = weights.sort(descending=True).values
    if draw.top_k:
        ranked = ranked[ranked >= ranked[: draw.top_k][-1]]
    mass = ranked.cumsum(0)
    floor = max(float(ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]), draw.min_p)
    passed = weights.where(weights >= floor, 0).cumsum(0)
    return int(torch.searchsorted(passed, draw.uniform * passed[-1], right=True)), float(
        logits[weights >= floor].min()
    )
