"""Features as (row, feature): a NumPy array, or a SciPy sparse array in CSR form."""

from typing import TypeAlias, TypeGuard

import numpy as np
from scipy import sparse

from bitwright.boost.arrays import Array, for_kernels

Matrix: TypeAlias = Array | sparse.csr_array


def is_sparse(data: object) -> TypeGuard[sparse.csr_array]:
    """Return whether `data` is one of SciPy's sparse arrays or matrices."""
    return bool(sparse.issparse(data))


def as_csr(data: Matrix) -> sparse.csr_array:
    """Convert to CSR with each row's cells in order, and none twice. The caller's arrays never change."""
    matrix = sparse.csr_array(data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


class Columns:
    """Some of a matrix's columns, which are only ever dense a block of rows at a time.

    Args:
        features: (row, feature).
        columns: (column) the positions of the features to read.
    """

    def __init__(self, features: Matrix, columns: Array) -> None:
        self._features = features
        self._columns: Array | slice = slice(None)
        if np.array_equal(columns, np.arange(features.shape[1])):
            return
        if is_sparse(features):
            self._features = features[:, columns]
        else:
            self._columns = columns

    def dense(self, rows: slice) -> Array:
        """Return (row, column) float64 values, in the form that the kernels take."""
        block = self._features[rows]
        if is_sparse(block):
            return for_kernels(block.toarray(), np.float64)
        return for_kernels(block[:, self._columns], np.float64)

    def sparse(self, rows: slice) -> sparse.csr_array:
        """Return (row, column) values in canonical CSR form."""
        if is_sparse(self._features):
            return as_csr(self._features[rows])
        return as_csr(self.dense(rows))
