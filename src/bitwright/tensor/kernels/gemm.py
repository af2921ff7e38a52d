"""The matrix-matrix product for every format, which decodes a small panel of weights at a time.

The sum is cut into slices of `DEPTH` terms. For each slice, a panel of `PANEL` outputs' weights is decoded,
and a band of `BAND` input columns is packed into strips. A tile is a few of the panel's outputs times one
strip, and its sums stay in registers. Each output is summed by one thread, in an order fixed by the shapes.
"""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.blocks import Blocks, decode_span, prefetch_span
from bitwright.tensor.kernels.floats import MANTISSA_BITS
from bitwright.tensor.kernels.instructions import LANES
from bitwright.tensor.kernels.narrow import Accumulator, AccumulatorFields, narrowed
from bitwright.tensor.kernels.simd import (
    CACHE_LINE,
    Pointer,
    Value,
    Variable,
    choose,
    constant,
    outlined,
    routine,
    stack,
    steps,
)
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

# A tile's row takes two registers. Three quarters of the 16 or 32 hold sums, and the rest hold operands.
_TILE_ROWS = 3 * LANES // 4
_TILE_COLUMNS = 2 * LANES
# The terms in a slice of the sum. Chosen by hand, so that a strip stays in the first-level cache.
DEPTH = 256
# The outputs in a panel. Chosen by hand, so that a panel and a band stay in the second-level cache.
PANEL = 48
# The input columns in a band. Chosen by hand, with `PANEL`.
BAND = 256
# How many rows ahead the codes are prefetched while a panel is decoded. Chosen by hand.
_PREFETCH_ROWS = 8
SCRATCH = DEPTH * (PANEL + BAND)
"""The floats that each thread needs, for a panel and a band."""


class Product(NamedTuple):
    """The matrix, or its transpose, times `inputs`, added to `out`."""

    matrix: Blocks
    transposed: bool
    inputs: NDArray[np.float32]  # (depth, width), flat, in either order
    depth: int
    width: int
    depth_stride: int
    width_stride: int
    accumulator: Accumulator
    out: NDArray[np.float32]  # (output, width), flat


class ProductFields(Protocol):
    transposed: Value
    inputs: Pointer
    width: Value
    depth_stride: Value
    width_stride: Value
    accumulator: AccumulatorFields
    out: Pointer


def _tile_sums(
    row_stride: int, depth_stride: int, panel: Pointer, strip: Pointer, depth: Value, out: Pointer
) -> None:
    """Emit the innermost loop, which writes a whole tile's sums to `out` (tile row, tile column)."""
    zeros = constant([0] * LANES, "f4")
    sums = [(Variable(zeros), Variable(zeros)) for _ in range(_TILE_ROWS)]
    with steps(0, depth) as term:
        inputs = [(strip + term * _TILE_COLUMNS + column).load(LANES) for column in (0, LANES)]
        for row, halves in enumerate(sums):
            weight = (panel + term * depth_stride + row * row_stride).load()
            for values, total in zip(inputs, halves, strict=True):
                total.value = values.apply("fmuladd", weight, total.value)
    for row, halves in enumerate(sums):
        for half, total in enumerate(halves):
            (out + (row * _TILE_COLUMNS + LANES * half)).store(total.value)


