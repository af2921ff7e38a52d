"""What the kernels need below Numba: atomics, prefetching and an unrolled histogram update."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from bitwright.tensor.kernels.jit import kernel_with

Array = NDArray[Any]

SLOTS = 256
"""Places for one feature in a narrow histogram: one for each value of a byte."""
GROUP_WIDTH = 32
"""The most features whose narrow histograms are built together. They then fill a 32 KiB cache."""

# These kernels allocate nothing. Without reference counts, threads that share arrays do not contend.
kernel = kernel_with(_nrt=False)
helper = kernel_with(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, position: int = 0) -> Any:
    """The element at the flat index that follows an array among the arguments."""
    array = context.make_array(signature.args[position])(context, builder, arguments[position])
    return builder.gep(array.data, [arguments[position + 1]])


@_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(array, types.int64), emit


@_intrinsic
def add_row(_: Any, narrow: Any, start: Any, table: Any, index: Any, quads: Any, word: Any) -> Any:
    """`narrow[start + j * SLOTS + table[index + j]] += word` for each j below `4 * quads`, with no loop.

    Memory operations are the bottleneck, so four bins are read as one little-endian word.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums, bins = (_address(context, builder, signature, arguments, position) for position in (0, 2))
        bins = builder.bitcast(bins, _I32.as_pointer())
        steps = [builder.append_basic_block() for _ in range(GROUP_WIDTH // 4 + 1)]
        jump = builder.switch(arguments[4], steps[0])
        for quad in range(GROUP_WIDTH // 4):
            jump.add_case(_I64(quad + 1), steps[quad + 1])
            builder.position_at_end(steps[quad + 1])
            four = builder.load(builder.gep(bins, [_I64(quad)]), align=1)
            for byte in range(4):
                chosen = builder.zext(builder.and_(builder.lshr(four, _I32(8 * byte)), _I32(255)), _I64)
                cell = builder.gep(builder.gep(sums, [_I64((4 * quad + byte) * SLOTS)]), [chosen])
                builder.store(builder.add(builder.load(cell), arguments[5]), cell)
            builder.branch(steps[quad])
        builder.position_at_end(steps[0])

    return types.void(narrow, types.int64, table, types.int64, types.int64, types.int32), emit


@_intrinsic
def permute_eight(_: Any, source: Any, start: Any, orders: Any, order: Any, target: Any, place: Any) -> Any:
    """`target[place + j] = source[start + orders[order + j]]` for j below 8: one shuffle of 32-bit lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(_I32, 8)
        values, picks, out = (
            builder.bitcast(_address(context, builder, signature, arguments, position), vector.as_pointer())
            for position in (0, 2, 4)
        )
        values, picks = builder.load(values, align=4), builder.load(picks, align=4)
        result = vector(None)
        for lane in map(_I32, range(8)):
            picked = builder.extract_element(values, builder.extract_element(picks, lane))
            result = builder.insert_element(result, picked, lane)
        builder.store(result, out, align=4)

    return types.void(source, types.int64, orders, types.int64, target, types.int64), emit


@_intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.int64), emit


@_intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.atomic_rmw("add", address, arguments[2], "seq_cst")

    return types.int64(array, types.int64, types.int64), emit


@_intrinsic
def atomic_claim(_: Any, array: Any, index: Any, seen: Any) -> Any:
    """Step a counter if it still holds `seen`, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, old = _address(context, builder, signature, arguments), arguments[2]
        return builder.extract_value(builder.cmpxchg(address, old, builder.add(old, _I64(1)), "seq_cst"), 1)

    return types.boolean(array, types.int64, types.int64), emit


@_intrinsic
def yield_processor(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I32, []), name), [])

    return types.void(), emit


@_intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), emit


@helper
def sort_descending(order: Array, keys: Array) -> None:
    """Sort indices by falling key, then rising index. Shell's sort needs no memory, and little compiling."""
    gap = 1
    while gap * 9 < order.size:
        gap = gap * 3 + 1
    while gap:
        for start in range(gap, order.size):
            item, place = order[start], start
            while place >= gap:
                other = order[place - gap]
                if keys[other] > keys[item] or (keys[other] == keys[item] and other < item):
                    break
                order[place] = other
                place -= gap
            order[place] = item
        gap //= 3


def search_tree(cuts: Array) -> Array:
    """Sorted cuts, padded to a power of two along the last axis, in the order of a binary heap from 1."""
    size = cuts.shape[-1]
    steps = [size >> level for level in range(1, size.bit_length())]
    order = np.concatenate([[size - 1], *(np.arange(step - 1, size, 2 * step) for step in steps)])
    return np.ascontiguousarray(cuts[..., order])


@helper
def count_below(heap: Array, block: Array, feature: int, found: Array) -> None:
    """For each row, how many of a `search_tree`'s cuts are below its value.

    No branch depends on the data, and four rows go down together so that their loads overlap.
    """
    last, size, column = len(block) - 1, np.uint64(heap.size), block[:, feature]
    for row in range(0, len(block), 4):
        i, j = np.uint64(row), np.uint64(min(row + 1, last))
        k, m = np.uint64(min(row + 2, last)), np.uint64(min(row + 3, last))
        w, x, y, z = column[i], column[j], column[k], column[m]
        a = b = c = d = level = np.uint64(1)
        while level < size:
            a, b = a + a + np.uint64(heap[a] < w), b + b + np.uint64(heap[b] < x)
            c, d = c + c + np.uint64(heap[c] < y), d + d + np.uint64(heap[d] < z)
            level += level
        found[i], found[j], found[k], found[m] = a - size, b - size, c - size, d - size
