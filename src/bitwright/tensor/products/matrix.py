"""The product of one quantized matrix with floats, by the fastest kernel that can do it."""

import numpy as np

from bitwright.tensor.arrays import Floats, ceil_div, frozen
from bitwright.tensor.encoding import quantize
from bitwright.tensor.formats import AccPrecision
from bitwright.tensor.kernels import gemm, gemv
from bitwright.tensor.kernels.blocks import Blocks
from bitwright.tensor.kernels.threads import run, thread_count
from bitwright.tensor.kernels.vectors import GROUP
from bitwright.tensor.products.direct import TASK_WEIGHTS, multiply_directly
from bitwright.tensor.products.sums import accumulator
from bitwright.tensor.scheme import QuantScheme
from bitwright.tensor.stored import Stored

_INT8_ACTIVATIONS = QuantScheme("q8s", block=GROUP)
# The most float vectors for the direct kernels. Chosen by hand: beyond it, it pays to decode the matrix once.
_MOST_VECTORS_FOR_DIRECT = 10
# The most vectors for the kernel that decodes a row at a time, rather than a panel. Chosen by hand.
_MOST_VECTORS_FOR_GEMV = 4
# A matrix-matrix product of more multiplications than this has its outputs shared out. Chosen by hand.
_MOST_UNSPLIT_PRODUCTS = 8 * TASK_WEIGHTS
# How many shares of the outputs there are for each thread. Chosen by hand: every task packs its own copy of
# the inputs, so there are only enough of them to keep the threads level.
_SHARES_PER_THREAD = 2


def multiply(
    weights: Stored, transposed: bool, inputs: Floats, int8_activations: bool, precision: AccPrecision
) -> Floats:
    """Multiply a matrix, or its transpose, by columns of floats. Neither operand is empty.

    Args:
        weights: (output, depth), or (depth, output) if `transposed`. All axes but the last count as rows.
        transposed: Whether the sum runs down the stored rows.
        inputs: (depth, count).
        int8_activations: Whether each column of `inputs` is first quantized to int8, in groups of 32.
        precision: The type of the running totals.

    Returns:
        (output, count).
    """
    count = inputs.shape[1]
    in_float32 = precision is AccPrecision.F32
    may_be_direct = in_float32 and not transposed
    if int8_activations:
        if may_be_direct:
            product = multiply_directly(weights, inputs, int8_activations=True)
            if product is not None:
                return product
        inputs = quantize(inputs.T, _INT8_ACTIVATIONS).dequantize().T
    if may_be_direct and count <= _MOST_VECTORS_FOR_DIRECT:
        product = multiply_directly(weights, inputs, int8_activations=False)
        if product is not None:
            return product
    if in_float32 and count <= _MOST_VECTORS_FOR_GEMV:
        return _multiply_by_rows(weights.matrix, transposed, inputs)
    return _multiply_by_panels(weights.matrix, transposed, inputs, precision)


def _output_count(matrix: Blocks, transposed: bool) -> int:
    return matrix.columns if transposed else matrix.grid_rows.size


def _multiply_by_rows(matrix: Blocks, transposed: bool, inputs: Floats) -> Floats:
    depth, count = inputs.shape
    outputs = _output_count(matrix, transposed)
    task_outputs = gemv.SPAN if transposed else max(TASK_WEIGHTS // depth, 1)
    tasks = ceil_div(outputs, task_outputs)
    out = np.zeros((count, outputs), np.float32)
    run(gemv.multiply_few, tasks, task_outputs, matrix, transposed, frozen(inputs.T), out, scratch=gemv.SPAN)
    return out.T


def _multiply_by_panels(matrix: Blocks, transposed: bool, inputs: Floats, precision: AccPrecision) -> Floats:
    depth, count = inputs.shape
    outputs = _output_count(matrix, transposed)
    if inputs.flags.f_contiguous and not inputs.flags.c_contiguous:
        flat_inputs = frozen(inputs.T).ravel()
        strides = (1, depth)
    else:
        flat_inputs = frozen(inputs).ravel()
        strides = (count, 1)
    out = np.zeros((outputs, count), np.float32)
    product = gemm.Product(
        matrix, transposed, flat_inputs, depth, count, *strides, accumulator(precision), out.ravel()
    )
    shares = 1
    if outputs * inputs.size > _MOST_UNSPLIT_PRODUCTS and thread_count() > 1:
        shares = _SHARES_PER_THREAD * thread_count()
    task_outputs = ceil_div(outputs, shares * gemm.PANEL) * gemm.PANEL
    tasks = ceil_div(outputs, task_outputs) * ceil_div(count, gemm.BAND)
    run(gemm.multiply, tasks, task_outputs, product, scratch=gemm.SCRATCH)
    return out
