"""From feature values to one byte each."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bitwright.boost.dataset import blocks, place
from bitwright.boost.gradients import random_bits, stream_key
from bitwright.boost.native import GROUP_WIDTH, SLOTS, Array, count_below, kernel, search_tree
from bitwright.boost.settings import Settings
from bitwright.cluster import Cluster
from bitwright.errors import InputError
from bitwright.threads import Pool

MAX_CATEGORY = (1 << 20) - 1
"""The largest code of a category. A split is stored as one bit for each code up to its largest."""
_SAMPLE_STREAM = -1
_COLUMNS_AT_ONCE = 8  # chosen by hand: fewer passes over the rows, against the memory of the sample


@dataclass(frozen=True, eq=False)
class Bins:
    """Feature f has `sizes[f]` bins for values, and then one for missing values."""

    edges: Array  # (feature, SLOTS): a bin's largest value, or its category; padded with infinity
    sizes: Array  # (feature)
    categorical: Array  # (feature)


@kernel
def draw_rows(key: np.uint64, first_row: int, share: float, chosen: Array) -> None:
    """Choose each row with probability `share`, by its global number alone."""
    for row in range(chosen.size):
        chosen[row] = random_bits(key, first_row + row) < share * 2.0**32


@kernel
def _cut(values: Array, counts: Array, max_bin: int, least: int, edges: Array) -> int:
    """Give the distinct values bins of about equal weight. A value as heavy as a bin gets its own."""
    total = 0
    for count in counts:
        total += count
    heavy, rows_left, bins_left = total / max_bin, total, max_bin
    for count in counts:
        if count >= heavy:
            rows_left -= count
            bins_left -= 1
    size = filled = 0
    for index in range(values.size - 1):
        filled += counts[index]
        alone = counts[index] >= heavy
        target = max(least, rows_left / max(bins_left, 1))
        if values.size - index <= max_bin - size:
            close = filled >= least
        else:
            close = filled >= target or (alone and filled >= least)
            close = close or (counts[index + 1] >= heavy and filled >= max(least, target / 2))
        if close and size < max_bin - 1:
            middle = values[index] / 2 + values[index + 1] / 2
            edges[size] = middle if values[index] <= middle < values[index + 1] else values[index]
            size += 1
            rows_left -= filled - (counts[index] if alone else 0)
            bins_left -= 0 if alone else 1
            filled = 0
    return size + 1


def _distinct(column: Array, cluster: Cluster) -> tuple[Array, Array]:
    column = np.sort(column)
    column = column[: np.searchsorted(column, np.float32("nan"))]
    starts = np.flatnonzero(np.concatenate([[column.size > 0], column[1:] != column[:-1]]))
    values, counts = column[starts].astype(np.float64) + 0.0, np.diff(starts, append=column.size)
    if cluster.size == 1:
        return values, counts
    every_values, every_counts = map(np.concatenate, zip(*cluster.allgather((values, counts)), strict=True))
    values, inverse = np.unique(every_values, return_inverse=True)
    return values, np.bincount(inverse, every_counts, values.size).astype(np.int64)


def _check_codes(column: Array, name: str) -> None:
    for rows in blocks(len(column)):
        codes = column[rows].astype(np.float64)
        if (wrong := codes[(codes > MAX_CATEGORY) | (codes > np.floor(codes))]).size:
            raise InputError(
                f"The categorical feature {name!r} holds {wrong[0]:.10g}. "
                f"Number its categories with whole numbers from 0 to {MAX_CATEGORY:,}."
            )


def _commonest(values: Array, counts: Array, limit: int, name: str) -> Array:
    """Negative codes count as missing, as in LightGBM."""
    values, counts = values[values >= 0], counts[values >= 0]
    if len(values) > limit:
        logging.getLogger(__name__).info("All but %d categories of %r count as missing.", limit, name)
    return np.sort(values[np.argsort(-counts, kind="stable")[:limit]])


def find_bins(
    features: Array,
    names: tuple[str, ...],
    categorical: Collection[int],
    settings: Settings,
    cluster: Cluster,
) -> Bins:
    """Choose bins from a sample of all ranks' (row, feature). They exchange a column's counts at a time."""
    count, width = features.shape
    first_row, total = place(count, cluster)
    chosen = np.empty(count, np.bool_)
    share = settings.subsample_for_bin / total
    draw_rows(stream_key(settings.random_state, _SAMPLE_STREAM), first_row, share, chosen)
    sample = np.flatnonzero(chosen)
    edges, sizes = np.full((width, SLOTS), np.inf), np.zeros(width, np.int64)
    kind = np.float32 if features.dtype == np.float32 else np.float64
    for group in blocks(width, _COLUMNS_AT_ONCE):
        for feature, column in enumerate(features[sample, group].T, group.start):
            values, counts = _distinct(column.astype(kind), cluster)
            if feature in categorical:
                _check_codes(features[:, feature], names[feature])
                kept = _commonest(values, counts, settings.max_bin, names[feature])
                edges[feature, : kept.size], sizes[feature] = kept, kept.size
            else:
                sizes[feature] = _cut(
                    values, counts, settings.max_bin, settings.min_data_in_bin, edges[feature]
                )
    return Bins(edges, sizes, np.isin(np.arange(width), list(categorical)))


@kernel
def _assign(values: Array, heaps: Array, sizes: Array, found: Array, columns: Array, start: int) -> None:
    for feature in range(values.shape[1]):
        count_below(heaps[feature], values, feature, found)
        missing, out = sizes[feature], columns[feature, start:]
        for row in range(len(values)):
            out[row] = found[row] if values[row, feature] == values[row, feature] else missing


def float_block(features: Array, rows: slice) -> Array:
    """Some rows in the one form that the kernels are compiled for."""
    return np.require(features[rows], np.float64, ["C", "W", "A", "E"])


def bin_columns(features: Array, bins: Bins, pool: Pool) -> Array:
    """From (row, feature) to the binned table as (feature, row), from which rows are partitioned."""
    count, width = features.shape
    columns = np.empty((width, count), np.uint8)
    heaps = search_tree(bins.edges)

    def assign(rows: slice) -> None:
        values = float_block(features, rows)
        _assign(values, heaps, bins.sizes, np.empty(len(values), np.int16), columns, rows.start)
        for feature in np.flatnonzero(bins.categorical):
            found = columns[feature, rows]
            found[bins.edges[feature, found] != np.trunc(values[:, feature])] = bins.sizes[feature]

    pool.map(assign, blocks(count, max(256, (1 << 15) // width)))
    return columns


def group_rows(columns: Array, pool: Pool) -> Array:
    """The same table as (group of features, row, feature in the group), from which histograms are built."""
    width, count = columns.shape
    groups = -(-width // GROUP_WIDTH)
    group_width = -(-width // (4 * groups)) * 4
    table = np.zeros((groups, count, group_width), np.uint8)

    def transpose(rows: slice) -> None:
        for group, features in enumerate(blocks(width, group_width)):
            block = columns[features, rows]
            table[group, rows, : len(block)] = block.T

    pool.map(transpose, blocks(count, 1 << 13))
    return table
