"""One matrix on a GPU, and the candidates for its product: torch's libraries and our own kernel."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from kvengine.backends.gpu import matmul, tilings
from kvengine.backends.gpu.activations import Activations, quantised
from kvengine.backends.gpu.autotune import Autotuner, Candidate
from kvengine.backends.gpu.launch import launch
from kvengine.backends.gpu.stack import INT4_INPUTS, INT4_OUTPUTS, Stack
from kvengine.backends.gpu.tilings import Tiling
from kvengine.platform.device import Device
from kvengine.quantization.matrices import RUN, Weight

# A matrix is widened in slabs of this many values, so that it needs little memory.
_SLAB_VALUES = 1 << 26
# Split-K is tried up to this many programs for each processor, and down to this many inputs for each.
_MOST_PROGRAMS, _LEAST_INPUTS = 8, 512
_FP8_BLOCK = 128


class TunedMatrix:
    tolerance = 0.02

    def __init__(
        self, stack: Stack, bias: Tensor | None, device: Device, tuner: Autotuner, *, takes_fp8: bool
    ) -> None:
        self._stack, self._bias, self._device, self._tuner = stack, bias, device, tuner
        self.takes_fp8 = takes_fp8
        self.name = f"{stack}{', FP8 inputs' * takes_fp8}{', with a bias' * (bias is not None)}"
        self._arrivals = stack.values.new_zeros(_MOST_PROGRAMS * device.processors, dtype=torch.int32)

    def put(self, weight: Weight, bias: Tensor | None) -> None:
        self._stack.put(0, weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)

    def multiply(self, x: Tensor) -> Tensor:
        return self.multiply_prepared(quantised(x) if self.takes_fp8 else Activations(x))

    def multiply_prepared(self, x: Activations) -> Tensor:
        """They must be in FP8 if it `takes_fp8`."""
        return self._tuner.best(self, len(x.values)).run(self, x) if len(x.values) else self._result(x)

    def look_up(self, indices: Tensor) -> Tensor:
        return self._stack.look_up(indices)

    def candidates(self, size: int) -> list[Candidate]:
        stack, kind = self._stack, TunedMatrix
        own = tilings.tilings_for(size, stack, self._device, takes_fp8=self.takes_fp8)
        found = [Candidate(str(one), partial(kind._triton, tiling=one), True) for one in own]
        if self.takes_fp8:  # In case no FP8 kernel works here.
            tiling = tilings.tilings_for(size, stack, self._device, takes_fp8=False)[0]
            found.insert(
                1, Candidate("Triton, widening", partial(kind._triton_widening, tiling=tiling), True)
            )
        for one in [] if self._tuner.deterministic else own:
            found += [
                Candidate(f"{one}, split-K {splits}", partial(kind._triton, tiling=one, splits=splits))
                for splits in (2, 4, matmul.MAX_SPLITS.value)
                if one.ROWS <= 64
                and self._programs(size, one) * splits <= len(self._arrivals)
                and self._programs(size, one) < 2 * self._device.processors
                and stack.inputs // splits >= _LEAST_INPUTS
            ]
        return found + self._libraries(size)

    def random_inputs(self, size: int) -> tuple[Activations]:
        stack = self._stack
        return (Activations.random(stack.values, size, stack.inputs, stack.dtype, fp8=self.takes_fp8),)

    def oracle(self, rows: Tensor, x: Activations) -> Tensor:
        own, slabs = x.widened(torch.float32)[rows], self._slabs(_SLAB_VALUES // 4)
        products = torch.cat([own @ self._stack.floats(0, one.start, one.stop).T for one in slabs], 1)
        return products if self._bias is None else products + self._bias

    def _libraries(self, size: int) -> list[Candidate]:
        stack, kind = self._stack, TunedMatrix
        if not stack.kind:
            unsplit = [Candidate("cuBLASLt, no split-K", kind._cublaslt)] * self._device.is_gpu
            return [Candidate("cuBLAS", kind._cublas), *unsplit]
        if self.takes_fp8:
            is_aligned = not (stack.inputs % (stack.group or RUN) or stack.outputs % 16)
            by_row = is_aligned and not stack.group and stack.dtype == torch.bfloat16
            by_block = is_aligned and stack.group == _FP8_BLOCK and self._device.capability[0] == 9
            return [Candidate("_scaled_mm", kind._scaled_mm)] * (by_row or by_block)
        found = [Candidate("widening, then cuBLAS", kind._widen_then_cublas)] * (size >= 128)
        is_aligned = not (stack.inputs % INT4_INPUTS or stack.outputs % INT4_OUTPUTS)
        fits_torch = (
            stack.kind == "int4" and stack.dtype == torch.bfloat16 and stack.group in (32, 64, 128, 256)
        )
        if fits_torch and is_aligned and size <= 32:
            found.append(Candidate("_weight_int4pack_mm", kind._int4pack_mm))
        return found

    def _triton(self, x: Activations, tiling: Tiling, splits: int = 1) -> Tensor:
        stack, out = self._stack, self._result(x)
        weight = stack.values if x.scales is None else stack.values.view(torch.float8_e4m3fn)
        programs = self._programs(len(out), tiling)
        if programs > len(self._arrivals):  # A size beyond any that was tuned.
            splits = 1
        parts = out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else None
        launch(
            matmul.multiply, (programs, splits), *x, weight, stack.scales, self._bias, out, parts,
            self._arrivals, len(out), stack.outputs, stack.inputs, **tilings.constants(tiling, stack),
        )  # fmt: skip
        return out

    def _triton_widening(self, x: Activations, tiling: Tiling) -> Tensor:
        return self._triton(Activations(x.widened(self._stack.dtype)), tiling)

    def _cublas(self, x: Activations) -> Tensor:
        return functional.linear(x.values, self._stack.values[0], self._bias)

    def _cublaslt(self, x: Activations) -> Tensor:
        with self._device.without_split_k():
            return self._cublas(x)

    def _scaled_mm(self, x: Activations) -> Tensor:
        stack, (codes, scales), rows = self._stack, x, len(x.values)
        assert scales is not None
        assert stack.scales is not None
        if stack.group:  # cuBLASLt wants a scale for each block of a row, and rows in fours.
            if padding := -rows % 4:
                codes = functional.pad(codes.view(torch.uint8), (0, 0, 0, padding)).view(codes.dtype)
                scales = functional.pad(scales, (0, 0, 0, padding))
            scales = scales.T.repeat(stack.scales.shape[1], 1).T
        weight = stack.values[0].view(codes.dtype).T
        out = torch._scaled_mm(
            codes, weight, scales, stack.scales[0], out_dtype=stack.dtype, use_fast_accum=not stack.group
        )
        return self._biased(out[:rows])

    def _int4pack_mm(self, x: Activations) -> Tensor:
        stack = self._stack
        assert stack.scales is not None
        return self._biased(
            torch._weight_int4pack_mm(x.values, stack.values[0], stack.group, stack.scales[0])
        )

    def _widen_then_cublas(self, x: Activations) -> Tensor:
        """With many rows, widening is a small part of the work."""
        stack, out, slabs, columns = self._stack, self._result(x), self._slabs(_SLAB_VALUES), 32
        floats = out.new_empty(slabs[0].stop, stack.inputs)
        for slab in slabs:
            count = slab.stop - slab.start
            launch(
                matmul.widen, (cdiv(stack.inputs, INT4_INPUTS), cdiv(count, columns)),
                stack.values, stack.scales, floats, slab.start, count, stack.outputs, stack.inputs,
                KIND=stack.kind, GROUP=stack.group, COLUMNS=columns, DEPTH=INT4_INPUTS,
            )  # fmt: skip
            torch.mm(x.values, floats[:count].T, out=out[:, slab])
        return self._biased(out)

    def _biased(self, out: Tensor) -> Tensor:
        return out if self._bias is None else out.add_(self._bias)

    def _result(self, x: Activations) -> Tensor:
        return x.values.new_empty(len(x.values), self._stack.outputs, dtype=self._stack.dtype)

    def _programs(self, rows: int, tiling: Tiling) -> int:
        return -(-rows // tiling.ROWS) * -(-self._stack.outputs // tiling.COLUMNS)

    def _slabs(self, values: int) -> list[slice]:
        outputs, step = self._stack.outputs, max(1, values // self._stack.inputs // 256) * 256
        return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]
