"""Kernels on the rows of one shard.

A shard is a run of at most 65,536 rows. Its list of entries is kept sorted by leaf. An entry is 32 bits: the
row's number in the shard, then its gradient and hessian codes, which thus travel with the row at no cost.
`spans` is (leaf, begin and end), `columns` (feature, row) and `masks` (node, bin).
"""

import numpy as np

from bitwright.boost.gradients import random_bits
from bitwright.boost.native import Array, helper, kernel, permute_eight, prefetch

SHARD_ROWS = 1 << 16
_AHEAD = 64  # entries to prefetch; chosen by hand, to cover the wait for memory

# For each pattern of eight entries' sides: the order that puts the left ones first, and the right ones first.
_SIDES = np.arange(256)[:, None] >> np.arange(8) & 1
_LEFT_FIRST, _RIGHT_FIRST = (np.argsort(key, kind="stable").astype(np.int32) for key in (1 - _SIDES, _SIDES))
_LEFT_COUNT = _SIDES.sum(axis=1)


@kernel
def fill_entries(codes: Array, key: np.uint64, first_row: int, share: float, entries: Array) -> int:
    """List the sampled rows first and the others after them. Returns the number sampled."""
    if share >= 1:
        for row in range(entries.size):
            entries[row] = row << 16 | codes[row]
        return entries.size
    front, back, limit = 0, entries.size - 1, np.uint32(share * 2.0**32)
    for row in range(entries.size):
        entries[front] = entries[back] = row << 16 | codes[row]
        sampled = int(random_bits(key, first_row + row) < limit)
        front += sampled
        back -= 1 - sampled
    return front


@helper
def partition(entries: Array, column: Array, goes_left: Array, scratch: Array) -> int:
    """Move the entries that go left to the front, in order, with no branch. Returns their number."""
    left, whole, sparse = 0, entries.size & ~7, entries.size < SHARD_ROWS // 4
    for start in range(0, whole, 8):
        if sparse and start + _AHEAD + 8 <= entries.size:
            for lane in range(8):
                prefetch(column, np.int64(entries[np.uint64(start + _AHEAD + lane)]) >> 16)
        sides = np.uint64(0)
        for lane in range(8):
            row = entries[np.uint64(start + lane)] >> np.uint32(16)
            sides += np.uint64(goes_left[column[row]]) << np.uint64(lane)
        permute_eight(entries, start, _RIGHT_FIRST, np.int64(sides) * 8, scratch, start - left)
        permute_eight(entries, start, _LEFT_FIRST, np.int64(sides) * 8, entries, left)
        left += _LEFT_COUNT[sides]
    for index in range(whole, entries.size):
        entry = entries[index]
        entries[left] = scratch[index - left] = entry
        left += goes_left[column[entry >> np.uint32(16)]]
    right = entries[left:]
    for index in range(right.size):
        right[index] = scratch[index]
    return left


@kernel
def route(
    entries: Array, columns: Array, start: int, splits: Array, masks: Array, spans: Array, scratch: Array
) -> None:
    """Sort entries by leaf, by replaying a tree's splits: each is a leaf and a feature."""
    spans[0, 0], spans[0, 1] = 0, entries.size
    for node in range(splits.shape[0]):
        leaf, feature = splits[node, 0], splits[node, 1]
        begin, end = spans[leaf, 0], spans[leaf, 1]
        middle = begin + partition(entries[begin:end], columns[feature, start:], masks[node], scratch)
        spans[leaf, 1], spans[node + 1, 0], spans[node + 1, 1] = middle, middle, end


@kernel
def sum_leaves(entries: Array, spans: Array, grad: Array, hess: Array, units: Array, sums: Array) -> None:
    """Each leaf's unrounded gradients and hessians, summed in fixed point into (leaf, 2)."""
    grad_unit, hess_unit = units[0], units[1]
    for leaf in range(sums.shape[0]):
        grad_sum = hess_sum = np.int64(0)
        own = entries[spans[leaf, 0] : spans[leaf, 1]]
        for index in range(own.size):
            row = own[index] >> np.uint32(16)
            grad_sum += np.int64(grad[row] * grad_unit)
            hess_sum += np.int64(hess[row] * hess_unit)
        sums[leaf, 0], sums[leaf, 1] = grad_sum, hess_sum


@kernel
def add_leaves(entries: Array, spans: Array, values: Array, scores: Array) -> None:
    for leaf in range(values.size):
        value, own = np.float32(values[leaf]), entries[spans[leaf, 0] : spans[leaf, 1]]
        for index in range(own.size):
            scores[own[index] >> np.uint32(16)] += value
