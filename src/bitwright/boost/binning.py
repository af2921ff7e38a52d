"""Chooses each feature's bins, from a sample of all ranks' rows."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bitwright.boost.dataset import blocks, place
from bitwright.boost.gradients import random_bits, stream_key
from bitwright.boost.matrices import Columns, Matrix, is_sparse
from bitwright.boost.native import GROUP_WIDTH, SLOTS, Array, helper, kernel
from bitwright.boost.settings import Settings
from bitwright.boost.trees import Schema, round_down
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

MAX_CATEGORY = (1 << 20) - 1
"""The largest code of a category. A split is stored as one bit for each code up to its largest."""
_SAMPLE_STREAM = -1
_CELLS_AT_ONCE = 1 << 21  # chosen by hand: fewer passes over the rows, against the memory of the sample
_COVERED = 0.99  # as in LightGBM: categories get bins beyond `max_bin` until they hold this share of the rows
_ROUND_OFF = 2.0**-20  # chosen by hand: a gap under this share of a feature's spread is taken for noise
_SPARSE = 0.1  # chosen by hand: with a smaller share of cells that are not 0, a list is the cheaper form


@dataclass(frozen=True, eq=False)
class Bins:
    """The features that can be split. Each has its bins for values, and then one for missing values.

    The first `narrow` fit a byte. Those from there to `dense` have more bins, and the rest are mostly 0.
    """

    columns: Array  # (feature): where it stands in the input
    offsets: Array  # (feature + 1): where its bins start
    edges: Array  # (bin): the largest value, or the category; NaN for missing values
    categorical: Array  # (feature)
    fine: Array  # (feature): whether an edge divides values that are equal in float32
    narrow: int
    dense: int

    def edges_of(self, feature: int) -> Array:
        return self.edges[self.offsets[feature] : self.offsets[feature + 1]]


class _Found(NamedTuple):
    column: int
    below: Array  # (bin): the last value in each, or its category
    above: Array  # (bin): the first value in the next
    mostly_zero: bool


@kernel
def draw_rows(key: np.uint64, first_row: int, share: float, chosen: Array) -> None:
    """Choose each row with probability `share`, by its global number alone."""
    for row in range(chosen.size):
        chosen[row] = random_bits(key, first_row + row) < share * 2.0**32


@kernel
def _distinct(column: Array, zeros: int, values: Array, counts: Array) -> int:
    """Count the numbers of a sorted column, and `zeros` more. Returns how many differ."""
    size = 0
    for index in range(column.size + 1):
        value = column[index] + 0.0 if index < column.size else np.nan
        if zeros and not value < 0:
            values[size], counts[size], size, zeros = 0.0, zeros, size + 1, 0
        if value != value:
            break
        if size == 0 or values[size - 1] != value:
            values[size], counts[size], size = value, 0, size + 1
        counts[size - 1] += 1
    return size


@helper
def _merge_in_float32(values: Array, counts: Array, heavy: float) -> int:
    """Make one of the values that are equal in float32, which is how ONNX models get them.

    They stay apart where they would fill a bin and differ by more than round-off, as timestamps may.
    """
    noise = (values[-1 - values.size // 8] - values[values.size // 8]) * _ROUND_OFF
    size = start = 0
    while start < values.size:
        stop, rows = start + 1, counts[start]
        while stop < values.size and np.float32(values[stop]) == np.float32(values[start]):
            stop, rows = stop + 1, rows + counts[stop]
        if rows > heavy and values[stop - 1] - values[start] > (noise if noise < np.inf else 0.0):
            for index in range(start, stop):
                values[size], counts[size], size = values[index], counts[index], size + 1
        else:
            values[size], counts[size], size = values[start], rows, size + 1
        start = stop
    return size


@kernel
def _cut(values: Array, counts: Array, max_bin: int, least: int, ends: Array) -> int:
    """Give the distinct values bins of about equal weight. A value as heavy as a bin gets its own.

    Writes the values on both sides of each cut to `ends` (2, bin), and returns the number of bins.
    """
    total = 0
    for count in counts:
        total += count
    heavy, rows_left, bins_left = total / max_bin, total, max_bin
    distinct = _merge_in_float32(values, counts, heavy)
    for count in counts[:distinct]:
        if count >= heavy:
            rows_left -= count
            bins_left -= 1
    size = filled = 0
    for index in range(distinct - 1):
        filled += counts[index]
        alone = counts[index] >= heavy
        target = max(least, rows_left / max(bins_left, 1))
        if distinct - index <= max_bin - size:
            close = filled >= least
        else:
            close = filled >= target or (alone and filled >= least)
            close = close or (counts[index + 1] >= heavy and filled >= max(least, target / 2))
        if close and size < max_bin - 1:
            ends[0, size], ends[1, size] = values[index], values[index + 1]
            size += 1
            rows_left -= filled - (counts[index] if alone else 0)
            bins_left -= 0 if alone else 1
            filled = 0
    ends[0, size], ends[1, size] = np.inf, np.nan
    return size + 1


def _between(below: Array, above: Array) -> tuple[Array, Array]:
    """An edge for each pair of values, and whether float32 cannot tell the pair apart.

    Where it can, the edge is the last number that rounds down to some float32. Any value then goes the same
    way whether or not it was rounded first.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        middle = below / 2 + above / 2
        middle = np.where((below <= middle) & (middle < above), middle, below)
        low, high, down = below.astype(np.float32), above.astype(np.float32), np.float32(-np.inf)
        last = np.clip(middle.astype(np.float32), low, np.nextafter(high, down))
        tie = last.astype(np.float64) / 2 + np.nextafter(last, -down).astype(np.float64) / 2
        edge = np.where(tie.astype(np.float32) == last, tie, np.nextafter(tie, -np.inf))
    return np.where((below <= edge) & (round_down(edge) < high), edge, middle), low == high


