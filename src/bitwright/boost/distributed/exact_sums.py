"""Sums of floats over all ranks that do not depend on how the rows were divided.

They are taken in fixed point, since integers add up to the same in any order.
"""

import math
from collections.abc import Callable

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.collectives import sum_integers
from bitwright.support.cluster import Cluster

RowValues = Callable[[slice], Array]
"""Computes (row) values for a block of rows, so that those of all rows need never be in memory."""

_SUM_BITS = 62  # the magnitude that a sum may reach, with a bit to spare in an int64
_MAX_EXPONENT = 1000  # keeps the unit of very small values within float64's range


def fixed_point_unit(largest: float, count: int) -> float:
    """Return a power of two that turns `count` values up to `largest` into integers whose sum fits int64."""
    _, value_bits = math.frexp(largest)
    exponent = _SUM_BITS - count.bit_length() - value_bits
    return math.ldexp(1.0, min(exponent, _MAX_EXPONENT))


def exact_sum(values: RowValues, count: int, cluster: Cluster) -> float:
    """Sum a value for each row of every rank.

    Args:
        values: Gives the values of this rank's rows. It is called twice for each block.
        count: This rank's number of rows.
        cluster: The ranks.

    Returns:
        The sum, or infinity if any value is not finite.
    """
    block_maxima = [np.abs(np.asarray(values(rows), np.float64)).max() for rows in blocks(count)]
    largest = float(np.max(block_maxima, initial=0.0))
    rank_maxima, rank_counts = zip(*cluster.allgather((largest, count)), strict=True)
    if not all(map(math.isfinite, rank_maxima)):
        return math.inf

    unit = fixed_point_unit(max(rank_maxima), sum(rank_counts))
    total = 0
    for rows in blocks(count):
        scaled = np.asarray(values(rows), np.float64) * unit
        total += int(scaled.astype(np.int64).sum())
    return sum_integers(total, cluster) / unit


def exact_array_sum(values: Array, cluster: Cluster) -> float:
    """Return the `exact_sum` of every rank's `values` (row)."""
    return exact_sum(lambda rows: values[rows], len(values), cluster)


def weighted_mean(values: RowValues, data: Dataset, cluster: Cluster) -> float:
    """Return the mean of a value for each row of every rank's `data`, by the rows' weights if it has any."""
    count = len(data.labels)
    weights = data.weights
    if weights is None:
        return exact_sum(values, count, cluster) / sum_integers(count, cluster)
    total = exact_sum(lambda rows: values(rows) * weights[rows].astype(np.float64), count, cluster)
    return total / exact_array_sum(weights, cluster)
