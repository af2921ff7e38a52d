"""Products for every format, which decode a small panel at a time into the cache.

Each output is summed by one thread, in an order fixed by the shapes alone.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.blocks import Blocks, decode_span
from bitwright.tensor.kernels.codes import round_float
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.simd import (
    Pointer,
    Value,
    Variable,
    apart,
    choose,
    constant,
    routine,
    stack,
    steps,
)
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

Floats = NDArray[np.float32]
# Two registers a row: three quarters of the 16 or 32 hold sums, and the rest are left for the operands.
_TILE_ROWS, _TILE_COLUMNS = 3 * LANES // 4, 2 * LANES
# Chosen by hand, so that a strip stays in the first-level cache, and a panel and a band in the second.
DEPTH, PANEL, BAND, SPAN = 256, 48, 256, 1024
SCRATCH = DEPTH * (PANEL + BAND)


class Accumulator(NamedTuple):
    """The float type that a running sum is rounded to after each addition."""

    mantissa: int
    least_normal: np.float32
    most: np.float32


class Product(NamedTuple):
    """The matrix, or its transpose, times `x`, added to `out`."""

    matrix: Blocks
    transposed: bool
    x: Floats  # (depth, width), flat, in either order
    depth: int
    width: int
    depth_stride: int
    width_stride: int
    accumulator: Accumulator
    out: Floats  # (output, width), flat


def _narrowed(total: Value, accumulator: Any) -> Value:
    rounded = round_float(total, accumulator.mantissa, accumulator.least_normal)
    overflows: Value = rounded.apply("fabs") > accumulator.most
    return overflows.select(rounded * np.inf, rounded)


@routine("float32")
def _add_narrow(total: Value, term: Value, accumulator: Any) -> Value:
    return _narrowed(total + term, accumulator)


@vector_kernel()
def narrow_sums(terms: Floats, accumulator: Accumulator, out: Floats) -> None:
    """Add the rows of `terms` (row, column) to `out` (column), in order."""
    for row in range(terms.shape[0]):
        for column in range(terms.shape[1]):
            out[column] = _add_narrow(out[column], terms[row, column], accumulator)


def _tile_sums(
    row_stride: int, depth_stride: int, metric_set: Pointer, strip: Pointer, depth: Value, out: Pointer
) -> None:
    sums = [[Variable(constant([0] * LANES, "f4")) for _ in range(2)] for _ in range(_TILE_ROWS)]
    with steps(0, depth) as k:
        inputs = [(strip + k * _TILE_COLUMNS + half).load(LANES) for half in (0, LANES)]
        for row, halves in enumerate(sums):
            weight = (metric_set + k * depth_stride + row * row_stride).load()
            for values, total in zip(inputs, halves, strict=True):
                total.value = values.apply("fmuladd", weight, total.value)
    for row, halves in enumerate(sums):
        for half, total in enumerate(halves):
            (out + (row * _TILE_COLUMNS + LANES * half)).store(total.value)


@routine()
def _tile(
    job: Any, metric_set: Pointer, strip: Pointer, depth: Value, top: Value, rows: Value, left: Value
) -> None:
    """Add a tile's rows of the panel times a strip of columns to the output, at `top` and `left`."""
    out, stride, columns = job.out + top * job.width + left, job.width, job.width - left
    spilled = stack("f4", _TILE_ROWS * _TILE_COLUMNS)

    def wide(row_stride: int, depth_stride: int) -> None:
        for row in range(_TILE_ROWS):
            for column in (*range(0, _TILE_COLUMNS, 16), _TILE_COLUMNS - 1):
                (out + stride * row + column).prefetch()
        apart(partial(_tile_sums, row_stride, depth_stride), metric_set, strip, depth, spilled)
        with steps(0, rows.at_most(_TILE_ROWS)) as line:
            target = out + stride * line
            sums = (spilled + line * _TILE_COLUMNS).load(_TILE_COLUMNS)
            target.store(target.load(_TILE_COLUMNS, columns) + sums, columns)

    def narrow() -> None:
        with steps(0, rows.at_most(_TILE_ROWS)) as row:
            total = Variable((out + stride * row).load(_TILE_COLUMNS, columns))
            with steps(0, depth) as k:
                weight = (metric_set + job.transposed.select(k * PANEL + row, row * DEPTH + k)).load()
                term = (strip + k * _TILE_COLUMNS).load(_TILE_COLUMNS) * weight
                total.value = _narrowed(total.value + term, job.accumulator)
            (out + stride * row).store(total.value, columns)

    in_float32 = partial(choose, job.transposed, partial(wide, 1, PANEL), partial(wide, DEPTH, 1))
    choose(job.accumulator.mantissa < 23, narrow, in_float32)


