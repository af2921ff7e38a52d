"""Products and sums over stored codes: chooses a kernel and shapes its operands."""

import logging
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.formats import AccPrecision, QuantValue, float_info
from bitwright.tensor.kernels import dot, gemm
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.byte_dot import Split, byte_dot, split
from bitwright.tensor.kernels.threads import run, thread_count
from bitwright.tensor.qparams import frozen
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored, quantize

Floats = NDArray[np.float32]
INT8_ACTIVATIONS = QuantScheme("q8s", block=dot.GROUP)
_TASK = 2**18  # weights; chosen by hand, as enough to repay waking a thread
# Vectors; chosen by hand. Beyond these counts it pays to decode the matrix once.
_MOST_FOR_DOT, _MOST_FOR_FEW = 10, 4
_log = logging.getLogger(__name__)


@cache
def _accumulator(precision: AccPrecision) -> gemm.Accumulator:
    info = float_info(precision.dtype)
    return gemm.Accumulator(int(info.nmant), np.float32(info.smallest_normal), np.float32(info.max))


def narrow_reduce(
    values: Floats,
    axes: list[int],
    precision: AccPrecision,
    mean: bool,
    where: Any = True,
    initial: float = 0,
) -> Floats:
    """The sum or mean over `axes`, added in order and rounded to `precision` after each addition."""
    terms = np.moveaxis(np.where(where, values, np.float32(0)), axes, range(len(axes)))
    out = np.full(terms.shape[len(axes) :], initial, np.float32)
    gemm.narrow_sums(frozen(terms).reshape(-1, out.size), _accumulator(precision), out.reshape(-1))
    if mean:
        out /= np.broadcast_to(where, values.shape).sum(tuple(axes))
    return out


def multiply(weights: Stored, transposed: bool, x: Floats, integer: bool, precision: AccPrecision) -> Floats:
    """The matrix, or its transpose, times `x` (depth, count), as (output, count). Neither is empty.

    With `integer`, each column of `x` is first quantized to int8, in groups of 32.
    """
    matrix, (depth, count) = weights.matrix, x.shape
    outputs = matrix.columns if transposed else matrix.grid_rows.size
    wide = precision is AccPrecision.F32
    direct = wide and not transposed and (integer or count <= _MOST_FOR_DOT)
    if direct and (out := _by_dot(weights, x, integer)) is not None:
        return out
    if integer:
        x = quantize(x.T, INT8_ACTIVATIONS).dequantize().T
    if wide and count <= _MOST_FOR_FEW:
        out = np.zeros((count, outputs), np.float32)
        share = gemm.SPAN if transposed else max(_TASK // depth, 1)
        arguments = share, matrix, transposed, frozen(x.T), out
        run(gemm.multiply_few, -(-outputs // share), *arguments, scratch=gemm.SPAN)
        return out.T
    if x.flags.f_contiguous and not x.flags.c_contiguous:
        operand = frozen(x.T).ravel(), depth, count, 1, depth
    else:
        operand = frozen(x).ravel(), depth, count, count, 1
    out = np.zeros((outputs, count), np.float32)
    # Every task packs its own copy of `x`, so there are only enough of them to keep the threads level.
    parts = 2 * thread_count() - 1 + (thread_count() > 1) if outputs * x.size > 8 * _TASK else 1
    share = -(-outputs // (parts * gemm.PANEL)) * gemm.PANEL
    tasks = -(-outputs // share) * -(-count // gemm.BAND)
    job = gemm.Product(matrix, transposed, *operand, _accumulator(precision), out.ravel())
    run(gemm.multiply, tasks, share, job, scratch=gemm.SCRATCH)
    return out


def _dot_plan(weights: Stored, integer: bool) -> tuple[Blocks, Any, dot.Plan] | None:
    matrix, value = weights.matrix, weights.scheme.value
    if value.is_integer:
        layout = {8: dot.BYTES, 4: dot.NIBBLES}.get(matrix.bits)
    else:
        layout = dot.E2M1 if value is QuantValue.E2M1 and matrix.bits == 4 else None
    if layout is None or matrix.width % dot.GROUP:
        return None
    # Zero points are taken off after the sum. For an all-zero block, of scale 1, that would leave noise.
    if matrix.affine and ((matrix.scales == 1) & (matrix.zero_points == value.qmin)).any():
        _log.info("An affine matrix has a block of zeros, so its products take the slower kernel.")
        return None
    if matrix.scales.size < 8 * matrix.grid_rows.size:  # or many rows would need the slow, guarded loads
        matrix = matrix._replace(scales=frozen(np.pad(matrix.scales, (0, 8))))
    return (
        matrix,
        dot.dot_kernel(layout, int(integer)),
        dot.plan(layout, integer, matrix.columns, matrix.width),
    )


def _by_dot(weights: Stored, x: Floats, integer: bool) -> Floats | None:
    """The product by the direct kernels, or None where they do not apply."""
    matrix, count = weights.matrix, x.shape[1]
    outputs, rows = matrix.grid_rows.size, max(_TASK // matrix.columns // 4, 1) * 4
    symmetric_bytes = matrix.bits == 8 and weights.scheme.value.is_integer and not matrix.affine
    if symmetric_bytes and matrix.width % dot.GROUP == 0 and not integer:
        if (words := Split(*split(frozen(x.T), matrix.width))).usable:
            out = np.empty((count, outputs), np.float32)
            run(byte_dot, -(-outputs // rows), rows, matrix, words, out)
            return out.T
    else:
        if integer not in weights.plans:
            weights.plans[integer] = _dot_plan(weights, integer)
        if weights.plans[integer] is None:
            return None
        matrix, kernel, plan = weights.plans[integer]
        if (vectors := dot.Vectors(*dot.reorder(frozen(x.T), plan, matrix.width))).usable:
            out = np.empty((outputs, count), np.float32)
            run(kernel, -(-outputs // rows), rows, matrix, plan, vectors, out)
            return out
    _log.info("The vector is not finite, or too large or small for fixed point, so the product is in floats.")
    return None
