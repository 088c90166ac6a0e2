"""Vectors of 16 floats and raw pointers for Numba; LLVM lowers them to whatever the CPU has.

Nothing here lets the compiler reorder or fuse arithmetic, so a kernel rounds exactly as written.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from kvengine.backends.cpu.emit import (
    BFLOAT16_LANE_SLOTS,
    F32,
    FLOATS,
    I32,
    INTS,
    LANES,
    TILE_PANELS,
    Vector,
    broadcast,
    call,
    each,
    fused,
    instruction,
    shuffle,
    store_floats,
    widened,
)


@intrinsic
def address(_: Any, array: Any) -> Any:
    """A pointer to a contiguous array's first element. Unlike a view, it counts no references."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return (types.CPointer(array.dtype)(array), generate) if array.layout == "C" else None


@instruction(lambda pointer, _: pointer)
def at(builder: Any, _: Any, pointer: Any, elements: Any) -> Any:
    return builder.gep(pointer, [elements])


@instruction(types.void)
def prefetch(builder: Any, _: Any, pointer: Any) -> None:
    """Asks for a line in the second-level cache. Any address is harmless."""
    _prefetch(builder, pointer)


def _prefetch(builder: Any, pointer: Any) -> None:
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(2), I32(1))


@instruction(Vector)
def splat(builder: Any, _: Any, value: Any) -> Any:
    return broadcast(builder, value if value.type == F32 else builder.fptrunc(value, F32))


@instruction(Vector)
def load(builder: Any, kinds: Any, pointer: Any) -> Any:
    """Sixteen values, widened exactly to float32."""
    return widened(builder, kinds[0].dtype, pointer)


@instruction(types.void)
def store(builder: Any, _: Any, pointer: Any, vector: Any) -> None:
    store_floats(builder, pointer, vector)


@instruction(types.void)
def store_rounded(builder: Any, kinds: Any, pointer: Any, value: Any) -> None:
    """Stores one float32 in the pointer's format, rounding to nearest even. An 8-bit one must fit."""
    if kinds[0].dtype == types.int16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
    elif kinds[0].dtype == types.uint16:
        bits = builder.bitcast(value, I32)
        odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
        rounded = builder.add(bits, builder.add(odd, I32(0x7FFF)))
        value = builder.trunc(builder.lshr(rounded, I32(16)), ir.IntType(16))
    elif kinds[0].dtype == types.int8:
        value = builder.fptosi(call(builder, "llvm.rint.f32", F32, value), ir.IntType(8))
    elif kinds[0].dtype == types.uint8:
        value = builder.trunc(_e4m3(builder, value), ir.IntType(8))
    builder.store(value, pointer)


def _e4m3(builder: Any, value: Any) -> Any:
    size = call(builder, "llvm.fabs.f32", F32, value)
    bits = builder.bitcast(size, I32)
    odd = builder.and_(builder.lshr(bits, I32(20)), I32(1))
    normal = builder.sub(
        builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFFF))), I32(20)), I32(120 << 3)
    )
    subnormal = builder.fptosi(call(builder, "llvm.rint.f32", F32, builder.fmul(size, F32(512))), I32)
    code = builder.select(builder.fcmp_ordered("<", size, F32(2**-6)), subnormal, normal)
    return builder.or_(code, builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80)))


@instruction(Vector)
def fma(builder: Any, _: Any, a: Any, b: Any, c: Any) -> Any:
    return fused(builder, a, b, c)


@instruction(Vector)
def where_at_least(builder: Any, _: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">=", a, b), then, otherwise)


@instruction(Vector)
def maximum(builder: Any, _: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(Vector)
def nearest_integer(builder: Any, _: Any, vector: Any) -> Any:
    return call(builder, "llvm.rint.v16f32", FLOATS, vector)


@instruction(Vector)
def power_of_two(builder: Any, _: Any, exponents: Any) -> Any:
    """For whole exponents from -126 to 127."""
    biased = builder.add(builder.fptosi(exponents, INTS), INTS(127))
    return builder.bitcast(builder.shl(biased, INTS(23)), FLOATS)


@instruction(types.float32)
def lane_sum(builder: Any, _: Any, vector: Any) -> Any:
    for half in (8, 4, 2, 1):
        low = shuffle(builder, vector, vector, list(range(half)))
        high = shuffle(builder, vector, vector, list(range(half, 2 * half)))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, I32(0))


@instruction(types.float32)
def lane_max(builder: Any, _: Any, vector: Any) -> Any:
    return call(builder, "llvm.vector.reduce.fmax.v16f32", F32, vector)


# A tile works on `TILE_PANELS` panels at once. These take and give a tuple with an item for each.


def _per_panel(kind: Any) -> Any:
    return types.UniTuple(kind, TILE_PANELS)


@instruction(_per_panel(types.int64))
def run_of(builder: Any, _: Any, first: Any, end: Any) -> Any:
    """Indices from `first` on. Past the end it repeats the last, whose work is then done twice."""
    last = builder.sub(end, end.type(1))
    indices = [builder.add(first, first.type(index)) for index in range(TILE_PANELS)]
    return cgutils.pack_array(
        builder, [call(builder, "llvm.smin.i64", end.type, one, last) for one in indices]
    )


