"""A matrix product for `--deterministic`, and for quantised weights.

cuBLAS splits its sums by the number of rows. Here each output is one chain in the order of its
inputs, so the tile, which does follow the batch, changes no bit.
"""

import triton
import triton.language as tl

from kvengine.backends.gpu.codes import load_weights

# Programs that run together cover this many row tiles, so that both operands stay in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x, weight, scales, bias, out, rows, outputs, inputs, KIND: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`out = x @ weight.T + bias`. `bias` may be None."""
    per_band = BAND * tl.cdiv(outputs, COLUMNS)
    first_tile, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, BAND)
    row = ((first_tile + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, inputs, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = tl.load(x + row * inputs + k[None, :], (row < rows) & (k[None, :] < inputs), 0.0)
        right = load_weights(
            weight, scales, column, column < outputs, first, inputs, left.dtype, KIND, GROUP, DEPTH
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    column = column[None, :]
    if bias is not None:
        sums += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    tl.store(out + row * outputs + column, sums, (row < rows) & (column < outputs))
