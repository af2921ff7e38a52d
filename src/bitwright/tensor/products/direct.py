"""Plans and runs the direct kernels, which multiply a matrix by vectors without decoding it."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.arrays import Floats, ceil_div, frozen
from bitwright.tensor.formats import NF4_TABLE, QuantValue
from bitwright.tensor.kernels import byte_dot, dot, table_dot
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.codes import TABLE_LEVELS
from bitwright.tensor.kernels.dot import Layout, Lookups
from bitwright.tensor.kernels.threads import run
from bitwright.tensor.kernels.vectors import GROUP, HALF_GROUP, VectorFormat, Vectors, prepare
from bitwright.tensor.stored import Stored

# The weights in one task of a product. Chosen by hand, as enough to repay waking a thread.
TASK_WEIGHTS = 2**18
_NON_INTEGER_KINDS = {
    QuantValue.E4M3: dot.E4M3,
    QuantValue.E5M2: dot.E5M2,
    QuantValue.E2M1: dot.WHOLE_LEVELS,
    QuantValue.NF4: dot.FLOAT_LEVELS,
}
_log = logging.getLogger(__name__)


class _Plan(NamedTuple):
    """What is worked out once for a matrix, and serves each of its products."""

    kernel: Callable[..., None]
    matrix: Blocks
    lookups: Lookups
    vector_format: VectorFormat


def multiply_directly(weights: Stored, inputs: Floats, int8_activations: bool) -> Floats | None:
    """Multiply a matrix by vectors, straight from its codes.

    Args:
        weights: (output, depth).
        inputs: (depth, count).
        int8_activations: Whether each column of `inputs` is first quantized to int8, in groups of 32.

    Returns:
        (output, count), or None if no direct kernel takes this matrix or these values.
    """
    if int8_activations not in weights.plans:
        weights.plans[int8_activations] = _make_plan(weights, int8_activations)
    plan = weights.plans[int8_activations]
    if not isinstance(plan, _Plan):
        return None
    matrix = plan.matrix
    vectors = Vectors(*prepare(frozen(inputs.T), plan.vector_format, matrix.width))
    if not vectors.usable:
        _log.info("The vector is not finite, or very large or small, so the matrix is decoded in floats.")
        return None
    outputs = matrix.grid_rows.size
    task_rows = max(TASK_WEIGHTS // matrix.columns // dot.STREAMS, 1) * dot.STREAMS
    out = np.empty((outputs, inputs.shape[1]), np.float32)
    run(plan.kernel, ceil_div(outputs, task_rows), task_rows, matrix, plan.lookups, vectors, out)
    return out


def _make_plan(weights: Stored, int8_activations: bool) -> _Plan | None:
    matrix = weights.matrix
    value = weights.scheme.value
    layout = _choose_layout(value, matrix, int8_activations)
    if layout is None:
        return None
    # Zero points are taken off after the sum. For an all-zero block, of scale 1, that would leave noise.
    if matrix.affine and ((matrix.scales == 1) & (matrix.zero_points == value.qmin)).any():
        _log.info("An affine matrix has a block of zeros, so its products take the slower kernel.")
        return None

    if layout.uses_table:
        order, lane_offsets = table_dot.places(layout.bits, layout.registers, layout.floats)
    else:
        order, lane_offsets = byte_dot.places(layout.floats)
    lanes = lane_offsets.size
    units = ceil_div(matrix.columns, order.size)
    lane_columns = np.arange(units)[:, None] * order.size + lane_offsets  # (unit, lane)
    blocks = np.minimum(lane_columns, matrix.columns - 1) // matrix.width
    # Scales are loaded a register at a time, which stays within the row's own if it has that many.
    first_blocks = np.minimum(blocks[:, 0], max(matrix.grid_columns - lanes, 0))
    if matrix.grid_columns < lanes:
        matrix = matrix._replace(scales=frozen(np.pad(matrix.scales, (0, lanes))))

    levels = _levels(value)
    gain, offset = _gain_and_offset(layout, levels)
    last_rows, padded_from = _padded_last_rows(matrix, units * layout.unit_bytes)
    lookups = Lookups(
        first_blocks=_flat_int32(first_blocks),
        lane_blocks=_flat_int32(blocks - first_blocks[:, None]),
        levels=levels * np.float32(gain) + offset,
        last_rows=last_rows,
        padded_from=padded_from,
    )
    groups = _flat_int32(lane_columns // GROUP)
    vector_format = VectorFormat(_flat_int32(order), groups, units, layout.digits, offset, gain)
    return _Plan(dot.dot_kernel(*layout), matrix, lookups, vector_format)


def _kind(value: QuantValue) -> int:
    if value.is_integer:
        return dot.INT8 if value.bits == 8 else dot.EVEN_LEVELS
    return _NON_INTEGER_KINDS[value]


def _choose_layout(value: QuantValue, matrix: Blocks, int8_activations: bool) -> Layout | None:
    """Return None if no kernel takes these blocks, or this kind of code with an int8 vector."""
    lane_columns = GROUP  # how many neighbouring columns must share a scale
    registers = 0
    if value.bits <= 4:
        if matrix.bits == 8 or matrix.width % GROUP:
            lane_columns = HALF_GROUP
        registers = lane_columns * matrix.bits // 32
    layout = Layout(_kind(value), matrix.bits, registers, int(int8_activations))
    if matrix.width % lane_columns or (int8_activations and layout.floats):
        return None
    return layout


def _levels(value: QuantValue) -> Floats:
    """Return what the low four bits of a code stand for. A format of 8 bits has no table: zeros."""
    if value.bits > 4:
        return np.zeros(TABLE_LEVELS, np.float32)
    codes = np.arange(TABLE_LEVELS, dtype=np.uint8)
    if value.is_integer:
        sign_bit = 1 << (value.bits - 1)
        unsigned = (codes ^ sign_bit).astype(np.float32) % (2 * sign_bit)
        return unsigned - sign_bit
    if value.is_float:
        return codes.view(value.dtype).astype(np.float32)
    return NF4_TABLE


def _gain_and_offset(layout: Layout, levels: Floats) -> tuple[float, int]:
    """Return the numbers with which the kernel reads each level as `level * gain + offset`."""
    if layout.kind == dot.E4M3:
        return byte_dot.E4M3_GAIN, 0
    if layout.kind not in (dot.EVEN_LEVELS, dot.WHOLE_LEVELS):
        return 1.0, 0
    # The gain makes the levels whole, and the offset makes them unsigned.
    gain = 1 / float(np.abs(levels[levels != 0]).min())
    return gain, int(-gain * levels.min())


def _padded_last_rows(matrix: Blocks, bytes_read: int) -> tuple[NDArray[np.uint8], int]:
    """Copy and pad the rows from which `bytes_read` would pass the end. Also return the first one's index."""
    overrun = max(bytes_read - matrix.row_bytes, 0)
    first_row = max(matrix.grid_rows.size - ceil_div(overrun, matrix.row_bytes), 0)
    return np.pad(matrix.codes[first_row * matrix.row_bytes :], (0, overrun)), first_row


def _flat_int32(table: np.ndarray) -> NDArray[np.int32]:
    return table.astype(np.int32).ravel()
