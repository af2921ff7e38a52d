"""Kernels on the rows of one shard.

A shard is a run of at most 65,536 rows. Its list of entries is kept sorted by leaf. An entry is 32 bits: the
row's number in the shard in the upper half, and its gradient and hessian codes in the lower half. The codes
thus travel with the row at no cost.

Throughout, `entries` is (entry) uint32, `spans` is (leaf, begin and end) among the entries, `start` is the
shard's first row, and `scratch` is (`SCRATCH_SIZE`) uint32.
"""

from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, ceil_divide
from bitwright.boost.binning.binned import Binned
from bitwright.boost.native import helper, kernel, permute_eight, prefetch

ROW_SHIFT = 16
"""The bits of an entry that lie below the row's number."""
SHARD_ROWS = 1 << 16
SCRATCH_SIZE = SHARD_ROWS + SHARD_ROWS // 4 + 1
"""Room for a shard's entries, and for a byte a row after them."""

# Fewer rows than this do not repay a thread of their own. Set by hand.
_MIN_ROWS_PER_THREAD = 2048
# How many entries ahead a partition prefetches. Set by hand, to cover the wait for memory.
_PREFETCH_AHEAD = 64
# A leaf with fewer of a shard's rows is scattered enough to need prefetching. Set by hand.
_SCATTERED_ROWS = SHARD_ROWS // 4

# Eight entries' sides make a byte, with 1 for left. For each such byte, these give the order that puts the
# left entries first, the order that puts the right ones first, and the number that go left.
_SIDES = (np.arange(256)[:, None] >> np.arange(8)) & 1
_LEFT_FIRST = np.argsort(1 - _SIDES, kind="stable").astype(np.int32)
_RIGHT_FIRST = np.argsort(_SIDES, kind="stable").astype(np.int32)
_LEFT_COUNT = _SIDES.sum(axis=1)


class SortedShard(NamedTuple):
    """A shard whose entries are sorted by leaf."""

    rows: slice
    entries: Array  # (entry)
    spans: Array  # (leaf, begin and end)


def shard_size(count: int, threads: int, most_rows: int = SHARD_ROWS) -> int:
    """Return the number of rows in a shard, such that `count` rows give every thread as many shards."""
    shards = ceil_divide(count, most_rows)
    if count >= _MIN_ROWS_PER_THREAD * threads:
        shards = ceil_divide(shards, threads) * threads
    return max(1, ceil_divide(count, max(shards, 1)))


def entries_without_codes(count: int) -> Array:
    """Return (entry) for the first `count` rows of a shard, in order."""
    return np.arange(count, dtype=np.uint32) << ROW_SHIFT


@kernel
def fill_entries(codes: Array, is_sampled: Array, entries: Array) -> int:
    """List the sampled rows first, and the others after them.

    Args:
        codes: (row) uint16, from `round_rows`.
        is_sampled: (row) booleans. If it is empty, every row is sampled.
        entries: (row) receives the entries.

    Returns:
        The number of sampled rows.
    """
    if is_sampled.size == 0:
        for row in range(entries.size):
            entries[row] = (row << ROW_SHIFT) | codes[row]
        return entries.size
    front = 0
    back = entries.size - 1
    for row in range(entries.size):
        # To avoid a branch, the entry is written at both ends, and only one end moves on.
        entry = (row << ROW_SHIFT) | codes[row]
        entries[front] = entry
        entries[back] = entry
        sampled = int(is_sampled[row])
        front += sampled
        back -= 1 - sampled
    return front


@kernel
def list_outliers(
    entries: Array,
    grad: Array,
    hess: Array,
    limits: tuple[float, float],
    scales: tuple[float, float],
    outliers: Array,
    excess: Array,
) -> int:
    """List the entries whose codes saturated.

    Args:
        entries: The sampled rows.
        grad: (row) float32.
        hess: (row) float32.
        limits: The values of the largest gradient code, and of the largest hessian code.
        scales: The values of one step of each.
        outliers: (entry) receives entries that hold a place in `excess` instead of codes.
        excess: (gradient or hessian, place) receives the steps that each outlier's codes lack.

    Returns:
        The number of outliers.
    """
    grad_limit = np.float32(limits[0])
    hess_limit = np.float32(limits[1])
    count = 0
    for index in range(entries.size):
        row = entries[index] >> np.uint32(ROW_SHIFT)
        if abs(grad[row]) > grad_limit or hess[row] > hess_limit:
            clipped_grad = min(max(grad[row], -grad_limit), grad_limit)
            clipped_hess = min(hess[row], hess_limit)
            excess[0, count] = np.rint((grad[row] - clipped_grad) / scales[0])
            excess[1, count] = np.rint((hess[row] - clipped_hess) / scales[1])
            outliers[count] = (np.int64(row) << ROW_SHIFT) | count
            count += 1
    return count


