"""Convolutions and the delta rule: one kernel of each for prefill, decode and accepted drafts.

A row of `spans` is a `StateSpan`, and `states` is a `StatePool`'s. The grid's last axis is for accepted
drafts, which go through all the layers in one launch.
"""

import triton
import triton.language as tl

from kvengine.batch import StateSpan
from kvengine.models import parts

FIELDS, COLUMNS = tl.constexpr(len(StateSpan._fields)), tl.constexpr(parts.STATE_COLUMNS)
TOKENS, CHANNELS = tl.constexpr(8), tl.constexpr(128)


@triton.jit
def _inputs(rows, tail, seen, is_live, has_tail, WIDTH: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr):
    """The span's inputs at `seen`. Those before its first are in the tail."""
    own = tl.load(rows + seen.to(tl.int64) * WIDTH, is_live & (seen >= 0), 0.0).to(tl.float32)
    return own + tl.load(
        tail + (seen + TAPS - 1) * SIZE, is_live & (seen < tl.where(has_tail, 0, -TAPS)), 0.0
    )


@triton.jit(do_not_specialize=["first_layer", "x_stride"])
def convolve(
    x, taps, positions, spans, states, out, first_layer, x_stride, LAYERS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, STATE: tl.constexpr, TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr,
    SILU: tl.constexpr,
):  # fmt: skip
    """A program has some channels of one span. A head has `SIZE`. With no `out`, only the tail changes."""
    span = spans + tl.program_id(0) * FIELDS
    first, count, source = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 3).to(tl.int64)
    if count == 0:
        return
    WIDTH: tl.constexpr = HEADS * SIZE
    column = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    rows, in_width = x + tl.program_id(2).to(tl.int64) * x_stride + first * WIDTH + column, column < WIDTH
    cells = states + ((first_layer + tl.program_id(2)) * HEADS + column // SIZE) * STATE + column % SIZE
    tail = cells + source * LAYERS * HEADS * STATE
    if out is not None:
        for start in range(0, count, TOKENS):
            token = (start + tl.arange(0, TOKENS))[:, None]
            is_live = (token < count) & in_width
            total = tl.broadcast_to(tl.load(taps + TAPS * WIDTH + column, in_width, 0.0), (TOKENS, CHANNELS))
            for tap in tl.static_range(TAPS):
                values = _inputs(rows, tail, token + tap + 1 - TAPS, is_live, source >= 0, WIDTH, SIZE, TAPS)
                weight = tl.load(taps + tap * WIDTH + column, in_width, 0.0)
                total = tl.fma(values, tl.broadcast_to(weight, values.shape), total)
            tl.store(
                out + (first + token) * WIDTH + column, total * tl.sigmoid(total) if SILU else total, is_live
            )
    back, position = tl.arange(0, PADDED_TAPS)[:, None], tl.load(positions + first)
    is_kept = (back < TAPS - 1) & in_width
    for index in tl.static_range(3):  # The target comes last, since it may be the source.
        after = tl.load(span + 2) if index == 2 else tl.load(span + 5 + 2 * index) - position
        if (after > 0) & (after <= count):
            kept = _inputs(rows, tail, after + back + 1 - TAPS, is_kept, source >= 0, WIDTH, SIZE, TAPS)
            slot = tl.load(span + (4 if index == 2 else 6 + 2 * index)).to(tl.int64)
            tl.debug_barrier()
            tl.store(cells + slot * LAYERS * HEADS * STATE + back * SIZE, kept, is_kept)


@triton.jit
def _unit(vector):
    return vector * tl.rsqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit(do_not_specialize=["first_layer", "qkv_stride", "gates_stride"])
def delta_rule(
    qkv, gates, rates, positions, spans, states, out, first_layer, qkv_stride, gates_stride,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, STATE: tl.constexpr, TAIL: tl.constexpr,
    GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, PADDED_KEY_SIZE: tl.constexpr,
):  # fmt: skip
    """A program keeps a run of one value head's dimensions in registers, for all of a span's tokens."""
    span, layer = spans + tl.program_id(1) * FIELDS, tl.program_id(2).to(tl.int64)
    first, count, known = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    if count == 0:
        return
    VALUES: tl.constexpr = SIZE - 2 * KEY_SIZE
    SLOT: tl.constexpr = LAYERS * HEADS * STATE
    head, dim = tl.program_id(0) * COLUMNS // VALUES, tl.program_id(0) * COLUMNS % VALUES
    value_head = head * GROUP + dim // (VALUES // GROUP)
    dims, columns = tl.arange(0, PADDED_KEY_SIZE), tl.arange(0, COLUMNS)
    in_key, source, position = dims < KEY_SIZE, tl.load(span + 3).to(tl.int64), tl.load(positions + first)
    cells = states + ((first_layer + layer) * HEADS + head) * STATE + TAIL + dim * KEY_SIZE
    cells += dims[:, None] * COLUMNS + columns[None, :]
    state = tl.load(cells + source * SLOT, dims[:, None] < tl.where(source >= 0, KEY_SIZE, 0), 0.0)
    own_rates = rates + layer * 2 * HEADS * GROUP + value_head
    speed, shift = tl.load(own_rates), tl.load(own_rates + HEADS * GROUP)
    first_after, second_after = tl.load(span + 5) - position, tl.load(span + 7) - position
    tl.debug_barrier()  # The target may be the source.
    for token in tl.range(count, num_stages=3):
        row = qkv + layer * qkv_stride + ((first + token) * HEADS + head) * SIZE
        query = _unit(tl.load(row + dims, in_key, 0.0).to(tl.float32))
        key = _unit(tl.load(row + KEY_SIZE + dims, in_key, 0.0).to(tl.float32))[:, None]
        value = tl.load(row + 2 * KEY_SIZE + dim + columns).to(tl.float32)
        own_gates = gates + layer * gates_stride + (first + token) * 2 * HEADS * GROUP + value_head
        write, rate = (
            tl.sigmoid(tl.load(own_gates).to(tl.float32)),
            tl.load(own_gates + HEADS * GROUP) + shift,
        )
        state *= tl.exp(-speed * (tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))))
        state += key * ((value - tl.sum(state * key, 0)) * write)[None, :]
        mixed = tl.sum(state * query[:, None], 0) * KEY_SIZE**-0.5
        tl.store(out + ((first + token) * HEADS + head) * VALUES + dim + columns, mixed)
        if token + 1 == first_after:
            tl.store(cells + tl.load(span + 6).to(tl.int64) * SLOT, state, in_key[:, None])
        if token + 1 == second_after:
            tl.store(cells + tl.load(span + 8).to(tl.int64) * SLOT, state, in_key[:, None])
        if token + 1 == known:
            tl.store(cells + tl.load(span + 4).to(tl.int64) * SLOT, state, in_key[:, None])
