"""What the kernels need below Numba: records, atomics, prefetching and an unrolled histogram update."""

import sys
from typing import get_type_hints

import numpy as np
from llvmlite import ir

from bitwright.tensor.kernels.instructions import look_up_floats
from bitwright.tensor.kernels.jit import kernel_with
from bitwright.tensor.kernels.simd import Pointer, Value, builder, call, index, routine

SLOTS = 256
"""Places for one feature in a narrow histogram: one for each value of a byte."""
GROUP_WIDTH = 32
"""The most features whose narrow histograms are built together. They then fill a 32 KiB cache."""

# These kernels allocate nothing. Without reference counts, threads that share arrays do not contend.
# Python calls a `kernel`. Only compiled code may call a `helper`.
kernel = kernel_with(_nrt=False)
helper = kernel_with(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

_FIELD_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def records(layout: type, shape: int | tuple[int, ...]) -> np.ndarray:
    """Allocate zeroed records, which kernels can change in place.

    Args:
        layout: A class whose annotations (bool, int or float) are the fields. Kernels read a field as an
            attribute, and Python reads it by key.
        shape: The shape of the array.
    """
    fields = [(name, _FIELD_TYPES[kind]) for name, kind in get_type_hints(layout).items()]
    return np.zeros(shape, np.dtype(fields, align=True))


@routine()
def prefetch(array: Pointer, at: Value) -> None:
    """Start loading element `at` of the flattened array into the cache."""
    (array + at).prefetch()


@routine()
def add_row(narrow: Pointer, table: Pointer, at: Value, quads: Value, word: Value) -> None:
    """Do `narrow[j * SLOTS + table[at + j]] += word` for each j below `4 * quads`, with no loop.

    Memory operations are the bottleneck, so four bins are read as one little-endian word. The code jumps to
    the block of the last four, and each block falls through to the one before.
    """
    bins = (table + at).view("u4")
    amount = word.to("i4")
    code_blocks = [builder().append_basic_block() for _ in range(GROUP_WIDTH // 4 + 1)]
    jump = builder().switch(index(quads).raw, code_blocks[0])
    for quad in range(GROUP_WIDTH // 4):
        jump.add_case(index(quad + 1).raw, code_blocks[quad + 1])
        builder().position_at_end(code_blocks[quad + 1])
        four_bins = (bins + quad).load()
        for byte in range(4):
            feature = 4 * quad + byte
            cell = narrow + feature * SLOTS + ((four_bins >> 8 * byte) & 255)
            cell.store(cell.load() + amount)
        builder().branch(code_blocks[quad])
    builder().position_at_end(code_blocks[0])


@routine()
def permute_eight(
    source: Pointer, start: Value, orders: Pointer, order: Value, target: Pointer, place: Value
) -> None:
    """Set `target[place + j] = source[start + orders[order + j]]` for j below 8, in one 32-bit shuffle."""
    lanes = (source + start).view("f4").load(8)
    shuffled = look_up_floats(lanes, (orders + order).load(8))
    (target + place).store(shuffled.view("u4"))


@routine("int64")
def atomic_load(array: Pointer, at: Value) -> Value:
    """Read a counter that other threads change."""
    return (array + at).atomic_load()


@routine("int64")
def atomic_add(array: Pointer, at: Value, amount: Value) -> Value:
    """Add to a counter that other threads change."""
    return (array + at).atomic_add(amount)


@routine("boolean")
def atomic_claim(array: Pointer, at: Value, seen: Value) -> Value:
    """Add 1 to a counter if it still holds `seen`, and return whether it did."""
    outcome = builder().cmpxchg((array + at).raw, seen.raw, (seen + 1).raw, "seq_cst")
    return Value(builder().extract_value(outcome, 1), bool)


@routine()
def yield_processor() -> None:
    """Let the operating system run another thread."""
    function = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    call(function, ir.IntType(32))


@routine("float32")
def float_from_bits(bits: Value) -> Value:
    """Read the low 32 bits of an integer as a float32."""
    return bits.to("i4").view("f4")


@routine("float64")
def double_from_bits(bits: Value) -> Value:
    """Read an int64's bits as a float64."""
    return bits.view("f8")
