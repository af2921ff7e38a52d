"""Chooses each feature's bins, from a sample of all ranks' rows."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, blocks, starts_of
from bitwright.boost.binning.cuts import count_distinct, cut_evenly, edges_between
from bitwright.boost.distributed.collectives import deal_columns, join_lists, sum_integers
from bitwright.boost.matrices import Columns, Matrix, is_sparse
from bitwright.boost.native import GROUP_WIDTH, SLOTS
from bitwright.boost.places import RowPlace
from bitwright.boost.random_streams import BIN_SAMPLE_STREAM, sample_rows, stream_key
from bitwright.boost.schema import Schema
from bitwright.boost.settings import Settings
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

MAX_CATEGORY = (1 << 20) - 1
"""The largest code of a category. A split is stored as one bit for each code up to its largest."""
# The sampled cells that a rank holds at once. Set by hand: fewer passes over the rows, against memory.
_CELLS_AT_ONCE = 1 << 21
# The sampled cells that one task copies. Set by hand, to stay in the cache.
_GATHERED_CELLS = 1 << 17
# The codes that are checked at once. Set by hand, to keep temporaries small.
_CODES_AT_ONCE = 1 << 16
# Categories get bins beyond `max_bin` until they hold this share of the rows. As in LightGBM.
_COVERED_SHARE = 0.99
# With a smaller share of cells that are not 0, a list is a feature's cheaper form. Set by hand.
_SPARSE_SHARE = 0.1

# How a feature's binned values are stored, in the order in which the features are kept.
_NARROW = 0
_WIDE = 1
_SPARSE = 2


@dataclass(frozen=True, eq=False)
class Bins:
    """The features that can be split. Each has its bins for values, and then one for missing values.

    The narrow features come first, whose bins fit a byte. Then come the wide ones, which have more bins, and
    last the sparse ones, which are mostly 0.

    Attributes:
        columns: (feature) where it stands in the input.
        offsets: (feature + 1) where its bins start.
        edges: (bin) its largest value, or its category. NaN for the bin of missing values.
        categorical: (feature) whether its values are categories.
        needs_float64: (feature) whether an edge divides values that are equal in float32.
        narrow: The number of narrow features.
        dense: The number of features that are narrow or wide.
    """

    columns: Array
    offsets: Array
    edges: Array
    categorical: Array
    needs_float64: Array
    narrow: int
    dense: int

    def edges_of(self, feature: int) -> Array:
        """Return (bin) one feature's edges, which end with the NaN of its missing values."""
        return self.edges[self.offsets[feature] : self.offsets[feature + 1]]


class _SampledColumn(NamedTuple):
    column: int
    cells: Array  # (cell): its values in every rank's sample. Of a sparse column, only those that are stored


class _ColumnCuts(NamedTuple):
    column: int
    below: Array  # (bin): the last value in each, or its category
    above: Array  # (bin): the first value in the next, or NaN
    categorical: bool
    mostly_zero: bool


def find_bins(
    features: Matrix, place: RowPlace, schema: Schema, settings: Settings, pool: Pool, cluster: Cluster
) -> Bins:
    """Choose the bins. They depend on the values alone, however those are stored or divided among ranks.

    Args:
        features: (row, feature) this rank's training rows.
        place: Where they stand among those of all ranks.
        schema: Says which features are categorical.
        settings: Gives the number of bins, and the size and seed of the sample.
        pool: This rank's threads.
        cluster: The ranks, which all get the same result.

    Raises:
        InputError: If a categorical feature holds a fraction, or a code that is too large.
    """
    if schema.categorical:
        _check_codes(features, schema)
    cuts = _cut_columns(features, place, schema, settings, pool, cluster)
    if not cuts:  # the kernels need a feature, so they get one with a single bin
        cuts = [_ColumnCuts(0, np.array([np.inf]), np.array([np.nan]), categorical=False, mostly_zero=False)]
    return _arrange(cuts)


