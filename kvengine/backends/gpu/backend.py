"""The engine's operations on a GPU. Activations are in `dtype`; the residual and sums in float32."""

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from kvengine.backends.base import ExpertWeights
from kvengine.backends.gpu import elementwise, matmul, sampling
from kvengine.backends.gpu.cache import PagedCache
from kvengine.backends.gpu.launch import INTERPRETED, launch
from kvengine.backends.gpu.mixture import TritonMixture
from kvengine.backends.gpu.stack import Stack
from kvengine.device import Device
from kvengine.models.architectures import Experts
from kvengine.models.spec import ModelSpec
from kvengine.quantised import Quantised, Weight


class CublasMatrix:
    def __init__(self, stack: Stack, bias: Tensor | None, device: Device) -> None:
        self._stack, self._bias, self._device = stack, bias, device

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._stack.values[0], self._bias)

    def look_up(self, indices: Tensor) -> Tensor:
        return self._stack.look_up(indices)


class InvariantMatrix(CublasMatrix):
    def multiply(self, x: Tensor) -> Tensor:
        stack = self._stack
        out = x.new_empty(len(x), stack.outputs)
        rows, columns, depth, warps, stages = self._tile(len(x), x.itemsize)
        fitting = self._device.shared_bytes // ((rows + columns) * depth * x.itemsize)
        launch(
            matmul.multiply, (cdiv(len(x), rows) * cdiv(stack.outputs, columns),),
            x, stack.values, stack.scales, self._bias, out, len(x), stack.outputs, stack.inputs,
            **stack.constants, ROWS=rows, COLUMNS=columns, DEPTH=depth,
            num_warps=warps, num_stages=min(stages, fitting),
        )  # fmt: skip
        return out

    def _tile(self, rows: int, itemsize: int) -> tuple[int, int, int, int, int]:
        """The largest that gives most processors a program. Each was the best at some size on an H100."""
        if itemsize == 4 or INTERPRETED:  # No matrix units do these sums.
            return 64, 64, 32, 4, 4
        if rows <= 16:
            return 16, 32, 256, 4, 5
        for tile in ((128, 256, 64, 8, 4), (64, 64, 128, 4, 5)):
            programs = cdiv(rows, tile[0]) * cdiv(self._stack.outputs, tile[1])
            if rows > 64 and programs >= 0.7 * self._device.processors:
                return tile
        return 64, 32, 128, 4, 6


class TritonBackend:
    def __init__(self, device: Device, dtype: torch.dtype, *, deterministic: bool) -> None:
        # The interpreter's bfloat16 products are wrong.
        self.dtype = torch.float32 if INTERPRETED and dtype == torch.bfloat16 else dtype
        self.device, self._deterministic = device, deterministic

    def array(self, values: Tensor) -> Tensor:
        return values.to(self.device.torch, torch.float32, copy=True)

    def matrix(self, weight: Weight, bias: Tensor | None) -> CublasMatrix:
        stack = Stack(1, weight, self.dtype, self.device.torch)
        stack.put(0, weight)
        kind = InvariantMatrix if self._deterministic or isinstance(weight, Quantised) else CublasMatrix
        return kind(stack, None if bias is None else bias.to(self.device.torch, self.dtype), self.device)

    def view(self, values: Tensor) -> Tensor:
        return values

    def mixture(self, experts: Experts, weights: ExpertWeights) -> TritonMixture:
        return TritonMixture(experts, weights, self.device, self.dtype, self.silu_multiply)

    def block_bytes(self, spec: ModelSpec, dtype: torch.dtype, block_size: int) -> int:
        return spec.kv_geometry(dtype).token_bytes * block_size

    def cache(self, spec: ModelSpec, dtype: torch.dtype, block_size: int, num_blocks: int) -> PagedCache:
        widest = max(dtype, self.dtype, key=lambda kind: kind.itemsize)
        return PagedCache(
            spec, dtype, block_size, num_blocks, self.device, widest=widest, deterministic=self._deterministic
        )

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return functional.pad(x, (0, 1)).index_select(1, columns)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        out, padded = torch.empty_like(residual, dtype=self.dtype), next_power_of_2(width)
        warps = min(16, max(4, padded // 512))
        launch(
            elementwise.add_rms_norm,
            (rows,),
            residual,
            update,
            weight,
            out,
            epsilon,
            WIDTH=width,
            PADDED=padded,
            num_warps=warps,
        )
        return out

    def silu_multiply(self, gate_up: Tensor) -> Tensor:
        rows, width, columns = len(gate_up), gate_up.shape[1] // 2, 1024
        out = gate_up.new_empty(rows, width)
        launch(
            elementwise.silu_multiply,
            (rows, cdiv(width, columns)),
            gate_up,
            out,
            WIDTH=width,
            COLUMNS=columns,
        )
        return out

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> None:
        """A row of `draws` is a `Draw`'s fields."""
        rows, vocabulary = logits.shape
        run = min(8192, next_power_of_2(vocabulary))
        launch(sampling.sample, (rows,), logits, draws, out, VOCABULARY=vocabulary, RUN=run, num_warps=16)
