"""One rank's rows, and sums over all ranks that do not depend on how the rows were divided."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bitwright.boost.matrices import Matrix
from bitwright.boost.native import Array
from bitwright.support.cluster import Cluster

BLOCK = 1 << 16  # chosen by hand
"""Rows that one NumPy expression or kernel call handles, so that its temporaries stay small."""


class RowValues(Protocol):
    def __call__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows that follow those of the rank before. Weights are float32, as are classes and grades."""

    features: Matrix  # (row, feature)
    labels: Array  # (row)
    weights: Array | None = None  # (row)
    bounds: Array | None = None  # (query + 1): where each query's rows start, and where the last ends
    init_score: Array | None = None  # (output, row)


def blocks(count: int, size: int = BLOCK) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def place(count: int, cluster: Cluster) -> tuple[int, int]:
    """The global number of this rank's first row, and the number of rows on all ranks."""
    counts = cluster.allgather(count)
    return sum(counts[: cluster.rank]), sum(counts)


def fixed_point_unit(largest: float, count: int) -> float:
    """A power of two that turns `count` values up to `largest` into integers whose sum fits 63 bits."""
    return math.ldexp(1.0, min(62 - count.bit_length() - math.frexp(largest)[1], 1000))


def exact_sum(values: RowValues, count: int, cluster: Cluster) -> float:
    """Sum in fixed point, where order does not matter. The values are computed a block at a time."""
    parts = blocks(count)

    def part(rows: slice) -> Array:
        return np.asarray(values(rows), np.float64)

    largest = float(np.max([np.abs(part(rows)).max() for rows in parts], initial=0.0))
    reports = cluster.allgather((largest, count))
    if not all(math.isfinite(each) for each, _ in reports):
        return math.inf
    unit = fixed_point_unit(max(each for each, _ in reports), sum(each for _, each in reports))
    total = sum(int((part(rows) * unit).astype(np.int64).sum()) for rows in parts)
    return sum(cluster.allgather(total)) / unit


def weighted_mean(values: RowValues, data: Dataset, cluster: Cluster) -> float:
    count, weights = len(data.labels), data.weights
    if weights is None:
        return exact_sum(values, count, cluster) / place(count, cluster)[1]
    total = exact_sum(lambda rows: values(rows) * weights[rows].astype(np.float64), count, cluster)
    return total / exact_sum(lambda rows: weights[rows], count, cluster)