@routine()
def _pack_strip(job: Any, first: Value, depth: Value, column: Value, strip: Pointer) -> None:
    source, count = job.x + first * job.depth_stride + column * job.width_stride, job.width - column

    def by_rows() -> None:
        with steps(0, depth) as k:
            (strip + k * _TILE_COLUMNS).store((source + k * job.depth_stride).load(_TILE_COLUMNS, count))

    def by_columns() -> None:
        with steps(0, count.at_most(_TILE_COLUMNS)) as j, steps(0, depth) as k:
            (strip + k * _TILE_COLUMNS + j).store((source + j * job.width_stride + k).load())

    choose(job.width_stride.equals(1), by_rows, by_columns)


@routine()
def _prefetch_span(matrix: Any, row: Value, start: Value, stop: Value) -> None:
    with steps((start * matrix.bits) >> 3, ((stop * matrix.bits) >> 3) + 63, 64) as byte:
        (matrix.codes + row * matrix.row_bytes + byte).prefetch()
    (matrix.scales + (matrix.grid_rows + row).load() * matrix.grid_columns + start // matrix.width).prefetch()


@vector_kernel()
def multiply(work: Work, scratch: Floats, share: int, job: Product) -> None:
    """A task is `share` outputs of one band."""
    matrix, transposed = job.matrix, job.transposed
    outputs, bands = job.out.size // job.width, (job.width - 1) // BAND + 1
    metric_set, strips = scratch[: PANEL * DEPTH], scratch[PANEL * DEPTH :]
    task = first_task(work)
    while task >= 0:
        begin, left = task // bands * share, task % bands * BAND
        end, right = min(begin + share, outputs), min(left + BAND, job.width)
        for k in range(0, job.depth, DEPTH):
            depth = min(DEPTH, job.depth - k)
            for column in range(left, right, _TILE_COLUMNS):
                _pack_strip(job, k, depth, column, strips[(column - left) * DEPTH :])
            for top in range(begin, end, PANEL):
                rows = min(PANEL, end - top)
                first, count, start, length = (k, depth, top, rows) if transposed else (top, rows, k, depth)
                for i in range(count):
                    if first + i + 8 < matrix.grid_rows.size:
                        _prefetch_span(matrix, first + i + 8, start, start + length)
                    to = i * (PANEL if transposed else DEPTH)
                    decode_span(matrix, first + i, start, start + length, metric_set, to)
                for row in range(0, rows, _TILE_ROWS):
                    weights = metric_set[row if transposed else row * DEPTH :]
                    for column in range(left, right, _TILE_COLUMNS):
                        strip = strips[(column - left) * DEPTH :]
                        _tile(job, weights, strip, depth, top + row, rows - row, column)
        task = next_task(work)


@routine("float32")
def _dot(a: Pointer, b: Pointer, count: Value) -> Value:
    total = Variable(constant([0] * 32, "f4"))
    with steps(0, count, 32) as at:
        left, right = ((each + at).load(32, count - at) for each in (a, b))
        total.value = left.apply("fmuladd", right, total.value)
    return total.value.fold(Value.__add__)


@routine()
def _add_multiple(out: Pointer, values: Pointer, factor: Value, count: Value) -> None:
    with steps(0, count, 32) as at:
        terms, sums = ((each + at).load(32, count - at) for each in (values, out))
        (out + at).store(terms.apply("fmuladd", factor, sums), count - at)


@vector_kernel()
def multiply_few(
    work: Work, scratch: Floats, share: int, matrix: Blocks, transposed: bool, x: Floats, out: Floats
) -> None:
    """The same for a few vectors `x` (vector, depth), into (vector, output). A task is `share` outputs."""
    task = first_task(work)
    while task >= 0:
        begin, end = task * share, min((task + 1) * share, out.shape[1])
        top, bottom, left, right = (0, x.shape[1], begin, end) if transposed else (begin, end, 0, x.shape[1])
        for row in range(top, bottom):
            for start in range(left, right, SPAN):
                stop = min(start + SPAN, right)
                if row + 4 < bottom:
                    _prefetch_span(matrix, row + 4, start, stop)
                decode_span(matrix, row, start, stop, scratch, 0)
                for vector in range(x.shape[0]):
                    if transposed:
                        _add_multiple(out[vector, start:], scratch, x[vector, row], stop - start)
                    else:
                        out[vector, row] += _dot(scratch, x[vector, start:], stop - start)
        task = next_task(work)
