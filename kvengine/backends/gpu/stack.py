"""Matrices of one shape and format on a GPU, as `weight_tiles.load_weights` reads them."""

import torch
from torch import Tensor
from torch.nn import functional

from kvengine.quantization.matrices import BITS, RUN, Quantised, Weight, values_of

# int4 is in the layout of torch's own 4-bit product, so that both it and our kernels read one copy.
# That is the order in which a tensor core's threads hold a tile of this many outputs and inputs.
# fp4 is in the same layout.
INT4_OUTPUTS, INT4_INPUTS = 8, 128
_MIDDLES = {"int4": 8, "int8": 128}


class Stack:
    """`values` is `[matrix, output, input]`, with 8-bit codes padded to whole runs. For 4-bit codes it is
    `[matrix, 8 outputs, 128 inputs, thread, word]`.

    For fp4 and fp8, `scales` is `[matrix, group, output]`. For integers a last axis has the scale and an
    offset, and a weight is `(code - middle code) * scale + offset`.
    """

    def __init__(self, count: int, like: Weight, dtype: torch.dtype, place: torch.device) -> None:
        self.outputs, self.inputs = outputs, inputs = like.shape
        self.dtype, self.kind, self.group = dtype, None, 0  # A group of 0 is a whole row.
        self.scales: Tensor | None = None
        self.is_4_bit = isinstance(like, Quantised) and BITS[like.kind] == 4
        shape: tuple[int, ...] = like.shape
        if isinstance(like, Quantised):
            groups, scale_dtype = like.scales.shape[1], torch.float32
            self.kind, self.group = like.kind, like.group * (groups > 1)
            shape, dtype = (outputs, inputs + -inputs % RUN), torch.uint8
            if self.is_4_bit:
                outputs += -outputs % INT4_OUTPUTS
                shape = outputs // INT4_OUTPUTS, -(-inputs // INT4_INPUTS), 32, 4
                scale_dtype, dtype = self.dtype, torch.int32
            pair = (2,) * (like.kind in _MIDDLES)
            self.scales = torch.zeros(count, groups, outputs, *pair, dtype=scale_dtype, device=place)
        self.values = torch.empty(count, *shape, dtype=dtype, device=place)

    def __str__(self) -> str:
        form = f"{self.kind}, groups of {self.group or self.inputs}, for " if self.kind else ""
        return f"{self.outputs} x {self.inputs} in {form}{str(self.dtype).removeprefix('torch.')}"

    @property
    def memory(self) -> list[Tensor]:
        return [self.values] if self.scales is None else [self.values, self.scales]

    def put(self, index: int, weight: Weight) -> None:
        if isinstance(weight, Tensor):
            self.values[index] = weight
            return
        assert self.scales is not None
        scales, codes = weight.scales.float().T, weight.codes.to(self.values.device)
        if weight.kind in _MIDDLES:
            scales = torch.stack([scales, (_MIDDLES[weight.kind] - weight.zeros.float().T) * scales], 2)
        self.scales[index, :, : self.outputs] = scales
        self.values[index] = (
            _packed(codes) if self.is_4_bit else functional.pad(codes, (0, -self.inputs % RUN))
        )

    def floats(self, index: int, start: int, stop: int) -> Tensor:
        """Those outputs of one matrix, for the oracle. `start` is a multiple of 8."""
        stop = min(stop, self.outputs)
        if self.is_4_bit:
            values = _unpacked(self.values[index, start // INT4_OUTPUTS : -(-stop // INT4_OUTPUTS)])
        else:
            values = self.values[index, start:stop]
        scales = None if self.scales is None else self.scales[index, :, start:stop]
        return self._widened(values[: stop - start], scales)

    def look_up(self, indices: Tensor) -> Tensor:
        """Not for 4-bit codes, in which embeddings are never stored."""
        scales = None if self.scales is None else self.scales[0].index_select(1, indices)
        return self._widened(self.values[0].index_select(0, indices), scales)

    def _widened(self, values: Tensor, scales: Tensor | None) -> Tensor:
        values = values[:, : self.inputs]
        if scales is None:
            return values.float()
        scales = scales.transpose(0, 1).float()
        if self.group:
            scales = scales.repeat_interleave(self.group, 1)[:, : self.inputs]
        if self.kind == "fp4" or self.kind == "fp8":
            return values_of(self.kind, values) * scales
        return (values.float() - _MIDDLES[str(self.kind)]) * scales[..., 0] + scales[..., 1]


def _packed(codes: Tensor) -> Tensor:
    """Input `32 word + 8 i + 2 lane + half` of an output is in bits `16 half + 4 i` of that lane's word."""
    codes = functional.pad(codes, (0, -codes.shape[1] % INT4_INPUTS, 0, -len(codes) % INT4_OUTPUTS))
    # [8 outputs, output, 128 inputs, word, i, lane, half]
    parts = codes.view(len(codes) // INT4_OUTPUTS, INT4_OUTPUTS, -1, 4, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    pairs = (parts[..., ::2] | parts[..., 1::2] << 4).contiguous()
    return pairs.view(len(pairs), -1, 32, 16).view(torch.int32)


def _unpacked(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8)
    parts = torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1, INT4_OUTPUTS, 4, 4, 2, 4)
    return parts.permute(0, 2, 1, 4, 6, 3, 5).reshape(len(words) * INT4_OUTPUTS, -1)
