"""A table with each value replaced by its bin."""

from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, blocks, ceil_divide
from bitwright.boost.binning.bins import Bins
from bitwright.boost.matrices import Columns, Matrix
from bitwright.boost.native import GROUP_WIDTH, SLOTS, helper, kernel
from bitwright.boost.sorting import count_below, search_tree
from bitwright.support.threads import Pool

# The cells of narrow features that are binned at once. Set by hand, to stay in the cache.
_NARROW_BLOCK_CELLS = 1 << 15
# The fewest rows in such a block, however wide the table. Set by hand.
_NARROW_BLOCK_MIN_ROWS = 256
# The cells of listed features that are binned at once. Set by hand, to bound memory.
_LISTED_BLOCK_CELLS = 1 << 21
# The fewest rows in such a block, however wide the table. Set by hand.
_LISTED_BLOCK_MIN_ROWS = 64
# The rows that one task transposes. Set by hand, to stay in the cache.
_TRANSPOSE_ROWS = 1 << 13


class Binned(NamedTuple):
    """The bins of some rows. A narrow feature has a byte for each row, and the others are listed by row.

    A row's list holds its bins' numbers among all bins, in rising order: first one for every wide feature,
    and then one for each sparse feature that is not 0.
    """

    columns: Array  # (narrow feature, row)
    starts: Array  # (row + 1): where each row's list starts; one element if no feature is listed
    cells: Array  # (cell): the lists, end to end
    offsets: Array  # (feature + 1): where each feature's bins start
    zero_bins: Array  # (feature): which of its bins holds 0
    dense: int  # the number of features that are narrow or wide


def bin_rows(features: Matrix, bins: Bins, pool: Pool) -> Binned:
    """Replace each value of `features` (row, column of the input) by its bin."""
    width = len(bins.columns)
    zero_bins = _global_bins(np.zeros(width), np.arange(width), bins) - bins.offsets[:-1]
    columns = _narrow_columns(features, bins, pool)
    starts, cells = _lists(features, bins, pool)
    return Binned(columns, starts, cells, bins.offsets, zero_bins, bins.dense)


def group_rows(columns: Array, pool: Pool) -> Array:
    """Lay out the narrow features' bins row by row, as histograms read them.

    Args:
        columns: (feature, row) bytes.
        pool: The threads to use.

    Returns:
        (group, row, feature in the group). The groups are padded with bin 0 to a multiple of four features.
    """
    width, count = columns.shape
    groups = ceil_divide(width, GROUP_WIDTH)
    quads_per_group = ceil_divide(width, 4 * groups) if groups else 1
    group_width = 4 * quads_per_group
    table = np.zeros((groups, count, group_width), np.uint8)

    def transpose(rows: slice) -> None:
        for group, features in enumerate(blocks(width, group_width)):
            block = columns[features, rows]
            table[group, rows, : len(block)] = block.T

    pool.map(transpose, blocks(count, _TRANSPOSE_ROWS))
    return table


@kernel
def _assign_narrow(
    values: Array, heaps: Array, missing_bins: Array, scratch: Array, columns: Array, start: int
) -> None:
    """Write the bins of `values` (row, feature) to `columns` (feature, row), from row `start` on."""
    for feature in range(values.shape[1]):
        count_below(heaps[feature], values, feature, scratch)
        missing_bin = missing_bins[feature]
        column = columns[feature, start:]
        for row in range(len(values)):
            column[row] = missing_bin if np.isnan(values[row, feature]) else scratch[row]


def _narrow_columns(features: Matrix, bins: Bins, pool: Pool) -> Array:
    """Return (narrow feature, row) bins."""
    columns = np.empty((bins.narrow, features.shape[0]), np.uint8)
    if bins.narrow == 0:
        return columns
    source = Columns(features, bins.columns[: bins.narrow])
    missing_bins = np.diff(bins.offsets) - 1
    edges = np.full((bins.narrow, SLOTS), np.inf)
    for feature in range(bins.narrow):
        edges[feature, : missing_bins[feature]] = bins.edges_of(feature)[:-1]
    heaps = search_tree(edges)
    categorical = np.flatnonzero(bins.categorical[: bins.narrow])

    def assign(rows: slice) -> None:
        values = source.dense(rows)
        _assign_narrow(values, heaps, missing_bins, np.empty(len(values), np.int16), columns, rows.start)
        for feature in categorical:
            column = columns[feature, rows]
            has_no_bin = edges[feature, column] != np.trunc(values[:, feature])
            column[has_no_bin] = missing_bins[feature]

    block_rows = max(_NARROW_BLOCK_MIN_ROWS, _NARROW_BLOCK_CELLS // bins.narrow)
    pool.map(assign, blocks(features.shape[0], block_rows))
    return columns


@helper
def _find_bin(value: float, edges: Array, categorical: bool) -> int:
    """Find the bin of a value among one feature's `edges`. The last is for NaN and unknown categories."""
    if categorical:
        value = np.trunc(value)
    missing_bin = edges.size - 1
    low = 0
    high = missing_bin
    while low < high:
        middle = (low + high) >> 1
        if edges[middle] < value:
            low = middle + 1
        else:
            high = middle
    if edges[low] == value or (edges[low] > value and not categorical):
        return low
    return missing_bin


@kernel
def _assign_listed(
    values: Array, features: Array, offsets: Array, edges: Array, categorical: Array, cells: Array
) -> None:
    for index in range(values.size):
        feature = features[index]
        feature_edges = edges[offsets[feature] : offsets[feature + 1]]
        cells[index] = offsets[feature] + _find_bin(values[index], feature_edges, categorical[feature])


def _global_bins(values: Array, features: Array, bins: Bins) -> Array:
    """Return (cell) numbers among all bins, for `values` (cell) that belong to `features` (cell)."""
    cells = np.empty(len(values), np.uint32)
    values = values.astype(np.float64)
    features = features.astype(np.int64)
    _assign_listed(values, features, bins.offsets, bins.edges, bins.categorical, cells)
    return cells


def _lists(features: Matrix, bins: Bins, pool: Pool) -> tuple[Array, Array]:
    """Return `Binned.starts` and `Binned.cells`."""
    listed_width = len(bins.columns) - bins.narrow
    if listed_width == 0:
        return np.zeros(1, np.int64), np.empty(0, np.uint32)
    wide_source = Columns(features, bins.columns[bins.narrow : bins.dense])
    sparse_source = Columns(features, bins.columns[bins.dense :])
    wide_features = np.arange(bins.narrow, bins.dense)

    def list_rows(rows: slice) -> tuple[Array, Array]:
        wide_values = wide_source.dense(rows)
        stored = sparse_source.sparse(rows)
        cells = _global_bins(wide_values.ravel(), np.tile(wide_features, len(wide_values)), bins)
        sparse_cells = _global_bins(stored.data, stored.indices + bins.dense, bins)
        if len(sparse_cells):
            row_starts = np.repeat(stored.indptr[:-1], len(wide_features))
            cells = np.insert(sparse_cells, row_starts, cells)
        return np.diff(stored.indptr) + len(wide_features), cells

    block_rows = max(_LISTED_BLOCK_MIN_ROWS, _LISTED_BLOCK_CELLS // listed_width)
    sizes = [np.zeros(1, np.int64)]
    lists = [np.empty(0, np.uint32)]
    for block_sizes, block_cells in pool.map(list_rows, blocks(features.shape[0], block_rows)):
        sizes.append(block_sizes)
        lists.append(block_cells)
    return np.concatenate(sizes).cumsum(), np.concatenate(lists)
