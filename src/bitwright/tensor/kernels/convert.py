"""The kernels that quantize and dequantize a whole matrix, a tile at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.blocks import Blocks, decode_span, encode_span
from bitwright.tensor.kernels.scales import ScaleRule, fit_cells, measure_span
from bitwright.tensor.kernels.threads import Work, first_task, next_task, raise_flag, vector_kernel

# The stages of `quantize`, as flags.
MEASURE = 1
FIT = 2
ENCODE = 4


class Tiling(NamedTuple):
    """How a matrix is cut into tasks, each of which is a tile of `rows` by `columns`."""

    rows: int
    columns: int
    across: int  # how many tiles lie side by side
    piece: int  # how many columns go through all the stages together


@vector_kernel()
def fit(matrix: Blocks, rule: ScaleRule) -> None:
    """Replace the measured extremes of every block with its scale and zero point."""
    fit_cells(matrix, rule, 0, matrix.scales.size)


@vector_kernel()
def quantize(
    work: Work, tiling: Tiling, matrix: Blocks, rule: ScaleRule, values: NDArray[np.float32], stages: int
) -> None:
    """Run the chosen stages on each piece while it is in the cache.

    Args:
        work: The shared counters. `ENCODE` raises the flag if a value is not finite.
        tiling: The tasks.
        matrix: Receives the scales and the codes.
        rule: How `FIT` chooses a scale.
        values: The floats, (row * column).
        stages: Any of `MEASURE`, `FIT` and `ENCODE`. `FIT` needs a grid row for each row, and whole blocks
            in each piece. `MEASURE` alone adds to the extremes that the cells hold.
    """
    task = first_task(work)
    while task >= 0:
        top = task // tiling.across * tiling.rows
        left = task % tiling.across * tiling.columns
        right = min(left + tiling.columns, matrix.columns)
        bottom = min(top + tiling.rows, matrix.grid_rows.size)
        for row in range(top, bottom):
            start = left
            while start < right:
                stop = min(start + tiling.piece, right)
                if stages & MEASURE:
                    measure_span(matrix, row, start, stop, values, stages != MEASURE)
                if stages & FIT:
                    row_cell = row * matrix.grid_columns
                    last_cell = row_cell + (stop - 1) // matrix.width
                    fit_cells(matrix, rule, row_cell + start // matrix.width, last_cell + 1)
                if stages & ENCODE and not encode_span(matrix, row, start, stop, values):
                    raise_flag(work)
                start = stop
        task = next_task(work)


@vector_kernel()
def dequantize(work: Work, tiling: Tiling, matrix: Blocks, out: NDArray[np.float32]) -> None:
    """Write the matrix's values to `out`, (row * column)."""
    task = first_task(work)
    while task >= 0:
        top = task // tiling.across * tiling.rows
        left = task % tiling.across * tiling.columns
        right = min(left + tiling.columns, matrix.columns)
        bottom = min(top + tiling.rows, matrix.grid_rows.size)
        for row in range(top, bottom):
            decode_span(matrix, row, left, right, out, row * matrix.columns + left)
        task = next_task(work)