@routine()
def _add_tile(
    product: ProductFields, panel: Pointer, strip: Pointer, depth: Value, top: Value, rows: Value, left: Value
) -> None:
    """Add up to a tile's `rows` of the panel, times a strip, to the output at row `top` and column `left`."""
    out = product.out + top * product.width + left
    columns = product.width - left
    tile = stack("f4", _TILE_ROWS * _TILE_COLUMNS)

    def add_float32(row_stride: int, depth_stride: int) -> None:
        for prefetched_row in range(_TILE_ROWS):
            for column in (*range(0, _TILE_COLUMNS, CACHE_LINE // 4), _TILE_COLUMNS - 1):
                (out + product.width * prefetched_row + column).prefetch()
        outlined(partial(_tile_sums, row_stride, depth_stride), panel, strip, depth, tile)
        with steps(0, rows.at_most(_TILE_ROWS)) as row:
            target = out + product.width * row
            sums = (tile + row * _TILE_COLUMNS).load(_TILE_COLUMNS)
            target.store(target.load(_TILE_COLUMNS, columns) + sums, columns)

    def in_float32() -> None:
        choose(
            product.transposed,
            lambda: add_float32(row_stride=1, depth_stride=PANEL),
            lambda: add_float32(row_stride=DEPTH, depth_stride=1),
        )

    def in_narrow_type() -> None:
        with steps(0, rows.at_most(_TILE_ROWS)) as row:
            target = out + product.width * row
            total = Variable(target.load(_TILE_COLUMNS, columns))
            with steps(0, depth) as term:
                position = product.transposed.select(term * PANEL + row, row * DEPTH + term)
                weight = (panel + position).load()
                addend = (strip + term * _TILE_COLUMNS).load(_TILE_COLUMNS) * weight
                total.value = narrowed(total.value + addend, product.accumulator)
            target.store(total.value, columns)

    choose(product.accumulator.mantissa < MANTISSA_BITS, in_narrow_type, in_float32)


@routine()
def _pack_strip(product: ProductFields, first_term: Value, depth: Value, left: Value, strip: Pointer) -> None:
    """Copy a slice of a tile's columns of the inputs, from column `left` on, to `strip` (term, column)."""
    source = product.inputs + first_term * product.depth_stride + left * product.width_stride
    columns = product.width - left

    def by_rows() -> None:
        with steps(0, depth) as term:
            target = strip + term * _TILE_COLUMNS
            target.store((source + term * product.depth_stride).load(_TILE_COLUMNS, columns))

    def by_columns() -> None:
        with steps(0, columns.at_most(_TILE_COLUMNS)) as column, steps(0, depth) as term:
            target = strip + term * _TILE_COLUMNS + column
            target.store((source + column * product.width_stride + term).load())

    choose(product.width_stride.equals(1), by_rows, by_columns)


@vector_kernel()
def multiply(work: Work, scratch: NDArray[np.float32], task_outputs: int, product: Product) -> None:
    """Compute a `Product`. A task is `task_outputs` outputs of one band."""
    matrix = product.matrix
    transposed = product.transposed
    outputs = product.out.size // product.width
    bands = (product.width - 1) // BAND + 1
    panel = scratch[: PANEL * DEPTH]  # (term, output) if transposed, and else (output, term)
    strips = scratch[PANEL * DEPTH :]
    task = first_task(work)
    while task >= 0:
        first_output = task // bands * task_outputs
        left = task % bands * BAND
        end_output = min(first_output + task_outputs, outputs)
        right = min(left + BAND, product.width)
        for first_term in range(0, product.depth, DEPTH):
            depth = min(DEPTH, product.depth - first_term)
            for column in range(left, right, _TILE_COLUMNS):
                _pack_strip(product, first_term, depth, column, strips[(column - left) * DEPTH :])
            for top in range(first_output, end_output, PANEL):
                rows = min(PANEL, end_output - top)
                # Decode the panel, in the order that the matrix stores it.
                first_line = first_term if transposed else top
                lines = depth if transposed else rows
                start = top if transposed else first_term
                length = rows if transposed else depth
                line_stride = PANEL if transposed else DEPTH
                for line in range(lines):
                    upcoming = first_line + line + _PREFETCH_ROWS
                    if upcoming < matrix.grid_rows.size:
                        prefetch_span(matrix, upcoming, start, start + length)
                    decode_span(matrix, first_line + line, start, start + length, panel, line * line_stride)
                for row in range(0, rows, _TILE_ROWS):
                    tile_start = row if transposed else row * DEPTH
                    weights = panel[tile_start:]
                    for column in range(left, right, _TILE_COLUMNS):
                        strip = strips[(column - left) * DEPTH :]
                        _add_tile(product, weights, strip, depth, top + row, rows - row, column)
        task = next_task(work)
