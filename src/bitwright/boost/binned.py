"""A table with each value replaced by its bin."""

from typing import Any, NamedTuple

import numpy as np

from bitwright.boost.binning import Bins
from bitwright.boost.dataset import blocks
from bitwright.boost.matrices import Columns, Matrix
from bitwright.boost.native import GROUP_WIDTH, SLOTS, Array, count_below, helper, kernel, search_tree
from bitwright.support.threads import Pool

_BLOCK_CELLS, _LISTED_CELLS = 1 << 15, 1 << 21  # chosen by hand: to stay in the cache, and to bound memory


class Binned(NamedTuple):
    """A narrow feature has a byte for each row. The others are listed row by row, by their bins' numbers
    among all bins, in order: first every wide feature, and then the sparse ones that are not 0.
    """

    columns: Array  # (narrow feature, row)
    starts: Array  # (row + 1): where each row's list starts; one element if no feature is listed
    cells: Array
    offsets: Array  # (feature + 1): where each feature's bins start
    zeros: Array  # (feature): which of its bins holds 0
    dense: int  # the number of features that are narrow or wide


@helper
def _locate(value: Any, edges: Array, categorical: Any) -> int:
    """The bin of a value, among one feature's `edges`."""
    value = np.trunc(value) if categorical else value
    low, high = 0, edges.size - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[middle] < value else (low, middle)
    return low if edges[low] == value or (edges[low] > value and not categorical) else edges.size - 1


@kernel
def _assign(values: Array, heaps: Array, sizes: Array, found: Array, columns: Array, start: int) -> None:
    for feature in range(values.shape[1]):
        count_below(heaps[feature], values, feature, found)
        missing, out = sizes[feature], columns[feature, start:]
        for row in range(len(values)):
            out[row] = found[row] if values[row, feature] == values[row, feature] else missing


@kernel
def _number(
    values: Array, features: Array, offsets: Array, edges: Array, categorical: Array, cells: Array
) -> None:
    for index in range(values.size):
        feature = features[index]
        own = edges[offsets[feature] : offsets[feature + 1]]
        cells[index] = offsets[feature] + _locate(values[index], own, categorical[feature])


def _cells(values: Array, features: Array, bins: Bins) -> Array:
    """The bins of these values of these features, as numbers among all bins."""
    cells = np.empty(len(values), np.uint32)
    _number(
        values.astype(np.float64),
        features.astype(np.int64),
        bins.offsets,
        bins.edges,
        bins.categorical,
        cells,
    )
    return cells


def _narrow_columns(features: Matrix, bins: Bins, pool: Pool) -> Array:
    source, sizes = Columns(features, bins.columns[: bins.narrow]), np.diff(bins.offsets) - 1
    columns, edges = (
        np.empty((bins.narrow, features.shape[0]), np.uint8),
        np.full((bins.narrow, SLOTS), np.inf),
    )
    for feature in range(bins.narrow):
        edges[feature, : sizes[feature]] = bins.edges_of(feature)[:-1]
    heaps, categorical = search_tree(edges), np.flatnonzero(bins.categorical[: bins.narrow])

    def assign(rows: slice) -> None:
        values = source.dense(rows)
        _assign(values, heaps, sizes, np.empty(len(values), np.int16), columns, rows.start)
        for feature in categorical:
            found = columns[feature, rows]
            found[edges[feature, found] != np.trunc(values[:, feature])] = sizes[feature]

    if bins.narrow:
        pool.map(assign, blocks(features.shape[0], max(256, _BLOCK_CELLS // bins.narrow)))
    return columns


def _lists(features: Matrix, bins: Bins, pool: Pool) -> tuple[Array, Array]:
    wide, thin = (Columns(features, each) for each in np.split(bins.columns, [bins.narrow, bins.dense])[1:])
    own = np.arange(bins.narrow, bins.dense)

    def listed(rows: slice) -> tuple[Array, Array]:
        values, rest = wide.dense(rows), thin.sparse(rows)
        first = _cells(values.ravel(), np.tile(own, len(values)), bins)
        second = _cells(rest.data, rest.indices + bins.dense, bins)
        cells = np.insert(second, np.repeat(rest.indptr[:-1], len(own)), first) if len(second) else first
        return np.diff(rest.indptr) + len(own), cells

    width = len(bins.columns) - bins.narrow
    parts = pool.map(
        listed, blocks(features.shape[0] if width else 0, max(64, _LISTED_CELLS // max(width, 1)))
    )
    sizes, cells = zip((np.zeros(1, np.int64), np.empty(0, np.uint32)), *parts, strict=True)
    return np.concatenate(sizes).cumsum(), np.concatenate(cells)


def bin_rows(features: Matrix, bins: Bins, pool: Pool) -> Binned:
    """From (row, feature)."""
    every = np.arange(len(bins.columns))
    zeros = _cells(np.zeros(len(every)), every, bins) - bins.offsets[:-1]
    return Binned(
        _narrow_columns(features, bins, pool), *_lists(features, bins, pool), bins.offsets, zeros, bins.dense
    )


def group_rows(columns: Array, pool: Pool) -> Array:
    """From (feature, row) to (group of features, row, feature in the group), which histograms read."""
    width, count = columns.shape
    groups = -(-width // GROUP_WIDTH)
    group_width = max(4, -(-width // (4 * groups or 1)) * 4)
    table = np.zeros((groups, count, group_width), np.uint8)

    def transpose(rows: slice) -> None:
        for group, features in enumerate(blocks(width, group_width)):
            block = columns[features, rows]
            table[group, rows, : len(block)] = block.T

    pool.map(transpose, blocks(count, 1 << 13))
    return table
