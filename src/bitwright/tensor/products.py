"""Products and sums over stored codes: chooses a kernel and shapes its operands."""

import logging
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.formats import NF4_TABLE, AccPrecision, QuantValue, float_info
from bitwright.tensor.kernels import dot, gemm
from bitwright.tensor.kernels.threads import run, thread_count
from bitwright.tensor.kernels.vectors import GROUP, Vectors, prepare
from bitwright.tensor.qparams import frozen
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored, quantize

Floats = NDArray[np.float32]
INT8_ACTIVATIONS = QuantScheme("q8s", block=GROUP)
_TASK = 2**18  # weights; chosen by hand, as enough to repay waking a thread
# Vectors; chosen by hand. Beyond these counts it pays to decode the matrix once.
_MOST_FOR_DOT, _MOST_FOR_FEW = 10, 4
_KINDS = {
    QuantValue.E4M3: dot.E4M3,
    QuantValue.E5M2: dot.E5M2,
    QuantValue.E2M1: dot.WHOLE_LEVELS,
    QuantValue.NF4: dot.FLOAT_LEVELS,
}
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
    direct = wide and not transposed
    if integer:
        if direct and (out := _by_dot(weights, x, True)) is not None:
            return out
        x = quantize(x.T, INT8_ACTIVATIONS).dequantize().T
    if direct and count <= _MOST_FOR_DOT and (out := _by_dot(weights, x, False)) is not None:
        return out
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


def _levels(value: QuantValue) -> Floats:
    """What the low four bits of a code stand for, in a format of four bits or fewer."""
    codes = np.arange(16, dtype=np.uint8)
    if value.is_integer:
        half = 1 << value.bits - 1
        return (codes ^ half).astype(np.float32) % (2 * half) - half
    return codes.view(value.dtype).astype(np.float32) if value.is_float else NF4_TABLE


def _dot_plan(weights: Stored, integer: bool) -> tuple[Any, ...] | None:
    matrix, value = weights.matrix, weights.scheme.value
    kind = _KINDS.get(value, dot.INT8 if value.bits == 8 else dot.EVEN_LEVELS)
    if (layout := dot.layout_for(kind, matrix, integer)) is None:
        return None
    # Zero points are taken off after the sum. For an all-zero block, of scale 1, that would leave noise.
    if matrix.affine and ((matrix.scales == 1) & (matrix.zero_points == value.qmin)).any():
        _log.info("An affine matrix has a block of zeros, so its products take the slower kernel.")
        return None
    levels = _levels(value) if value.bits <= 4 else np.zeros(16, np.float32)
    return dot.dot_kernel(*layout), *dot.plan(layout, matrix, levels)


def _by_dot(weights: Stored, x: Floats, integer: bool) -> Floats | None:
    """The product by the direct kernels, or None where they do not apply."""
    if integer not in weights.plans:
        weights.plans[integer] = _dot_plan(weights, integer)
    if weights.plans[integer] is None:
        return None
    kernel, matrix, reading, form = weights.plans[integer]
    vectors = Vectors(*prepare(frozen(x.T), form, matrix.width))
    if not vectors.usable:
        _log.info("The vector is not finite, or very large or small, so the matrix is decoded in floats.")
        return None
    outputs, rows = matrix.grid_rows.size, max(_TASK // matrix.columns // dot.STREAMS, 1) * dot.STREAMS
    out = np.empty((outputs, x.shape[1]), np.float32)
    run(kernel, -(-outputs // rows), rows, matrix, reading, vectors, out)
    return out
