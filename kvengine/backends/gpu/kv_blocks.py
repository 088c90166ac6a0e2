"""Writing and copying KV. A layer is `[block, keys or values, kv head, token, dim]`.

A *slot* is `block * block size + the token's place in it`. Offsets have 64 bits, since a pool
can hold more than 2^31 values. 8-bit KV also has `scales`, laid out alike but with one for all dims.
"""

import triton
import triton.language as tl

from kvengine.backends.gpu.codes import encoded


@triton.jit
def key_offset(block, place, kv_head, KV_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr):
    """The token's value lies `KV_HEADS * BLOCK_SIZE * SIZE` further on."""
    return ((block.to(tl.int64) * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + place) * SIZE


@triton.jit
def _rotated(halves, live, dims, cos, sin, norm, epsilon, SIZE: tl.constexpr):
    first = tl.load(halves, live, 0.0).to(tl.float32)
    second = tl.load(halves + SIZE // 2, live, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + epsilon)
        first *= scale * tl.load(norm + dims, dims < SIZE // 2, 0.0)
        second *= scale * tl.load(norm + SIZE // 2 + dims, dims < SIZE // 2, 0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _store(kv, scales, row, first, second, dims, is_stored, PEAK: tl.constexpr, SIZE: tl.constexpr):
    """A key or value for each head, in two halves."""
    if scales is not None:
        largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
        scale = tl.maximum(largest, 1e-30) / PEAK
        tl.store(scales + row, scale, is_stored)
        first, second = first / scale, second / scale
    target, stored = kv + row * SIZE + dims, is_stored & (dims < SIZE // 2)
    tl.store(target, encoded(first, kv.dtype.element_ty), stored)
    tl.store(target + SIZE // 2, encoded(second, kv.dtype.element_ty), stored)


@triton.jit
def rotate_and_store(
    qkv, cosines, sines, slots, query_norm, key_norm, kv, scales, epsilon, PEAK: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, PADDED_SIZE: tl.constexpr,
):  # fmt: skip
    """Rotates one token's queries in place and stores its KV, unless its slot is negative."""
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE
    dims = tl.arange(0, PADDED_SIZE // 2)[None, :]
    in_half = dims < SIZE // 2
    cos = tl.load(cosines + token * (SIZE // 2) + dims, in_half, 0.0)
    sin = tl.load(sines + token * (SIZE // 2) + dims, in_half, 0.0)

    head = tl.arange(0, PADDED_HEADS)[:, None]
    queries, live = row + head * SIZE + dims, (head < HEADS) & in_half
    first, second = _rotated(queries, live, dims, cos, sin, query_norm, epsilon, SIZE)
    tl.debug_barrier()  # Several threads may read a value that one of them is about to overwrite.
    tl.store(queries, first, live)
    tl.store(queries + SIZE // 2, second, live)

    slot, kv_head = tl.load(slots + token), tl.arange(0, PADDED_KV_HEADS)[:, None]
    keys, is_stored = row + (HEADS + kv_head) * SIZE + dims, kv_head < tl.where(slot >= 0, KV_HEADS, 0)
    target = key_offset(slot // BLOCK_SIZE, slot % BLOCK_SIZE, kv_head, KV_HEADS, BLOCK_SIZE, 1)
    key_first, key_second = _rotated(keys, is_stored & in_half, dims, cos, sin, key_norm, epsilon, SIZE)
    _store(kv, scales, target, key_first, key_second, dims, is_stored, PEAK, SIZE)
    value_first = tl.load(keys + KV_HEADS * SIZE, is_stored & in_half, 0.0).to(tl.float32)
    value_second = tl.load(keys + KV_HEADS * SIZE + SIZE // 2, is_stored & in_half, 0.0).to(tl.float32)
    _store(kv, scales, target + KV_HEADS * BLOCK_SIZE, value_first, value_second, dims, is_stored, PEAK, SIZE)


@triton.jit(do_not_specialize=["first_layer", "first_head", "tokens"])
def copy_tokens(
    kv, slots, plain, layer_stride, first_layer, first_head, tokens,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, WIRE_ROW: tl.constexpr, TOKENS: tl.constexpr, INTO_POOL: tl.constexpr,
):  # fmt: skip
    """Copies between the pool and `plain[layer, keys or values, kv head, token, :SIZE]`."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    head, plane = tl.program_id(1), tl.program_id(2).to(tl.int64)
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    live = (token < tokens) & (dims < SIZE)
    slot = tl.load(slots + token, token < tokens, 0)
    pooled = kv + (first_layer + plane // 2) * layer_stride + plane % 2 * KV_HEADS * BLOCK_SIZE * SIZE + dims
    pooled += key_offset(slot // BLOCK_SIZE, slot % BLOCK_SIZE, first_head + head, KV_HEADS, BLOCK_SIZE, SIZE)
    wired = plain + ((plane * tl.num_programs(1) + head) * tokens + token) * WIRE_ROW + dims
    if INTO_POOL:
        tl.store(pooled, tl.load(wired, live), live)
    else:
        tl.store(wired, tl.load(pooled, live), live)
