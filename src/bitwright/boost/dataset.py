"""One rank's share of a training or validation set."""

from dataclasses import dataclass

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.matrices import Matrix
from bitwright.boost.places import RowPlace


@dataclass(frozen=True, eq=False)
class Dataset:
    """Some rows, with their labels.

    Attributes:
        features: (row, feature), with categories as their codes.
        labels: (row) float64 quantities, or float32 classes or grades.
        weights: (row) float32, or None if all rows weigh the same.
        query_starts: (query + 1) where each query's rows start, and where the last ends. Only for ranking.
        init_score: (output, row) float64 scores to start from, if the user gave any.
        place: Where the rows stand among those of all ranks. None if they follow those of the rank before.
    """

    features: Matrix
    labels: Array
    weights: Array | None = None
    query_starts: Array | None = None
    init_score: Array | None = None
    place: RowPlace | None = None

    def query_sizes(self) -> Array | None:
        """Return (query): each query's number of rows. None if the rows are not grouped in queries."""
        if self.query_starts is None:
            return None
        return np.diff(self.query_starts)