@instruction(lambda table, _: _per_panel(table.dtype))
def pick_each(builder: Any, _: Any, table: Any, indices: Any) -> Any:
    return cgutils.pack_array(
        builder, [builder.load(builder.gep(table, [one])) for one in each(builder, indices)]
    )


@instruction(lambda pointer, *_: _per_panel(pointer))
def at_each(builder: Any, _: Any, pointer: Any, indices: Any, stride: Any) -> Any:
    pointers = [builder.gep(pointer, [builder.mul(one, stride)]) for one in each(builder, indices)]
    return cgutils.pack_array(builder, pointers)


@instruction(_per_panel(Vector))
def load_each(builder: Any, kinds: Any, pointers: Any, offset: Any) -> Any:
    dtype = kinds[0].dtype.dtype
    vectors = [widened(builder, dtype, builder.gep(one, [offset])) for one in each(builder, pointers)]
    return cgutils.pack_array(builder, vectors)


@instruction(_per_panel(Vector))
def zero_each(builder: Any, _: Any) -> Any:
    return cgutils.pack_array(builder, [FLOATS(None)] * TILE_PANELS)


@instruction(types.void)
def prefetch_each(builder: Any, _: Any, pointers: Any, offset: Any) -> None:
    for pointer in each(builder, pointers):
        _prefetch(builder, builder.gep(pointer, [offset]))


@instruction(lambda sums, *_: sums)
def fma_rows(builder: Any, _: Any, sums: Any, column: Any, stride: Any, vectors: Any) -> Any:
    """`sums[row, panel] + column[row * stride] * vectors[panel]`, where `sums` is a flat tuple."""
    totals = each(builder, sums)
    for row in range(len(totals) // TILE_PANELS):
        value = broadcast(builder, builder.load(builder.gep(column, [builder.mul(stride, stride.type(row))])))
        for index, vector in enumerate(each(builder, vectors), row * TILE_PANELS):
            totals[index] = fused(builder, value, vector, totals[index])
    return cgutils.pack_array(builder, totals)


@instruction(types.void)
def store_rows(builder: Any, _: Any, pointers: Any, stride: Any, sums: Any) -> None:
    """Where panels' outputs overlap, the later one's stand."""
    for index, total in enumerate(each(builder, sums)):
        row, panel = divmod(index, TILE_PANELS)
        start = builder.extract_value(pointers, panel)
        store_floats(builder, builder.gep(start, [builder.mul(stride, stride.type(row))]), total)


def _slots(kind: Any) -> list[int]:
    return BFLOAT16_LANE_SLOTS if kind.dtype == types.uint16 else list(range(LANES))


def _raw_row(builder: Any, pointer: Any, stride: Any, row: int) -> Any:
    """A pointer to sixteen values, which are moved as they are."""
    first = builder.gep(pointer, [builder.mul(stride, stride.type(row))])
    return builder.bitcast(first, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _tile_copier(*, transposed: bool, into_panel: bool) -> Any:
    """Copies between 16 plain rows of 16 values, `stride` apart, and a panel of 16 vectors."""

    def copy_tile(builder: Any, kinds: Any, panel: Any, plain: Any, stride: Any) -> None:
        slots = _slots(kinds[0])
        lanes = [slots.index(slot) for slot in range(LANES)]
        panel_rows = [_raw_row(builder, panel, stride.type(LANES), row) for row in range(LANES)]
        plain_rows = [
            _raw_row(builder, plain, stride, row) for row in (lanes if transposed else range(LANES))
        ]
        sources, targets = (plain_rows, panel_rows) if into_panel else (panel_rows, plain_rows)
        rows = [builder.load(source, align=2) for source in sources]
        if transposed:
            # Four rounds of interleaving row i with row i + 8 make a transpose.
            halves = [[start + i // 2 + LANES * (i % 2) for i in range(LANES)] for start in (0, 8)]
            for _ in range(4):
                rows = [shuffle(builder, rows[i], rows[i + 8], half) for i in range(8) for half in halves]
        else:
            rows = [shuffle(builder, row, row, lanes if into_panel else slots) for row in rows]
        for row, target in zip(rows, targets, strict=True):
            builder.store(row, target, align=2)

    return instruction(types.void)(copy_tile)


rows_into_panel = _tile_copier(transposed=False, into_panel=True)
rows_from_panel = _tile_copier(transposed=False, into_panel=False)
columns_into_panel = _tile_copier(transposed=True, into_panel=True)
columns_from_panel = _tile_copier(transposed=True, into_panel=False)


def _define_operator(python_operator: Any, llvm_name: str) -> None:
    @instruction(Vector)
    def apply(builder: Any, _: Any, a: Any, b: Any) -> Any:
        return getattr(builder, llvm_name)(a, b)

    @overload(python_operator)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba compares this signature to the lambda's
        return (lambda a, b: apply(a, b)) if a == b == Vector else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
