"""Kernel calls as plain memory, which threads work through without Python.

A kernel is `kernel(*arguments, part, parts)`, and does that share of its job. A call is a row of words:
the address of code that runs the kernel, and then its arguments.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from kvengine.backends.cpu.emit import I32, call, instruction
from kvengine.backends.cpu.jit import compiled, helper
from kvengine.backends.cpu.simd import address, at

CALL_WORDS = 96
# Indices of the counts that the threads share, a cache line apart.
BEGUN, ENDED, FAILED = 0, 8, 16
# A longer wait means that another thread has lost its core, and may need this one.
_SPINS = 256
_ENTRY = (types.CPointer(types.int64), types.int64, types.int64)
_I64 = ir.IntType(64)
_intrinsic: Callable[[Any], Any] = intrinsic


def _without_owners(context: Any, builder: Any, kinds: Any, arguments: Any) -> Any:
    """A call holds no references, so its kernel must count none."""
    for index, kind in enumerate(kinds):
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, builder.extract_value(arguments, index))
            array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
            arguments = builder.insert_value(arguments, array._getvalue(), index)
    return arguments


@_intrinsic
def _store_call(typing: Any, words: Any, kernel: Any, kinds: Any) -> Any:
    signature = kernel.get_call_type(typing, (*kinds, *_ENTRY[1:]), {})

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention, arguments = context.call_conv, _without_owners(context, builder, kinds, values[2])
        entry = ir.Function(builder.module, convention.get_function_type(types.none, _ENTRY), "entry")
        entry.linkage = "internal"
        layout = ir.LiteralStructType([entry.type, arguments.type])
        assert context.get_abi_sizeof(layout) <= 8 * CALL_WORDS
        inner = ir.IRBuilder(entry.append_basic_block())
        stored, *share = convention.decode_arguments(inner, _ENTRY, entry)
        loaded = inner.extract_value(inner.load(inner.bitcast(stored, layout.as_pointer())), 1)
        context.get_function(kernel, signature)(inner, [*cgutils.unpack_tuple(inner, loaded), *share])
        convention.return_native_none(inner)
        whole = cgutils.pack_struct(builder, [entry, arguments])
        builder.store(whole, builder.bitcast(values[0], layout.as_pointer()))
        return context.get_dummy_value()

    return types.none(words, kernel, kinds), generate


@_intrinsic
def _fails(_: Any, words: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(types.none, _ENTRY).as_pointer()
        entry = builder.load(builder.bitcast(values[0], kind.as_pointer()))
        return context.call_conv.call_function(builder, entry, types.none, _ENTRY, values)[0].is_error

    return types.boolean(*_ENTRY), generate


@instruction(types.int64)
def _count_up(builder: Any, _: Any, count: Any) -> Any:
    return builder.atomic_rmw("add", count, _I64(1), "acq_rel")


@instruction(types.int64)
def _count_of(builder: Any, _: Any, count: Any) -> Any:
    return builder.load_atomic(count, "acquire", 8, typ=_I64)


@instruction(types.none)
def _yield_core(builder: Any, _: Any) -> None:
    call(builder, "sched_yield", I32)


@helper
def _work(calls: Any, counts: Any, parts: int) -> None:
    """Parts are taken in order, so this ends however few of the threads really run."""
    while True:
        index, part = divmod(_count_up(at(counts, BEGUN)), parts)
        if index >= len(calls):
            return
        spins = 0
        while _count_of(at(counts, ENDED)) < index * parts:
            spins += 1
            if spins > _SPINS:
                _yield_core()
        if counts[FAILED] or _fails(at(address(calls), index * CALL_WORDS), part, parts):
            counts[FAILED] = 1
        _count_up(at(counts, ENDED))


def run(calls: Any, counts: Any, parts: int) -> None:
    """Each call begins once the one before has ended. `counts` must be zero."""
    for _ in prange(parts):
        _work(calls, address(counts), parts)


_KERNEL: Any = None


def _write(calls: Any, index: int, arguments: Any) -> None:
    _store_call(at(address(calls), index * CALL_WORDS), _KERNEL, arguments)


Writer = Callable[[Any, int, tuple[Any, ...]], None]


@cache
def writer(kernel: Callable[..., None], variant: object = "") -> Writer:
    """Gives `write(calls, index, arguments)`. `variant` is as for `compiled`."""
    name = f"{kernel.__module__.rpartition('.')[2]}_{kernel.__name__}_{variant}"
    write: Writer = compiled(_write, variant=name, _KERNEL=helper(kernel))
    return write
