"""Products of symmetric int8 codes and float vectors, in integer arithmetic.

A vector is held as in `dot`, in fixed point with a scale for each group of 32, here as two int16 digits.
Widening the codes as they are read takes fewer cycles than transposing them, or turning them into floats.
Affine codes, and int8 vectors, take `dot`'s path for bytes, which adds in another order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels import instructions as cpu
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.dot import FRACTION_BITS, GROUP, Span, scale_group
from bitwright.tensor.kernels.simd import Pointer, Value, Variable, constant, routine, steps, when
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

_STREAMS = 4  # rows read side by side: one stream alone cannot keep the memory busy
_AHEAD = 1024  # bytes to prefetch in each stream, which makes a page in all, as in `dot`
_LOW_BITS = 8
_LARGEST = 2 ** (FRACTION_BITS + 1) - 1  # a lane's four products with -128 must fit in int32


class Split(NamedTuple):
    """Vectors, one a row. Each group has its low digits, then its high ones."""

    digits: NDArray[np.int16]  # (vector, group * 64)
    scales: NDArray[np.float32]  # (vector, group)
    blocks: NDArray[np.int64]  # (group): its block in a row of the matrix
    usable: bool  # whether this kernel can take the values


@routine()
def _split_group(whole: Pointer, out: Pointer) -> None:
    numbers = whole.load(GROUP).at_most(_LARGEST).at_least(-_LARGEST)
    out.store((numbers & (2**_LOW_BITS - 1)).to("i2"))
    (out + GROUP).store((numbers >> _LOW_BITS).to("i2"))


@vector_kernel(_nrt=True)
def split(x: NDArray[np.float32], width: int) -> tuple[Any, ...]:
    """The fields of `Split` for `x` (vector, column), and blocks of this `width`."""
    count, columns = x.shape
    groups = (columns - 1) // GROUP + 1
    digits, scales = np.empty((count, 2 * GROUP * groups), np.int16), np.empty((count, groups), np.float32)
    blocks, whole, unused = np.empty(groups, np.int64), np.empty(GROUP, np.int32), np.zeros(1, np.float32)
    for row in range(count):
        for group in range(groups):
            at = group * GROUP
            blocks[group] = at // width
            scales[row, group] = scale_group(x[row, at:], columns - at, False, whole, unused)
            if np.isnan(scales[row, group]):
                return digits, scales, blocks, False
            _split_group(whole, digits[row, 2 * at :])
    return digits, scales, blocks, True


def _group_sums(codes: Pointer, count: Value | None, digits: list[Value]) -> Value:
    a, b = ((codes + i).view("i1").load(16, None if count is None else count - i).to("i2") for i in (0, 16))
    low, high = (cpu.word_products(a, digits[i]) + cpu.word_products(b, digits[i + 1]) for i in (0, 2))
    return cpu.in_order((low + (high << _LOW_BITS)).to("f4"))


@routine()
def _dot_rows(
    matrix: Any, span: Any, digits: Pointer, group_scales: Pointer, blocks: Pointer, out: Pointer
) -> None:
    """One vector's products with the rows of a `Span`."""
    rows = [(span.first + span.gap * stream).at_most(span.last) for stream in range(_STREAMS)]
    sources = [matrix.codes + row * matrix.row_bytes for row in rows]
    scales = [matrix.scales + (matrix.grid_rows + row).load() * matrix.grid_columns for row in rows]
    totals = [Variable(constant([0] * 8, "f4")) for _ in rows]

    def add_group(group: Value, count: Value | None) -> None:
        at, block, own = group * GROUP, (blocks + group).load(), (group_scales + group).load().splat(8)
        inputs = [(digits + at * 2 + 16 * i).load(16) for i in range(4)]
        sums = [_group_sums(source + at, count, inputs) for source in sources]
        for part, scale, total in zip(sums, scales, totals, strict=True):
            total.value = part.apply("fmuladd", own * (scale + block).load(), total.value)

    whole = matrix.columns // GROUP
    with steps(0, whole) as group:
        for source in sources:
            (source + group * GROUP + _AHEAD).prefetch()
        add_group(group, None)
    with when(whole * GROUP < matrix.columns):
        add_group(whole, matrix.columns - whole * GROUP)
    for row, total in zip(rows, totals, strict=True):
        (out + row).store(total.value.fold(Value.__add__))


@vector_kernel()
def byte_dot(work: Work, rows: int, matrix: Blocks, x: Split, out: NDArray[np.float32]) -> None:
    """`out` is (vector, row). A task is `rows` rows."""
    task = first_task(work)
    while task >= 0:
        top, last = task * rows, min((task + 1) * rows, out.shape[1]) - 1
        gap = (last - top) // _STREAMS + 1
        for vector in range(len(out)):
            for row in range(top, top + gap):
                span = Span(row, gap, last)
                _dot_rows(matrix, span, x.digits[vector], x.scales[vector], x.blocks, out[vector])
        task = next_task(work)
