"""Adds a tree to the scores of rows that it was not grown on, by replaying its splits on their bins."""

from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.binning.binned import Binned
from bitwright.boost.growing.rows import (
    SCRATCH_SIZE,
    SHARD_ROWS,
    add_leaves,
    entries_without_codes,
    partition,
)
from bitwright.boost.native import kernel
from bitwright.support.threads import Pool


class Splits(NamedTuple):
    """A tree's splits, in the order that they were made. The right child of split n is leaf n + 1."""

    leaf: Array  # (node): the leaf that it divides, whose number the left child keeps
    feature: Array  # (node)
    goes_left: Array  # (node, bin of its feature)


@kernel
def _sort_by_leaf(
    entries: Array, binned: Binned, start: int, splits: Splits, spans: Array, scratch: Array
) -> None:
    spans[0, 0] = 0
    spans[0, 1] = entries.size
    for node in range(splits.leaf.size):
        leaf = splits.leaf[node]
        begin = spans[leaf, 0]
        end = spans[leaf, 1]
        left = partition(
            entries[begin:end], binned, start, splits.feature[node], splits.goes_left[node], scratch
        )
        spans[leaf, 1] = begin + left
        spans[node + 1, 0] = begin + left
        spans[node + 1, 1] = end


def replay_on_entries(
    splits: Splits, values: Array, binned: Binned, entries: Array, start: int, scores: Array
) -> None:
    """Add a tree to the scores of some rows of one shard.

    Args:
        splits: The tree's splits.
        values: (leaf) the tree's values.
        binned: The rank's rows.
        entries: (entry) the rows to add to. They end up sorted by leaf.
        start: The shard's first row.
        scores: (row) those of the rank's rows, which are changed in place.
    """
    spans = np.empty((len(values), 2), np.int64)
    _sort_by_leaf(entries, binned, start, splits, spans, np.empty(SCRATCH_SIZE, np.uint32))
    add_leaves(entries, spans, values, scores[start:])


def replay(splits: Splits, values: Array, binned: Binned, scores: Array, pool: Pool) -> None:
    """Add the tree with these `splits` and `values` (leaf) to the `scores` (row) of all rows of `binned`."""

    def add(rows: slice) -> None:
        entries = entries_without_codes(rows.stop - rows.start)
        replay_on_entries(splits, values, binned, entries, rows.start, scores)

    pool.map(add, blocks(len(scores), SHARD_ROWS))
