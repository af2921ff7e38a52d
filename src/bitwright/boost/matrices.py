"""Features as (row, feature): a NumPy array, or a SciPy sparse array in CSR form."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from bitwright.boost.native import Array

Matrix: TypeAlias = Any


def is_sparse(data: object) -> bool:
    return bool(sparse.issparse(data))


def as_csr(data: Any) -> Matrix:
    """With each row's cells in order, and none twice. The caller's arrays are never changed."""
    matrix = sparse.csr_array(data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


class Columns:
    """Some of a matrix's columns, which are only ever dense a block of rows at a time."""

    def __init__(self, features: Matrix, columns: Array) -> None:
        whole = np.array_equal(columns, np.arange(features.shape[1]))
        self._features, self._columns = features, slice(None) if whole else columns
        if is_sparse(features) and not whole:
            self._features, self._columns = features[:, columns], slice(None)

    def dense(self, rows: slice) -> Array:
        """In the one form that the kernels are compiled for."""
        block = self._features[rows]
        block = block.toarray() if is_sparse(block) else block[:, self._columns]
        return np.require(block, np.float64, ["C", "W", "A", "E"])

    def sparse(self, rows: slice) -> Matrix:
        return as_csr(self._features[rows] if is_sparse(self._features) else self.dense(rows))
