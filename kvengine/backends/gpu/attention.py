"""Paged flash attention.

A *tile* is a few consecutive tokens of one sequence: (first row in the batch, token count, first
position, where its block table starts). A program takes one tile and one KV head; its rows are
the (token, query head) pairs that share that head, so KV is read once for the whole group.

A decoding token fills few programs, so its context may be split among several and then merged.
"""

import triton
import triton.language as tl

from kvengine.backends.gpu.kv_blocks import key_offset

# Finite, so that a row which has seen only masked keys makes no NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def attend(
    qkv, kv, tiles, tables, out, parts, part_weights, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fills `out[token, head, dim]`, or else `parts[tile, head, split, dim]` and their log2 weights.

    Keys are taken in runs that start at multiples of `KEYS`, and a masked key adds an exact zero.
    So without splits, a token's result does not depend on the tile that it is in.
    """
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_token, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    first_position, table = tl.load(tiles + 4 * tile + 2), tables + tl.load(tiles + 4 * tile + 3)

    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)[None, :]
    token, head = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    position = (first_position + rows // GROUP)[:, None]
    live = (rows < count * GROUP)[:, None] & (dims < SIZE)
    queries = tl.load(qkv + ((token * (HEADS + 2 * KV_HEADS) + head) * SIZE)[:, None] + dims, live, 0.0)

    end = first_position + count
    start = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS
    length = tl.cdiv(tl.cdiv(end - start, KEYS), splits) * KEYS
    start += split * length
    end = tl.minimum(end, start + length)

    peak, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, PADDED_SIZE), tl.float32)
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        block = tl.load(table + seen // BLOCK_SIZE, seen < end, 0)
        cells = kv + key_offset(block, seen % BLOCK_SIZE, kv_head, KV_HEADS, BLOCK_SIZE, SIZE)[:, None] + dims
        stored = (seen < end)[:, None] & (dims < SIZE)  # Later slots may hold anything.
        keys = tl.load(cells, stored, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        visible = (seen[None, :] <= position) & (seen[None, :] > position - window)
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        values = tl.load(cells + KV_HEADS * BLOCK_SIZE * SIZE, stored, 0.0).to(queries.dtype)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * fade[:, None], input_precision="ieee")

    total = tl.where(total > 0, total, 1.0)
    mixed /= total[:, None]
    if parts is None:
        tl.store(out + ((token * HEADS + head) * SIZE)[:, None] + dims, mixed, live)
    else:
        part = (tile.to(tl.int64) * HEADS + head) * splits + split
        tl.store(parts + (part * SIZE)[:, None] + dims, mixed, live)
        tl.store(part_weights + part, peak + tl.log2(total), rows < count * GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, part_weights, tiles, out, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """For tiles of one token, or of none."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, count = tl.load(tiles + 4 * tile).to(tl.int64), tl.load(tiles + 4 * tile + 1)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
    part, used = (tile * HEADS + head) * splits + split, split < splits * count
    logs = tl.load(part_weights + part, used, LOWEST)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(
        parts + part[:, None] * SIZE + dims[None, :], used[:, None] & (dims < SIZE)[None, :], 0.0
    )
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * SIZE + dims, merged, dims < SIZE * count)
