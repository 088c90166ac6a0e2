"""LoRA's two small products, for tiles of rows that share an adapter. See `ops.LoraKernels` for the arrays.

`low` is `[tile, part, split, row, rank]`. The splits of the inputs depend only on the matrix, and are added
in order, so a row's result is the same bits in any batch.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)


@triton.jit
def _locate(tiles, spans, values, table, capacity, slots, table_parts):
    """This program's rows, its part's span, and the adapter's rank and A for that part."""
    tile, span = tiles + tl.program_id(0) * (1 + ROWS), spans + tl.program_id(1) * 5
    owner = tl.load(tile).to(tl.int64)
    slot = owner % slots
    entry = table + (slot * table_parts + tl.load(span) + owner // slots) * 2
    rank, start = tl.load(entry, owner >= 0, 0), tl.load(entry + 1, owner >= 0, 0)
    a = values + tl.multiple_of(slot * capacity + start, 16)
    return tl.load(tile + 1 + tl.arange(0, ROWS)).to(tl.int64), span, rank.to(tl.int32), a


@triton.jit
def _low_of(low, split, first_rank, SPLITS: tl.constexpr, MOST_RANK: tl.constexpr):
    own = ((tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * SPLITS + split).to(tl.int64)
    return (
        low
        + (own * ROWS + tl.arange(0, ROWS)[:, None]) * MOST_RANK
        + first_rank
        + tl.arange(0, RANKS)[None, :]
    )


@triton.jit
def shrink(
    x, low, tiles, spans, values, table, capacity, slots, table_parts, width, INPUTS: tl.constexpr,
    LOOKS_UP: tl.constexpr, SPLITS: tl.constexpr, MOST_RANK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`low = x @ A.T`, or with token ids for `x`, their columns of A."""
    rows, span, rank, a = _locate(tiles, spans, values, table, capacity, slots, table_parts)
    split, first_rank = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS * RANKS
    if first_rank >= rank:
        return
    a += (first_rank + tl.arange(0, RANKS))[None, :] * INPUTS
    if LOOKS_UP:
        sums = tl.load(a + tl.load(x + rows, rows >= 0, 0)[:, None]).to(tl.float32)
    else:
        starts = x + rows[:, None] * width + tl.load(span + 1) // INPUTS * INPUTS
        steps, sums = tl.cdiv(INPUTS, DEPTH), tl.zeros((ROWS, RANKS), tl.float32)
        for step in range(steps * split // SPLITS, steps * (split + 1) // SPLITS):
            k = step * DEPTH + tl.arange(0, DEPTH)
            left = tl.load(starts + k[None, :], (rows >= 0)[:, None] & (k < INPUTS)[None, :], 0.0)
            sums = tl.dot(
                left, tl.load(a + k[:, None], (k < INPUTS)[:, None], 0.0), sums, input_precision="ieee"
            )
    tl.store(_low_of(low, split, first_rank, SPLITS, MOST_RANK), sums)


@triton.jit
def expand(
    out, low, tiles, spans, values, table, capacity, slots, table_parts, width, INPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr, SPLITS: tl.constexpr, MOST_RANK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`out += low @ B.T`."""
    rows, span, rank, a = _locate(tiles, spans, values, table, capacity, slots, table_parts)
    # Told their alignment, the compiler moves whole vectors.
    first, outputs = tl.load(span + 3) // ALIGNMENT * ALIGNMENT, tl.load(span + 4) // ALIGNMENT * ALIGNMENT
    if rank == 0 or tl.program_id(2) * COLUMNS >= outputs:
        return
    rank, column = rank // RANKS * RANKS, tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    b = a + rank * INPUTS + column * rank + tl.arange(0, RANKS)[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_rank in range(0, rank, RANKS):
        left = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(_low_of(low, split, first_rank, SPLITS, MOST_RANK))
        right = tl.load(b + first_rank, column < outputs, 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    cells, is_live = out + rows[:, None] * width + first + column, (rows >= 0)[:, None] & (column < outputs)
    tl.store(cells, tl.load(cells, is_live, 0.0).to(tl.float32) + sums, is_live)


@triton.jit
def _own_pairs(lists, count, slot_of, start, CHOSEN: tl.constexpr, PAIRS: tl.constexpr):
    """A run of one expert's pairs, and a 1 for each whose token has this program's slot."""
    places = start + tl.arange(0, PAIRS)
    pairs = tl.load(lists + places, places < count, 0)
    return pairs, (tl.load(slot_of + pairs // CHOSEN, places < count, -1) == tl.program_id(1)).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def group_pairs(lists, counts, slot_of, tiles, used, tokens, CHOSEN: tl.constexpr, PAIRS: tl.constexpr):
    """Gives tiles to the pairs of one expert and one slot. `tiles` must start at -1, and `used` at 0."""
    expert, found = tl.program_id(0), 0
    count, lists = tl.load(counts + expert), lists + expert * tokens
    for start in range(0, count, PAIRS):
        found += tl.sum(_own_pairs(lists, count, slot_of, start, CHOSEN, PAIRS)[1])
    if found == 0:
        return
    row = tl.atomic_add(used, tl.cdiv(found, ROWS), sem="relaxed") * ROWS
    for start in range(0, count, PAIRS):
        pairs, is_own = _own_pairs(lists, count, slot_of, start, CHOSEN, PAIRS)
        rows = row + tl.cumsum(is_own, 0) - is_own
        tile = tiles + rows // ROWS * (1 + ROWS)
        tl.store(tile, tl.program_id(1) + expert * tl.num_programs(1), (is_own > 0) & (rows % ROWS == 0))
        tl.store(tile + 1 + rows % ROWS, pairs, is_own > 0)
        row += tl.sum(is_own)
