"""The small operations between matrix products. Each program has one token, and sums in float32."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(residual, update, weight, out, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """`residual += update; out = rms_norm(residual) * weight`. `update` may be None."""
    columns = tl.arange(0, PADDED)
    live = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + cells, live, 0.0)
    if update is not None:
        x += tl.load(update + cells, live, 0.0).to(tl.float32)
        tl.store(residual + cells, x, live)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + cells, x * scale * tl.load(weight + columns, live), live)


@triton.jit
def silu_multiply(gate_up, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, live, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, live)
