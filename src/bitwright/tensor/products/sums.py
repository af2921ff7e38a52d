"""Sums and means whose running total is a narrow float."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from bitwright.tensor.arrays import Floats, frozen
from bitwright.tensor.formats import AccPrecision, float_info
from bitwright.tensor.kernels.narrow import Accumulator, narrow_sums


@cache
def accumulator(precision: AccPrecision) -> Accumulator:
    """Describe a precision to the kernels."""
    limits = float_info(precision.dtype)
    return Accumulator(int(limits.nmant), np.float32(limits.smallest_normal), np.float32(limits.max))


def narrow_sum(
    values: Floats, axes: list[int], precision: AccPrecision, where: ArrayLike, initial: float = 0
) -> Floats:
    """Add values in index order, and round the total after each addition.

    Args:
        values: Of any shape that is not empty.
        axes: The axes to sum over, ascending.
        precision: The type of the running total.
        where: A mask of the values that count, which broadcasts to their shape.
        initial: What each total starts from.

    Returns:
        The sums, in the shape of `values` without `axes`.
    """
    masked = np.where(where, values, np.float32(0))
    terms = np.moveaxis(masked, axes, range(len(axes)))
    sums = np.full(terms.shape[len(axes) :], initial, np.float32)
    narrow_sums(frozen(terms).reshape(-1, sums.size), accumulator(precision), sums.reshape(-1))
    return sums


def narrow_mean(values: Floats, axes: list[int], precision: AccPrecision, where: ArrayLike) -> Floats:
    """Divide the result of `narrow_sum` by the number of values that count."""
    means = narrow_sum(values, axes, precision, where)
    means /= np.broadcast_to(where, values.shape).sum(tuple(axes))
    return means
