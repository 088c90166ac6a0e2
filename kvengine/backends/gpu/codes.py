"""Numbers of 4 and 8 bits, to and from floats.

It takes bit operations, since a GPU converts integers slowly, and sm_80 has no fp8 type.
"""

import triton
import triton.language as tl

from kvengine import quantised

RUN = tl.constexpr(quantised.RUN)


@triton.jit
def from_e4m3(codes):
    """With its sign and a zero before it, e4m3 is a float16 of 1/256 of its value."""
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
    return bits.to(tl.float16, bitcast=True) * 256


@triton.jit
def _nearest(values):
    """Ties go to even. The sum has no bits for a fraction."""
    return (values + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def encoded(values, dtype: tl.constexpr):
    """From float32, as the KV pool stores them. There uint8 stands for e4m3."""
    if dtype == tl.int8:
        values = _nearest(values)
    elif dtype == tl.uint8:
        size = tl.abs(values)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
        values = tl.where(size < 0.015625, _nearest(size * 512), normal) | sign
    return values.to(dtype)


@triton.jit
def decoded(stored, dtype: tl.constexpr):
    if stored.dtype == tl.uint8:
        stored = from_e4m3(stored)
    return stored.to(dtype)


@triton.jit
def load_weights(
    weight, scales, rows, is_live, first, inputs, dtype: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`[input, output]`: `DEPTH` inputs from `first`, of a `Stack`'s `rows`. Past the end they are finite."""
    if KIND is None:
        k = first + tl.arange(0, DEPTH)[:, None]
        tile = tl.load(weight + rows[None, :] * inputs + k, is_live[None, :] & (k < inputs), 0.0)
    else:
        rows, is_live, width = rows[:, None], is_live[:, None], tl.cdiv(inputs, RUN) * RUN
        PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
        places = tl.multiple_of(first // PER_BYTE, 16) + tl.arange(0, DEPTH // PER_BYTE)[None, :]
        row_bytes = tl.multiple_of(width // PER_BYTE, 16)
        codes = tl.load(weight + rows * row_bytes + places, is_live & (places < row_bytes), 0)
        runs = first + RUN * tl.arange(0, DEPTH // RUN)[None, :]
        own, has_run = scales + (rows * tl.cdiv(width, GROUP) + runs // GROUP) * 2, is_live & (runs < inputs)
        scale, zero = tl.load(own, has_run, 0.0).to(tl.float32), tl.load(own + 1, has_run, 0.0).to(tl.float32)
        if KIND == "fp8":
            values = from_e4m3(codes).to(tl.float32)
        else:  # A code in the top bits of the fraction of 256 adds itself to 256.
            codes = codes.to(tl.int32)
            if KIND == "int4":
                codes = tl.interleave(codes & 15, codes >> 4)
            values, zero = (codes << 15 | 0x43800000).to(tl.float32, bitcast=True), zero + 256
        values = tl.reshape(values, (rows.shape[0], DEPTH // RUN, RUN))
        values = values * scale[:, :, None] - (zero * scale)[:, :, None]
        tile = tl.trans(tl.reshape(values.to(dtype), (rows.shape[0], DEPTH)))
    return tile