def _check_codes(features: Matrix, schema: Schema) -> None:
    columns = Columns(features, np.array(schema.categorical, np.int64))
    for rows in blocks(features.shape[0], max(1, (1 << 16) // len(schema.categorical))):
        codes = columns.dense(rows)
        for row, index in np.argwhere((codes > MAX_CATEGORY) | (codes > np.floor(codes))):
            raise InputError(
                f"The categorical feature {schema.names[schema.categorical[index]]!r} holds "
                f"{codes[row, index]:.10g}. "
                f"Number its categories with whole numbers from 0 to {MAX_CATEGORY:,}."
            )


def _commonest(values: Array, counts: Array, settings: Settings, name: str) -> Array:
    """Negative codes count as missing, as in LightGBM."""
    values, counts = values[values >= 0], counts[values >= 0]
    order = np.argsort(-counts, kind="stable")
    counts = counts[order]
    needed = (counts.cumsum() - counts < _COVERED * counts.sum()) & (counts >= settings.min_data_in_bin)
    if len(values) > (limit := max(settings.max_bin, int(needed.sum()))):
        logging.getLogger(__name__).info("All but %d categories of %r count as missing.", limit, name)
    return np.sort(values[order[:limit]])


def _own_columns(
    features: Matrix, sample: Array, rows: int, cluster: Cluster
) -> Iterator[list[tuple[int, Array]]]:
    """Deal the columns out to the ranks, each with the cells of every rank's `sample`: `rows` in all.

    Of a sparse column, only the stored cells are given.
    """
    width, thin = features.shape[1], is_sparse(features)
    for batch in blocks(width, width if thin else max(1, _CELLS_AT_ONCE // max(rows, 1)) * cluster.size):
        block = features[sample].tocsc() if thin else features[sample, batch]
        ends = [block.shape[1] * rank // cluster.size for rank in range(cluster.size + 1)]
        pieces = cluster.exchange([block[:, start:stop] for start, stop in pairwise(ends)])
        first = batch.start + ends[cluster.rank]
        if thin:
            own = sparse.vstack(pieces, format="csc")
            starts, filled = own.indptr, np.flatnonzero(np.diff(own.indptr)).tolist()
            yield [(first + at, own.data[starts[at] : starts[at + 1]]) for at in filled]
        else:
            yield list(enumerate(np.concatenate(pieces).T, first))


def _survey(
    features: Matrix, schema: Schema, settings: Settings, pool: Pool, cluster: Cluster
) -> list[_Found]:
    first_row, total = place(features.shape[0], cluster)
    chosen, categorical = np.empty(features.shape[0], np.bool_), set(schema.categorical)
    key = stream_key(settings.random_state, _SAMPLE_STREAM)
    draw_rows(key, first_row, settings.subsample_for_bin / total, chosen)
    sample = np.flatnonzero(chosen)
    rows = place(len(sample), cluster)[1]

    def examine(item: tuple[int, Array]) -> _Found | None:
        column, cells = item
        filled = int(np.count_nonzero(cells))
        if filled == 0 or filled < settings.min_child_samples * rows // total:  # too few for a leaf
            return None
        cells = np.sort(cells if cells.dtype == np.float32 else cells.astype(np.float64)).astype(np.float64)
        values, counts = np.empty(len(cells) + 1), np.empty(len(cells) + 1, np.int64)
        distinct, missing = _distinct(cells, rows - len(cells), values, counts), np.isnan(cells[-1])
        if distinct + missing < 2:
            return None
        values, counts = values[:distinct], counts[:distinct]
        if column in categorical:
            kept = _commonest(values, counts, settings, schema.names[column])
            ends = np.stack([kept, np.full(len(kept), np.nan)])
        else:
            ends = np.empty((2, min(distinct, settings.max_bin)))
            ends = ends[:, : _cut(values, counts, settings.max_bin, settings.min_data_in_bin, ends)]
        return _Found(column, ends[0], ends[1], filled < _SPARSE * rows) if ends.size else None

    batches = _own_columns(features, sample, rows, cluster)
    mine = [found for batch in batches for found in pool.map(examine, batch) if found]
    return sorted((found for rank in cluster.allgather(mine) for found in rank), key=lambda each: each.column)


def find_bins(features: Matrix, schema: Schema, settings: Settings, pool: Pool, cluster: Cluster) -> Bins:
    """Choose bins for `features` (row, feature). They depend on the values, however those are stored."""
    if schema.categorical:
        _check_codes(features, schema)
    found = _survey(features, schema, settings, pool, cluster)
    categorical = np.isin([each.column for each in found], schema.categorical) if found else np.array([False])
    found = found or [_Found(0, np.array([np.inf]), np.array([np.nan]), False)]
    thin = np.array([each.mostly_zero for each in found])
    wide = np.array([len(each.below) >= SLOTS for each in found])
    forms = np.where(thin & (thin.sum() > GROUP_WIDTH), 2, wide)
    order, gap = np.argsort(forms, kind="stable"), np.array([np.nan])
    found = [found[index] for index in order]
    offsets = np.cumsum([0, *(len(each.below) + 1 for each in found)])
    edges, fine = _between(
        np.concatenate([part for each in found for part in (each.below, gap)]),
        np.concatenate([part for each in found for part in (each.above, gap)]),
    )
    return Bins(
        columns=np.array([each.column for each in found]),
        offsets=offsets,
        edges=edges,
        categorical=categorical[order],
        fine=np.logical_or.reduceat(fine, offsets[:-1]),
        narrow=int((forms < 1).sum()),
        dense=int((forms < 2).sum()),
    )
