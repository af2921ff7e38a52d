"""Joins what each rank holds. Every rank gets the same result, with the ranks' parts in order of rank."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from bitwright.boost.arrays import Array
from bitwright.boost.matrices import Matrix, is_sparse
from bitwright.support.cluster import SOLO, Cluster
from bitwright.support.errors import BitwrightWarning

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class RowPlace(NamedTuple):
    """Where one rank's rows stand among those of all ranks."""

    first: int  # the global number of this rank's first row
    total: int  # the number of rows on all ranks


def locate_rows(count: int, cluster: Cluster) -> RowPlace:
    """Find where this rank's `count` rows stand, given that they follow those of the rank before."""
    counts = cluster.allgather(count)
    return RowPlace(first=sum(counts[: cluster.rank]), total=sum(counts))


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


def join_rows(rows: Array, cluster: Cluster) -> Array:
    """Return (row, ...): every rank's `rows` (row, ...), one after another."""
    return np.concatenate(cluster.allgather(rows))


def join_distinct(values: Array, cluster: Cluster) -> Array:
    """Return (value): the different `values` (value) of all ranks, sorted."""
    # An empty array may have any dtype, which must not change that of the others.
    filled = [part for part in cluster.allgather(values) if len(part)]
    return np.unique(np.concatenate(filled or [values]))


def deal_columns(block: Matrix, cluster: Cluster) -> tuple[int, Matrix]:
    """Give each rank an even share of the columns, with the rows of all ranks.

    Args:
        block: (row, column) this rank's rows, dense or in CSC form.
        cluster: The ranks.

    Returns:
        The position of this rank's first column, and (all ranks' rows, its columns) in the form of `block`.
    """
    starts = [block.shape[1] * rank // cluster.size for rank in range(cluster.size + 1)]
    pieces = cluster.exchange([block[:, start:stop] for start, stop in pairwise(starts)])
    if is_sparse(block):
        return starts[cluster.rank], sparse.vstack(pieces, format="csc")
    return starts[cluster.rank], np.concatenate(pieces)


def warn_once(message: str, cluster: Cluster = SOLO) -> None:
    """Issue a `BitwrightWarning` on the root alone, so that the user sees it once."""
    if cluster.is_root:
        warnings.warn(message, BitwrightWarning, stacklevel=3)