@helper
def _partition_by_column(entries: Array, column: Array, goes_left: Array, scratch: Array) -> int:
    """Do `partition` by a `column` (row) of byte-sized bins, eight entries at a time and with no branch."""
    # The left entries are packed in place, and the right ones wait in `scratch`.
    left = 0
    whole_eights = entries.size & ~7
    is_scattered = entries.size < _SCATTERED_ROWS
    for first in range(0, whole_eights, 8):
        if is_scattered and first + _PREFETCH_AHEAD + 8 <= entries.size:
            for lane in range(8):
                coming = entries[np.uint64(first + _PREFETCH_AHEAD + lane)]
                prefetch(column, np.int64(coming) >> ROW_SHIFT)
        sides = np.uint64(0)
        for lane in range(8):
            row = entries[np.uint64(first + lane)] >> np.uint32(ROW_SHIFT)
            sides += np.uint64(goes_left[column[row]]) << np.uint64(lane)
        order = np.int64(sides) * 8
        permute_eight(entries, first, _RIGHT_FIRST, order, scratch, first - left)
        permute_eight(entries, first, _LEFT_FIRST, order, entries, left)
        left += _LEFT_COUNT[sides]
    for index in range(whole_eights, entries.size):
        entry = entries[index]
        entries[left] = entry
        scratch[index - left] = entry
        left += goes_left[column[entry >> np.uint32(ROW_SHIFT)]]
    right_entries = entries[left:]
    for index in range(right_entries.size):
        right_entries[index] = scratch[index]
    return left


@helper
def partition(
    entries: Array, binned: Binned, start: int, feature: int, goes_left: Array, scratch: Array
) -> int:
    """Move the entries that go left to the front. Each side keeps its order.

    Args:
        entries: Those of one leaf.
        binned: The rank's rows.
        start: The shard's first row.
        feature: The feature that is tested.
        goes_left: (bin of the feature) uint8, with 1 for left and 0 for right.
        scratch: Working memory.

    Returns:
        The number of entries that go left.
    """
    narrow = len(binned.columns)
    if feature < narrow:
        return _partition_by_column(entries, binned.columns[feature, start:], goes_left, scratch)

    # A listed feature has no column, so one is made of each row's side. Its two bins' `goes_left` come first.
    sides = scratch[SHARD_ROWS:].view(np.uint8)
    cells = binned.cells
    list_starts = binned.starts[start:]
    first_bin = binned.offsets[feature]
    end_bin = binned.offsets[feature + 1]
    for index in range(entries.size):
        row = np.int64(entries[index] >> np.uint32(ROW_SHIFT))
        # A wide feature has a fixed place in the row's list. A sparse one is searched for, after those.
        low = list_starts[row] + min(feature, binned.dense) - narrow
        high = low if feature < binned.dense else list_starts[row + 1]
        while low < high:
            middle = (low + high) >> 1
            if cells[middle] < first_bin:
                low = middle + 1
            else:
                high = middle
        is_listed = low < list_starts[row + 1] and cells[low] < end_bin
        row_bin = cells[low] - first_bin if is_listed else binned.zero_bins[feature]
        sides[2 + row] = goes_left[row_bin]
    sides[0] = 0
    sides[1] = 1
    return _partition_by_column(entries, sides[2:], sides, scratch)


@kernel
def sum_leaves(entries: Array, spans: Array, grad: Array, hess: Array, units: Array, sums: Array) -> None:
    """Sum each leaf's unrounded gradients and hessians in fixed point.

    Args:
        entries: Sorted by leaf.
        spans: Each leaf's entries.
        grad: (row) float32.
        hess: (row) float32.
        units: (gradient or hessian) the factor that turns a value into an integer.
        sums: (leaf, gradient or hessian) int64, which receives the result.
    """
    grad_unit = units[0]
    hess_unit = units[1]
    for leaf in range(sums.shape[0]):
        grad_sum = np.int64(0)
        hess_sum = np.int64(0)
        leaf_entries = entries[spans[leaf, 0] : spans[leaf, 1]]
        for index in range(leaf_entries.size):
            row = leaf_entries[index] >> np.uint32(ROW_SHIFT)
            grad_sum += np.int64(grad[row] * grad_unit)
            hess_sum += np.int64(hess[row] * hess_unit)
        sums[leaf, 0] = grad_sum
        sums[leaf, 1] = hess_sum


@kernel
def add_leaves(entries: Array, spans: Array, values: Array, scores: Array) -> None:
    """Add each of `values` (leaf) to the `scores` (row in the shard) of that leaf's entries."""
    for leaf in range(values.size):
        value = values[leaf]
        leaf_entries = entries[spans[leaf, 0] : spans[leaf, 1]]
        for index in range(leaf_entries.size):
            scores[leaf_entries[index] >> np.uint32(ROW_SHIFT)] += value
