"""What the kernels need below Numba: atomics, prefetching and an unrolled histogram update."""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from bitwright.tensor.kernels.instructions import look_up_floats
from bitwright.tensor.kernels.jit import kernel_with
from bitwright.tensor.kernels.simd import Pointer, Value, builder, call, index, routine

Array = NDArray[Any]

SLOTS = 256
"""Places for one feature in a narrow histogram: one for each value of a byte."""
GROUP_WIDTH = 32
"""The most features whose narrow histograms are built together. They then fill a 32 KiB cache."""

# These kernels allocate nothing. Without reference counts, threads that share arrays do not contend.
kernel = kernel_with(_nrt=False)
helper = kernel_with(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def record(whole: str, real: str = "") -> np.dtype[Any]:
    """The type of a record that kernels can change in place, from the names of its int64s and float64s."""
    fields = [(name, "i8") for name in whole.split()] + [(name, "f8") for name in real.split()]
    return np.dtype(fields, align=True)


@routine()
def prefetch(array: Pointer, at: Value) -> None:
    (array + at).prefetch()


@routine()
def add_row(narrow: Pointer, table: Pointer, at: Value, quads: Value, word: Value) -> None:
    """`narrow[j * SLOTS + table[at + j]] += word` for each j below `4 * quads`, with no loop.

    Memory operations are the bottleneck, so four bins are read as one little-endian word.
    """
    bins, amount = (table + at).view("u4"), word.to("i4")
    targets = [builder().append_basic_block() for _ in range(GROUP_WIDTH // 4 + 1)]
    jump = builder().switch(index(quads).raw, targets[0])
    for quad in range(GROUP_WIDTH // 4):
        jump.add_case(index(quad + 1).raw, targets[quad + 1])
        builder().position_at_end(targets[quad + 1])
        four = (bins + quad).load()
        for byte in range(4):
            cell = narrow + (4 * quad + byte) * SLOTS + ((four >> 8 * byte) & 255)
            cell.store(cell.load() + amount)
        builder().branch(targets[quad])
    builder().position_at_end(targets[0])


@routine()
def permute_eight(
    source: Pointer, start: Value, orders: Pointer, order: Value, target: Pointer, place: Value
) -> None:
    """`target[place + j] = source[start + orders[order + j]]` for j below 8: one shuffle of 32-bit lanes."""
    lanes = look_up_floats((source + start).view("f4").load(8), (orders + order).load(8))
    (target + place).store(lanes.view("u4"))


@routine("int64")
def atomic_load(array: Pointer, at: Value) -> Value:
    return (array + at).atomic_load()


@routine("int64")
def atomic_add(array: Pointer, at: Value, amount: Value) -> Value:
    return (array + at).atomic_add(amount)


@routine("boolean")
def atomic_claim(array: Pointer, at: Value, seen: Value) -> Value:
    """Step a counter if it still holds `seen`, and say whether it did."""
    outcome = builder().cmpxchg((array + at).raw, seen.raw, (seen + 1).raw, "seq_cst")
    return Value(builder().extract_value(outcome, 1), bool)


@routine()
def yield_processor() -> None:
    call("SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))


@routine("float32")
def float_from_bits(bits: Value) -> Value:
    return bits.to("i4").view("f4")


@routine("float64")
def double_from_bits(bits: Value) -> Value:
    return bits.view("f8")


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
    """For each row of `block` (row, feature), how many of a `search_tree`'s cuts are below its value.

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
