"""A matrix product for `--deterministic`.

cuBLAS picks its tiles, and splits sums, by the number of rows. Here neither depends on the batch.
"""

import triton
import triton.language as tl

# Programs that run together cover this many row tiles, so that both operands stay in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x, weight, bias, out, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`out = x @ weight.T + bias`. `bias` may be None."""
    per_band = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    first_tile, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, BAND)
    row = ((first_tile + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = tl.load(x + row * INPUTS + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0.0)
        right = tl.load(
            weight + column * INPUTS + k[:, None], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))
