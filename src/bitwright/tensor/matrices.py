"""Describes a tensor of any rank to the kernels as a matrix, and cuts that into tasks."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.arrays import Floats, Shape, ceil_div, round_up
from bitwright.tensor.formats import NF4_TABLE, QuantMode, QuantStore, QuantValue, float_info
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.codes import FLOAT, INTEGER, STEP, TABLE, Format
from bitwright.tensor.kernels.convert import Tiling
from bitwright.tensor.kernels.vectors import GROUP
from bitwright.tensor.scheme import QuantScheme

# The values in one task. Chosen by hand, as enough to repay waking a thread.
TASK_VALUES = 2**17
# The values that are measured and then encoded together. Chosen by hand, to stay in the first-level cache.
_PIECE_VALUES = 2**12


def _thresholds(table: Floats) -> Floats:
    """Return the greatest float32 that rounds to each entry but the last. A tie goes to the even index."""
    midpoints = (table[:-1].astype(np.float64) + table[1:]) / 2
    nearest = midpoints.astype(np.float32)
    is_odd = np.arange(midpoints.size) % 2 == 1
    too_high = (nearest > midpoints) | ((nearest == midpoints) & is_odd)
    return np.where(too_high, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _kind(value: QuantValue) -> int:
    if value.is_integer:
        return INTEGER
    return FLOAT if value.is_float else TABLE


@cache
def _kernel_format(value: QuantValue) -> Format:
    # Every format fills every field, so that one compiled kernel serves them all.
    limits = float_info(value.dtype if value.is_float else np.float32)
    return Format(
        kind=_kind(value),
        bits=value.bits,
        low=np.float32(value.qmin),
        high=np.float32(value.qmax),
        mantissa=int(limits.nmant),
        least_normal=np.float32(limits.smallest_normal),
        table=np.concatenate([NF4_TABLE, _thresholds(NF4_TABLE)]),
    )


def _grid_rows(lengths: list[int], block_sizes: list[int]) -> NDArray[np.int64]:
    """Return the grid's row for each of the matrix's, given the axes that the rows run over."""
    grid_rows = np.zeros(1, np.int64)
    for length, size in zip(lengths, block_sizes, strict=True):
        blocks_along_axis = np.arange(length) // size
        grid_rows = (grid_rows[:, None] * ceil_div(length, size) + blocks_along_axis).ravel()
    return grid_rows


def as_matrix(
    scheme: QuantScheme,
    shape: Shape,
    codes: np.ndarray,
    scales: Floats,
    zero_points: NDArray[np.int32],
    *,
    merge_axes: bool,
) -> Blocks:
    """View a tensor as a matrix whose rows run over all its axes but the last. Nothing is copied.

    Args:
        scheme: The tensor's scheme.
        shape: Its shape, which is not empty.
        codes: Its store, contiguous.
        scales: (block).
        zero_points: (block), or empty if the scheme is symmetric.
        merge_axes: Whether to make longer rows by joining the last axes, where that keeps each block in
            one run of a row.
    """
    *lengths, columns = shape or (1,)
    *block_sizes, width = scheme.block_shape(shape) or (1,)
    bits = scheme.stored_bits
    row_bytes = columns if scheme.store is QuantStore.NATIVE else 4 * ceil_div(columns * bits, 32)
    rows_are_padded = 8 * row_bytes != columns * bits
    while merge_axes and lengths and not rows_are_padded:
        has_several_blocks = width < columns
        if has_several_blocks and (block_sizes[-1] > 1 or columns % width):
            break
        length = lengths.pop()
        columns *= length
        row_bytes *= length
        width *= block_sizes.pop()
    grid_columns = ceil_div(columns, width)
    if grid_columns == 1:  # a lone block may as well end on a whole vector
        width = round_up(columns, GROUP)
    return Blocks(
        codes=codes.ravel().view(np.uint8),
        scales=scales,
        zero_points=zero_points,
        grid_rows=_grid_rows(lengths, block_sizes),
        columns=columns,
        row_bytes=row_bytes,
        grid_columns=grid_columns,
        width=width,
        bits=bits,
        affine=scheme.mode is QuantMode.AFFINE,
        form=_kernel_format(scheme.value),
    )


def cut_into_tiles(matrix: Blocks, multiple: int = STEP) -> tuple[int, Tiling]:
    """Return the number of tasks and their shape. Rows are cut only at multiples of `multiple`."""
    rows = max(TASK_VALUES // matrix.columns, 1)
    columns = max(TASK_VALUES // multiple, 1) * multiple
    piece = max(_PIECE_VALUES // multiple, 1) * multiple
    across = ceil_div(matrix.columns, columns)
    tasks = ceil_div(matrix.grid_rows.size, rows) * across
    return tasks, Tiling(rows, columns, across, piece)
