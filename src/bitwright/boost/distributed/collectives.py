"""Joins what each rank holds. Every rank gets the same result."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
from scipy import sparse

from bitwright.boost.arrays import Array, starts_of
from bitwright.boost.matrices import Matrix, is_sparse
from bitwright.boost.places import RowPlace
from bitwright.support.cluster import SOLO, Cluster

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


def locate_rows(count: int, known: RowPlace | None, cluster: Cluster) -> RowPlace:
    """Find where this rank's `count` rows stand. Unless that is `known`, they follow the rank before."""
    if known is not None:
        return known
    counts = cluster.allgather(count)
    first = sum(counts[: cluster.rank])
    return RowPlace((range(first, first + count),), total=sum(counts))


def locate_queries(query_starts: Array, rows: RowPlace, cluster: Cluster) -> RowPlace:
    """Find where this rank's queries stand, from their `query_starts` (query + 1) among its `rows`."""
    counts = np.diff(np.searchsorted(query_starts, rows.starts)).tolist()
    own_runs = [(run.start, count) for run, count in zip(rows.runs, counts, strict=True) if count]
    first_queries = {}
    total = 0
    for first_row, count in sorted(join_lists(own_runs, cluster)):
        first_queries[first_row] = total
        total += count
    runs = tuple(range(first_queries[row], first_queries[row] + count) for row, count in own_runs)
    return RowPlace(runs, total)


def sum_integers(number: int, cluster: Cluster) -> int:
    """Add up one Python integer from each rank. It cannot overflow."""
    return sum(cluster.allgather(number))


def sum_counts(counts: Mapping[Key, int], cluster: Cluster) -> Counter[Key]:
    """Add up the ranks' counts, key by key."""
    total: Counter[Key] = Counter()
    for rank_counts in cluster.allgather(counts):
        total.update(rank_counts)
    return total


def any_rank(condition: bool, cluster: Cluster) -> bool:
    """Return whether the condition holds on at least one rank."""
    return any(cluster.allgather(condition))


def ranks_agree(value: Hashable, cluster: Cluster) -> bool:
    """Return whether every rank holds the same value."""
    return len(set(cluster.allgather(value))) == 1


def join_lists(items: Iterable[T], cluster: Cluster) -> list[T]:
    """Return the items of all ranks in one list."""
    return list(chain.from_iterable(cluster.allgather(list(items))))


def join_sets(items: Iterable[Key], cluster: Cluster) -> set[Key]:
    """Return the items that any rank holds."""
    return set(join_lists(items, cluster))


def join_rows(rows: Array, place: RowPlace, cluster: Cluster) -> Array:
    """Return (row, ...): every rank's `rows` (row, ...), in the order of the whole table."""
    own_runs = [
        (run.start, rows[start : start + len(run)])
        for run, start in zip(place.runs, place.starts, strict=False)
    ]
    in_order = sorted(join_lists(own_runs, cluster), key=lambda run: run[0])
    return np.concatenate([run_rows for _, run_rows in in_order])


def join_distinct(values: Array, cluster: Cluster) -> Array:
    """Return (value): the different `values` (value) of all ranks, sorted."""
    # An empty array may have any dtype, which must not change that of the others.
    filled = [part for part in cluster.allgather(values) if len(part)]
    return np.unique(np.concatenate(filled or [values]))


def deal_columns(block: Matrix, cluster: Cluster) -> tuple[int, Matrix]:
    """Give each rank an even share of the columns, with the values of all ranks.

    Each column is sorted by itself before it is sent, so no rank gets another's rows.

    Args:
        block: (row, column) this rank's rows, dense or in CSC form.
        cluster: The ranks.

    Returns:
        The position of this rank's first column, and (value, its columns) in the form of `block`.
    """
    if cluster.size == 1:
        return 0, block
    starts = [block.shape[1] * rank // cluster.size for rank in range(cluster.size + 1)]
    shares = [block[:, start:stop] for start, stop in pairwise(starts)]
    if is_sparse(block):
        received = cluster.exchange([_sorted_cells(share) for share in shares])
        return starts[cluster.rank], sparse.vstack([_stacked(*cells) for cells in received], format="csc")
    pieces = cluster.exchange([np.sort(share.T) for share in shares])
    return starts[cluster.rank], np.concatenate(pieces, axis=1).T


def _sorted_cells(columns: sparse.csc_array) -> tuple[Array, Array]:
    """Return (cell) the stored values, sorted within each column, and (column) how many each has."""
    counts = np.diff(columns.indptr)
    cell_columns = np.repeat(np.arange(len(counts)), counts)
    return columns.data[np.lexsort((columns.data, cell_columns))], counts


def _stacked(values: Array, counts: Array) -> sparse.csc_array:
    """Make a matrix of the result of `_sorted_cells`, with each column's values in its first rows."""
    starts = starts_of(counts)
    rows = np.arange(len(values)) - np.repeat(starts[:-1], counts)
    return sparse.csc_array((values, rows, starts), shape=(counts.max(initial=0), len(counts)))


def warn_once(message: str, cluster: Cluster = SOLO) -> None:
    """Issue a `BitwrightWarning` from the root alone, so that the user sees it once."""
    if cluster.is_root:
        cluster.warn(message)
