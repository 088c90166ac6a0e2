"""One layer's experts on a GPU, and the candidates for their grouped products."""

from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from kvengine.backends.gpu import experts as kernels
from kvengine.backends.gpu import tilings
from kvengine.backends.gpu.activations import Activations, activated, constants, quantised
from kvengine.backends.gpu.autotune import Autotuner, Candidate
from kvengine.backends.gpu.launch import launch
from kvengine.backends.gpu.lora import PairTiles
from kvengine.backends.gpu.stack import Stack
from kvengine.backends.gpu.tilings import Tiling
from kvengine.backends.oracle import backend as oracle
from kvengine.models.ops import ExpertExtras, ExpertLora, ExpertWeights
from kvengine.models.parts import Experts
from kvengine.platform.device import Device

_COMBINED_COLUMNS = 1024


class _Routed(NamedTuple):
    x: Activations
    weights: Tensor  # [pair]
    lists: Tensor  # [expert, token]
    counts: Tensor  # [expert]
    lora: PairTiles | None


class TunedMixture:
    def __init__(
        self,
        experts: Experts,
        weights: ExpertWeights,
        extras: ExpertExtras,
        device: Device,
        dtype: torch.dtype,
        tuner: Autotuner,
        *,
        fp8_activations: bool,
    ) -> None:
        self._experts, self._device, self._tuner = experts, device, tuner
        self._extras = ExpertExtras(
            *(None if one is None else one.to(device.torch, torch.float32) for one in extras)
        )
        first = next(pairs := iter(weights))
        self._gate_up, self._down = (Stack(experts.total, one, dtype, device.torch) for one in first)
        self._put_matrices(chain([first], pairs))
        self._stacks = self._gate_up, self._down
        self._takes_fp8 = fp8_activations and all(one.kind == "fp8" for one in self._stacks)
        # A value that is rounded to 16 bits on its way to FP8 may take the next code.
        self.tolerance = 0.06 if self._takes_fp8 else 0.02
        inputs = ", FP8 inputs" * self._takes_fp8
        self.name = f"{experts.chosen} of {experts.total} experts, {self._gate_up}, then {self._down}{inputs}"
        self._sizes = {
            "TOTAL": experts.total,
            "PADDED": next_power_of_2(experts.total),
            "CHOSEN": experts.chosen,
        }

    @property
    def memory(self) -> list[Tensor]:
        return self._gate_up.memory + self._down.memory

    def put(self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras) -> None:
        for own, given in zip(self._extras, extras, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
        self._put_matrices(weights)

    def _put_matrices(self, weights: ExpertWeights) -> None:
        for index, (gate_up, down) in enumerate(weights):
            self._gate_up.put(index, gate_up)
            self._down.put(index, down)

    def mix(self, x: Tensor, scores: Tensor, lora: ExpertLora[Tensor] | None = None) -> Tensor:
        return self._tuner.best(self, len(x)).run(self, x, scores, lora) if len(x) else x

    def candidates(self, size: int) -> list[Candidate]:
        pairs, found = size * self._experts.chosen, list[Candidate]()
        rows = min(size, 2 * cdiv(pairs, self._experts.total))  # Some experts get more than their share.

        def both(fp8: bool) -> list[tuple[Tiling, Tiling]]:
            ups, downs = (tilings.tilings_for(rows, one, self._device, takes_fp8=fp8) for one in self._stacks)
            return [(up, down) for up in ups for down in downs if up[:2] == down[:2]]

        for pair in both(self._takes_fp8):
            run = partial(TunedMixture._triton, pair=pair, fp8=self._takes_fp8)
            found.append(Candidate(str(pair[0]), run, True))
            if pair[0].ROWS <= 32:  # It saves a launch, which matters only in a small step.
                found.append(Candidate(f"{pair[0]}, fused sum", partial(run, fuses_sum=True), True))
        if self._takes_fp8:  # In case no FP8 kernel works here.
            run = partial(TunedMixture._triton, pair=both(False)[0], fp8=False)
            found.insert(1, Candidate("Triton, widening", run, True))
        # Elsewhere torch reads the counts on the host.
        fits_torch = self._device.capability[0] in (9, 10) and self._gate_up.dtype == torch.bfloat16
        if (
            fits_torch
            and rows > 32
            and not self._experts.has_biases
            and not any(one.kind or one.inputs % 8 for one in self._stacks)
        ):
            found.append(Candidate("_grouped_mm", TunedMixture._grouped_mm))
        return found

    def random_inputs(self, size: int) -> tuple[Tensor, ...]:
        like, dtype = self._gate_up.values, self._gate_up.dtype
        widths = self._gate_up.inputs, self._experts.total
        return tuple(like.new_empty(size, width, dtype=dtype).normal_() for width in widths)

    def oracle(self, rows: Tensor, x: Tensor, scores: Tensor) -> Tensor:
        def matrices_of(expert: int) -> list[oracle.TorchMatrix]:
            floats = (one.floats(expert, 0, one.outputs) for one in self._stacks)
            return [oracle.TorchMatrix(one, None, takes_fp8=self._takes_fp8) for one in floats]

        return oracle.mix(self._experts, x[rows].float(), scores[rows].float(), self._extras, matrices_of)

    def _route(self, x: Tensor, scores: Tensor, counts: Tensor, lora: ExpertLora[Tensor] | None) -> _Routed:
        (tokens, width), experts = x.shape, self._experts
        weights = x.new_empty(tokens * experts.chosen, dtype=torch.float32)
        lists = counts.new_empty(experts.total, tokens)
        inputs = Activations.empty(x, width, x.dtype, fp8=True) if self._takes_fp8 else Activations(x)
        launch(
            kernels.route, (tokens,), scores, *self._extras[:2], weights, lists, counts, tokens, x, *inputs,
            WIDTH=width, SIGMOID=experts.by_sigmoid, GROUPS=experts.groups[0], KEPT=experts.groups[1],
            COLUMNS=next_power_of_2(width), **self._sizes, RENORMALISE=experts.renormalise,
            num_warps=4 if self._takes_fp8 else 1,
        )  # fmt: skip
        return _Routed(
            inputs, weights, lists, counts, PairTiles(lora, lists, counts, experts.chosen) if lora else None
        )

    def _triton(
        self,
        x: Tensor,
        scores: Tensor,
        lora: ExpertLora[Tensor] | None = None,
        *,
        pair: tuple[Tiling, Tiling],
        fp8: bool,
        fuses_sum: bool = False,
    ) -> Tensor:
        (tokens, width), size, total = x.shape, self._down.inputs, self._experts.total
        pairs, tiles = tokens * self._experts.chosen, cdiv(width, pair[1].COLUMNS)
        # One launch clears both.
        zeros = x.new_zeros((start := total + -total % 4) + tokens * tiles * fuses_sum, dtype=torch.int32)
        routed = self._route(x, scores, zeros[:total], lora)

        def multiply(
            kernel: Any, stack: Stack, tiling: Tiling, columns: int, rows: Activations, *more: Any
        ) -> None:
            weight, scales = stack.values.view(torch.float8_e4m3fn) if fp8 else stack.values, stack.scales
            out, *rest = more
            launch(
                kernel, (cdiv(columns, tiling.COLUMNS), min(total, pairs) + pairs // tiling.ROWS),
                *(rows if fp8 else Activations(rows.widened(x.dtype))), weight, weight.stride(0),
                scales, 0 if scales is None else scales.stride(0), out, routed.lists, routed.counts, tokens,
                out.shape[1], stack.inputs, *rest, **self._sizes, **tilings.constants(tiling, stack),
            )  # fmt: skip

        hidden, results, out = x.new_empty(pairs, size), x.new_empty(pairs, width), torch.empty_like(x)
        multiply(
            kernels.multiply_gate_up,
            self._gate_up,
            pair[0],
            2 * size,
            routed.x,
            hidden,
            self._extras.gate_up_bias,
            routed.lora and routed.lora.gate_up(x),
            *constants(self._experts.activation),
        )
        rows = quantised(hidden) if self._takes_fp8 else Activations(hidden)
        arrivals = zeros[start:] if fuses_sum else None
        multiply(
            kernels.multiply_down,
            self._down,
            pair[1],
            width,
            rows,
            results,
            self._extras.down_bias,
            routed.lora and routed.lora.down(hidden),
            routed.weights,
            arrivals,
            out,
        )
        return out if fuses_sum else self._combine(results, None, routed.weights, out)

    def _grouped_mm(self, x: Tensor, scores: Tensor, lora: ExpertLora[Tensor] | None = None) -> Tensor:
        routed = self._route(x, scores, x.new_zeros(self._experts.total, dtype=torch.int32), lora)
        ends = routed.counts.cumsum(0, dtype=torch.int32)
        rows = torch.arange(len(routed.weights), device=x.device)
        owners = torch.searchsorted(ends, rows, right=True)
        pairs = routed.lists[owners, rows - (ends - routed.counts)[owners]].long()
        gate_up = functional.grouped_mm(x[pairs // self._experts.chosen], self._gate_up.values.mT, offs=ends)
        if routed.lora:
            gate_up += routed.lora.gate_up(x)[pairs]
        hidden = activated(gate_up, self._experts.activation, fp8=False).values
        results = functional.grouped_mm(hidden, self._down.values.mT, offs=ends)
        places = torch.empty_like(rows).scatter_(0, pairs, rows)
        if routed.lora:
            results += routed.lora.down(hidden[places])[pairs]
        return self._combine(results, places, routed.weights, torch.empty_like(x))

    def _combine(self, results: Tensor, places: Tensor | None, weights: Tensor, out: Tensor) -> Tensor:
        tokens, width = out.shape
        launch(
            kernels.combine, (tokens, cdiv(width, _COMBINED_COLUMNS)), results, places, weights, out, width,
            CHOSEN=self._experts.chosen, COLUMNS=_COMBINED_COLUMNS,
        )  # fmt: skip
        return out