def _check_codes(features: Matrix, schema: Schema) -> None:
    columns = Columns(features, np.array(schema.categorical, np.int64))
    block_rows = max(1, _CODES_AT_ONCE // len(schema.categorical))
    for rows in blocks(features.shape[0], block_rows):
        codes = columns.dense(rows)
        is_bad = (codes > MAX_CATEGORY) | (codes > np.floor(codes))
        if is_bad.any():
            row, index = np.argwhere(is_bad)[0]
            name = schema.names[schema.categorical[index]]
            raise InputError(
                f"The categorical feature {name!r} holds {codes[row, index]:.10g}. "
                f"Number its categories with whole numbers from 0 to {MAX_CATEGORY:,}."
            )


def _cut_columns(
    features: Matrix, place: RowPlace, schema: Schema, settings: Settings, pool: Pool, cluster: Cluster
) -> list[_ColumnCuts]:
    """Cut every column that can be split. Each rank cuts its share of them, and all get the whole list."""
    key = stream_key(settings.random_state, BIN_SAMPLE_STREAM)
    chosen = sample_rows(key, place, slice(0, features.shape[0]), settings.subsample_for_bin / place.total)
    sample = np.flatnonzero(chosen)
    sample_size = sum_integers(len(sample), cluster)
    rows_in_a_leaf = settings.min_child_samples * sample_size // place.total
    categorical = set(schema.categorical)

    def cut(sampled: _SampledColumn) -> _ColumnCuts | None:
        column, cells = sampled
        not_zero = int(np.count_nonzero(cells))
        if not_zero == 0 or not_zero < rows_in_a_leaf:
            return None
        values, counts, has_missing = _distinct_values(cells, sample_size)
        if len(values) < (1 if has_missing else 2):
            return None
        if column in categorical:
            below = _commonest_categories(values, counts, settings, schema.names[column])
            above = np.full(len(below), np.nan)
        else:
            below, above = _cut_numbers(values, counts, settings)
        if below.size == 0:
            return None
        return _ColumnCuts(
            column, below, above, column in categorical, not_zero < _SPARSE_SHARE * sample_size
        )

    local_cuts: list[_ColumnCuts] = []
    for batch in _sampled_columns(features, sample, sample_size, pool, cluster):
        local_cuts += filter(None, pool.map(cut, batch))
    all_cuts = [_ColumnCuts(*fields) for fields in join_lists(local_cuts, cluster)]
    return sorted(all_cuts, key=lambda cuts: cuts.column)


def _sampled_columns(
    features: Matrix, sample: Array, sample_size: int, pool: Pool, cluster: Cluster
) -> Iterator[list[_SampledColumn]]:
    """Yield this rank's share of the columns in batches, with the cells of every rank's `sample` of rows."""
    if is_sparse(features):
        first, share = deal_columns(features[sample].tocsc(), cluster)
        assert is_sparse(share)
        starts = share.indptr
        filled = np.flatnonzero(np.diff(starts)).tolist()
        yield [
            _SampledColumn(first + index, share.data[starts[index] : starts[index + 1]]) for index in filled
        ]
        return
    columns_per_rank = max(1, _CELLS_AT_ONCE // max(sample_size, 1))
    for batch in blocks(features.shape[1], columns_per_rank * cluster.size):
        first, share = deal_columns(_gather(features[:, batch], sample, pool), cluster)
        yield [_SampledColumn(column, cells) for column, cells in enumerate(share.T, batch.start + first)]


def _gather(columns: Array, sample: Array, pool: Pool) -> Array:
    """Return (sampled row, column) from `columns` (row, column), with each column's cells side by side."""
    gathered = np.empty((len(sample), columns.shape[1]), columns.dtype, order="F")

    def copy(rows: slice) -> None:
        gathered[rows] = columns[sample[rows]]

    pool.map(copy, blocks(len(sample), max(1, _GATHERED_CELLS // columns.shape[1])))
    return gathered


def _distinct_values(cells: Array, sample_size: int) -> tuple[Array, Array, bool]:
    """Return a column's distinct numbers, the count of each, and whether any cell is missing."""
    if cells.dtype != np.float32:  # float32 sorts faster as it is
        cells = cells.astype(np.float64)
    cells = np.sort(cells).astype(np.float64)
    values = np.empty(len(cells) + 1)
    counts = np.empty(len(cells) + 1, np.int64)
    distinct = count_distinct(cells, sample_size - len(cells), values, counts)
    return values[:distinct], counts[:distinct], bool(np.isnan(cells[-1]))


def _cut_numbers(values: Array, counts: Array, settings: Settings) -> tuple[Array, Array]:
    below, above = np.empty((2, min(len(values), settings.max_bin)))
    bins = cut_evenly(values, counts, settings.max_bin, settings.min_data_in_bin, below, above)
    return below[:bins], above[:bins]


def _commonest_categories(values: Array, counts: Array, settings: Settings, name: str) -> Array:
    """Return the codes that get a bin, in rising order. Negative codes count as missing, as in LightGBM."""
    is_category = values >= 0
    values = values[is_category]
    counts = counts[is_category]
    order = np.argsort(-counts, kind="stable")
    counts = counts[order]
    rows_before = counts.cumsum() - counts
    needed = (rows_before < _COVERED_SHARE * counts.sum()) & (counts >= settings.min_data_in_bin)
    limit = max(settings.max_bin, int(needed.sum()))
    if len(values) > limit:
        logging.getLogger(__name__).info("All but %d categories of %r count as missing.", limit, name)
    return np.sort(values[order[:limit]])


def _storage_forms(cuts: list[_ColumnCuts]) -> Array:
    """Return (feature): `_NARROW`, `_WIDE` or `_SPARSE`."""
    is_wide = np.array([len(column.below) >= SLOTS for column in cuts])
    forms = np.where(is_wide, _WIDE, _NARROW)
    mostly_zero = np.array([column.mostly_zero for column in cuts])
    if mostly_zero.sum() > GROUP_WIDTH:
        forms[mostly_zero] = _SPARSE
    return forms


def _arrange(cuts: list[_ColumnCuts]) -> Bins:
    """Sort the features by how they are stored, and lay their bins end to end."""
    forms = _storage_forms(cuts)
    cuts = [cuts[index] for index in np.argsort(forms, kind="stable")]
    offsets = starts_of([len(column.below) + 1 for column in cuts])
    missing_bin = np.array([np.nan])
    below = []
    above = []
    for column in cuts:
        below += [column.below, missing_bin]
        above += [column.above, missing_bin]
    edges, equal_in_float32 = edges_between(np.concatenate(below), np.concatenate(above))
    return Bins(
        columns=np.array([column.column for column in cuts]),
        offsets=offsets,
        edges=edges,
        categorical=np.array([column.categorical for column in cuts]),
        needs_float64=np.logical_or.reduceat(equal_in_float32, offsets[:-1]),
        narrow=int(np.count_nonzero(forms == _NARROW)),
        dense=int(np.count_nonzero(forms != _SPARSE)),
    )
