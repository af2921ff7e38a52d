"""Kernels on the rows of one shard.

A shard is a run of at most 65,536 rows. Its list of entries is kept sorted by leaf. An entry is 32 bits: the
row's number in the shard, then its gradient and hessian codes, which thus travel with the row at no cost.
`spans` is (leaf, begin and end) and `masks` (node, bin). `scratch` has `SCRATCH` entries.
"""

from typing import Any

import numpy as np

from bitwright.boost.binned import Binned
from bitwright.boost.gradients import random_bits
from bitwright.boost.native import Array, helper, kernel, permute_eight, prefetch

SHARD_ROWS = 1 << 16
SCRATCH = SHARD_ROWS + SHARD_ROWS // 4 + 1
"""Room for a shard's entries, and for a byte a row after them."""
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


@kernel
def list_outliers(
    entries: Array, grad: Array, hess: Array, limits: Any, steps: Any, listed: Array, excess: Array
) -> int:
    """List the entries whose codes saturated. Returns their number.

    In place of its codes, each holds its place in `excess` (2, place): the steps that it lacks.
    """
    count, grad_limit, hess_limit = 0, np.float32(limits[0]), np.float32(limits[1])
    for index in range(entries.size):
        row = entries[index] >> np.uint32(16)
        if abs(grad[row]) > grad_limit or hess[row] > hess_limit:
            excess[0, count] = np.rint((grad[row] - min(max(grad[row], -grad_limit), grad_limit)) / steps[0])
            excess[1, count] = np.rint((hess[row] - min(hess[row], hess_limit)) / steps[1])
            listed[count] = np.int64(row) << 16 | count
            count += 1
    return count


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


@helper
def divide(entries: Array, binned: Binned, start: int, feature: int, goes_left: Array, scratch: Array) -> int:
    """`partition` by any feature, for the shard that begins at row `start`."""
    narrow, cells = len(binned.columns), binned.cells
    if feature < narrow:
        return partition(entries, binned.columns[feature, start:], goes_left, scratch)
    sides, starts = scratch[SHARD_ROWS:].view(np.uint8), binned.starts[start:]
    low, high = binned.offsets[feature], binned.offsets[feature + 1]
    for index in range(entries.size):
        row = np.int64(entries[index] >> np.uint32(16))
        at = starts[row] + min(feature, binned.dense) - narrow
        stop = at if feature < binned.dense else starts[row + 1]
        while at < stop:
            middle = (at + stop) >> 1
            at, stop = (middle + 1, stop) if cells[middle] < low else (at, middle)
        listed = at < starts[row + 1] and cells[at] < high
        sides[2 + row] = goes_left[cells[at] - low if listed else binned.zeros[feature]]
    sides[0], sides[1] = 0, 1
    return partition(entries, sides[2:], sides, scratch)


@kernel
def route(
    entries: Array, binned: Binned, start: int, splits: Array, masks: Array, spans: Array, scratch: Array
) -> None:
    """Sort entries by leaf, by replaying a tree's splits: each is a leaf and a feature."""
    spans[0, 0], spans[0, 1] = 0, entries.size
    for node in range(splits.shape[0]):
        leaf, feature = splits[node, 0], splits[node, 1]
        begin, end = spans[leaf, 0], spans[leaf, 1]
        middle = begin + divide(entries[begin:end], binned, start, feature, masks[node], scratch)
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
        value, own = values[leaf], entries[spans[leaf, 0] : spans[leaf, 1]]
        for index in range(own.size):
            scores[own[index] >> np.uint32(16)] += value
