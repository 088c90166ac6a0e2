"""The engine's operations on a GPU. Activations are in `dtype`; the residual and sums in float32."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from kvengine.backends.gpu import activations, elementwise, sampling
from kvengine.backends.gpu.attention_trials import tuned_tiler
from kvengine.backends.gpu.autotune import Autotuner
from kvengine.backends.gpu.cache import PagedCache, paged_cache
from kvengine.backends.gpu.head_matrices import HeadMatrices
from kvengine.backends.gpu.launch import INTERPRETED, launch
from kvengine.backends.gpu.lora import TritonLora
from kvengine.backends.gpu.matrix import TunedMatrix
from kvengine.backends.gpu.mixture import TunedMixture
from kvengine.backends.gpu.offloading import Offloading
from kvengine.backends.gpu.recurrent_cache import RecurrentCache
from kvengine.backends.gpu.stack import Stack
from kvengine.backends.gpu.tuning_cache import TuningCache
from kvengine.models.ops import NO_EXTRAS, Backend, ExpertExtras, ExpertWeights, Product
from kvengine.models.parts import Activation, Experts, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.platform.device import Device
from kvengine.quantization.matrices import Weight

# Part of the numerics id. Raise it with any change to the bits that `--deterministic` gives.
KERNEL_REVISION = 2


class TritonBackend(Backend[Tensor]):
    def __init__(
        self, device: Device, dtype: torch.dtype, *, deterministic: bool, fp8_activations: bool = False
    ) -> None:
        # The interpreter's bfloat16 products are wrong.
        self.dtype = torch.float32 if INTERPRETED and dtype == torch.bfloat16 else dtype
        self.device, self._fp8_activations = device, fp8_activations
        self._offloading = Offloading(device)
        self._times = TuningCache.of(device, deterministic=deterministic)
        self.tuner = Autotuner(device, self._times, deterministic=deterministic)

    def rates(self) -> tuple[float, float] | None:
        """Cached, so that a worker has the same step budgets at every start."""
        if not self._times:
            return None
        side, size = 4096, 128 << 20
        with self._times.times(f"rates in {self.dtype}") as times:
            if not {"copy", "product"} <= times.keys():
                square = torch.randn(side, side, dtype=self.dtype, device=self.device.torch)
                source, target = square.new_zeros(2, size, dtype=torch.uint8)
                for name, work in (
                    ("copy", lambda: target.copy_(source)),
                    ("product", lambda: square @ square),
                ):
                    times[name] = min(self.device.seconds(work) for _ in range(5))  # Others may be using it.
            gain = 2 if self._fp8_activations else 1  # As every GPU with FP8 tensor cores is built.
            return 2 * size / times["copy"], gain * 2 * side**3 / times["product"]

    def numerics(self) -> list[object]:
        """A choice that only saves time is left out, so that workers agree however their timings fell."""
        references = {operation: one.name for operation, one in self.tuner.references.items()}
        compiler = self.tuner.deterministic and triton.__version__
        return [KERNEL_REVISION, self._fp8_activations, compiler, references]

    def sleep(self) -> None:
        self._offloading.offload()

    def wake(self) -> None:
        self._offloading.restore()

    def end_tuning(self) -> None:
        self.tuner.close()

    def array(self, values: Tensor) -> Tensor:
        return values.to(self.device.torch, torch.float32, copy=True)

    def matrix(self, weight: Weight, bias: Tensor | None) -> TunedMatrix:
        stack = Stack(1, weight, self.dtype, self.device.torch)
        stack.put(0, weight)
        self._offloading.weights += stack.memory
        bias = None if bias is None else bias.to(self.device.torch, self.dtype)
        takes_fp8 = self._fp8_activations and stack.kind == "fp8"
        return TunedMatrix(stack, bias, self.device, self.tuner, takes_fp8=takes_fp8)

    def view(self, values: Tensor) -> Tensor:
        return values

    def mixture(
        self, experts: Experts, weights: ExpertWeights, extras: ExpertExtras = NO_EXTRAS
    ) -> TunedMixture:
        fp8 = self._fp8_activations
        mixture = TunedMixture(
            experts, weights, extras, self.device, self.dtype, self.tuner, fp8_activations=fp8
        )
        self._offloading.weights += mixture.memory
        return mixture

    def head_matrices(self, weights: Tensor) -> HeadMatrices:
        matrices = HeadMatrices(weights, self.dtype, self.device.torch)
        self._offloading.weights += matrices.memory
        return matrices

    def lora_kernels(self, values: Tensor, table: Tensor) -> TritonLora:
        return TritonLora(values, table)

    def lora_values(self, slots: int, capacity: int, dtype: torch.dtype) -> Tensor:
        self._offloading.weights.append(
            values := torch.empty(slots, capacity, dtype=self.dtype, device=self.device.torch)
        )
        return values

    def cache(
        self, group: CacheGroup[Any], dtype: torch.dtype, block_size: int, num_blocks: int, drafts: int = 0
    ) -> PagedCache | RecurrentCache:
        if isinstance(group.mixer, Recurrent):
            states = RecurrentCache(group, self.dtype, num_blocks, drafts, self.device)
            self._offloading.pools.append(states.states)
            return states
        tiler = tuned_tiler(group, self.dtype, dtype, block_size, self.device, self.tuner)
        cache = paged_cache(group, dtype, block_size, num_blocks, self.device, tiler)
        self._offloading.pools += cache.memory
        return cache

    def as_input(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return functional.pad(x, (0, 1)).index_select(1, columns)

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def copy_rows(self, target: Tensor, source: Tensor) -> None:
        target[: len(source)] = source

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        return activations.normed(residual, update, weight, epsilon, self.dtype, fp8=False).values

    def add(self, total: Tensor, term: Tensor | None, factor: float = 1.0) -> None:
        _by_columns(elementwise.add, total, term, factor)

    def gate(self, values: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return activations.gated(values, gates, activation, self.dtype, fp8=False).values

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        _by_columns(elementwise.soft_cap, logits, float(cap))

    def sum_squares(self, x: Tensor, widths: tuple[int, int]) -> Tensor:
        out = x.new_empty(len(x), 2, dtype=torch.float32)
        _by_runs(elementwise.sum_squares, widths, x, out)
        return out

    def normalise(
        self, x: Tensor, squares: Tensor, widths: tuple[int, int], ranks: int, weights: Tensor, epsilon: float
    ) -> None:
        _by_runs(elementwise.normalise, widths, x, squares, weights, epsilon, ranks)

    def multiply_normed(
        self, matrix: Product[Tensor], residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        if isinstance(matrix, TunedMatrix) and matrix.takes_fp8:
            return matrix.multiply_prepared(
                activations.normed(residual, update, weight, epsilon, self.dtype, fp8=True)
            )
        return super().multiply_normed(matrix, residual, update, weight, epsilon)

    def multiply_activated(self, matrix: Product[Tensor], gate_up: Tensor, activation: Activation) -> Tensor:
        if isinstance(matrix, TunedMatrix) and matrix.takes_fp8:
            return matrix.multiply_prepared(activations.activated(gate_up, activation, fp8=True))
        return super().multiply_activated(matrix, gate_up, activation)

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In place. Each of `rows` has a row of `masks`, with a bit for each token."""
        vocabulary = logits.shape[1]
        run = min(4096, next_power_of_2(vocabulary))
        grid = len(rows), cdiv(vocabulary, run)
        launch(sampling.apply_masks, grid, logits, rows, masks, VOCABULARY=vocabulary, RUN=run)

    def sample(self, logits: Tensor, draws: Tensor, out: Tensor) -> Tensor:
        """A row of `draws` is a `Draw`'s fields. Returns the least logit that each row's filters kept."""
        rows, vocabulary = logits.shape
        run = min(8192, next_power_of_2(vocabulary))
        cutoffs = logits.new_empty(rows, dtype=torch.float32)
        launch(
            sampling.sample,
            (rows,),
            logits,
            draws,
            out,
            cutoffs,
            VOCABULARY=vocabulary,
            RUN=run,
            num_warps=16,
        )
        return cutoffs


def _by_columns(kernel: Any, x: Tensor, *arguments: Any) -> None:
    launch(kernel, (len(x), cdiv(x.shape[1], 1024)), x, *arguments, WIDTH=x.shape[1], COLUMNS=1024)


def _by_runs(kernel: Any, widths: tuple[int, int], x: Tensor, *arguments: Any) -> None:
    columns = next_power_of_2(max(widths))
    launch(
        kernel,
        (len(x), 2),
        x,
        *arguments,
        STRIDE=x.shape[1],
        FIRST=widths[0],
        SECOND=widths[1],
        COLUMNS=columns,
    )
