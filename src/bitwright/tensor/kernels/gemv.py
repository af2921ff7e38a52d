"""The product with a few vectors for every format, which decodes a span of one row at a time.

Each output is summed by one thread, in an order fixed by the shapes alone.
"""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.blocks import Blocks, decode_span, prefetch_span
from bitwright.tensor.kernels.simd import Pointer, Value, Variable, constant, routine, steps
from bitwright.tensor.kernels.threads import Work, first_task, next_task, vector_kernel

# The columns that are decoded at once. Chosen by hand, so that they stay in the cache.
SPAN = 1024
# How many rows ahead the codes are prefetched. Chosen by hand.
_PREFETCH_ROWS = 4
_LANES = 32  # the same on every processor


@routine("float32")
def _dot(left: Pointer, right: Pointer, count: Value) -> Value:
    total = Variable(constant([0] * _LANES, "f4"))
    with steps(0, count, _LANES) as start:
        left_values = (left + start).load(_LANES, count - start)
        right_values = (right + start).load(_LANES, count - start)
        total.value = left_values.apply("fmuladd", right_values, total.value)
    return total.value.fold(Value.__add__)


@routine()
def _add_multiple(out: Pointer, values: Pointer, factor: Value, count: Value) -> None:
    """Do `out[:count] += factor * values[:count]`."""
    with steps(0, count, _LANES) as start:
        terms = (values + start).load(_LANES, count - start)
        sums = (out + start).load(_LANES, count - start)
        (out + start).store(terms.apply("fmuladd", factor, sums), count - start)


@vector_kernel()
def multiply_few(
    work: Work,
    scratch: NDArray[np.float32],
    task_outputs: int,
    matrix: Blocks,
    transposed: bool,
    vectors: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None:
    """Add the matrix, or its transpose, times each of `vectors` (vector, depth) to `out` (vector, output)."""
    task = first_task(work)
    while task >= 0:
        first_output = task * task_outputs
        end_output = min((task + 1) * task_outputs, out.shape[1])
        depth = vectors.shape[1]
        # The part of the stored matrix that these outputs need.
        top = 0 if transposed else first_output
        bottom = depth if transposed else end_output
        left = first_output if transposed else 0
        right = end_output if transposed else depth
        for row in range(top, bottom):
            for start in range(left, right, SPAN):
                stop = min(start + SPAN, right)
                if row + _PREFETCH_ROWS < bottom:
                    prefetch_span(matrix, row + _PREFETCH_ROWS, start, stop)
                decode_span(matrix, row, start, stop, scratch, 0)
                for vector in range(vectors.shape[0]):
                    if transposed:
                        _add_multiple(out[vector, start:], scratch, vectors[vector, row], stop - start)
                    else:
                        out[vector, row] += _dot(scratch, vectors[vector, start:], stop - start)
        task = next_task(work)
