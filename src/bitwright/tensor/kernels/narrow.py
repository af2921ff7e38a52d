"""Sums that round their running total to a narrow float type after each addition."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.floats import round_float
from bitwright.tensor.kernels.simd import Value, routine
from bitwright.tensor.kernels.threads import vector_kernel


class Accumulator(NamedTuple):
    """The float type that a running sum is rounded to after each addition."""

    mantissa: int  # in bits
    least_normal: np.float32
    most: np.float32


class AccumulatorFields(Protocol):
    mantissa: Value
    least_normal: Value
    most: Value


def narrowed(total: Value, accumulator: AccumulatorFields) -> Value:
    """Round float32 sums to the accumulator's type. Those beyond its range become infinite."""
    rounded = round_float(total, accumulator.mantissa, accumulator.least_normal)
    overflows = rounded.apply("fabs") > accumulator.most
    return overflows.select(rounded * np.inf, rounded)


@routine("float32")
def _add(total: Value, term: Value, accumulator: AccumulatorFields) -> Value:
    return narrowed(total + term, accumulator)


@vector_kernel()
def narrow_sums(terms: NDArray[np.float32], accumulator: Accumulator, out: NDArray[np.float32]) -> None:
    """Add the rows of `terms` (row, column) to `out` (column), in order."""
    for row in range(terms.shape[0]):
        for column in range(terms.shape[1]):
            out[column] = _add(out[column], terms[row, column], accumulator)
