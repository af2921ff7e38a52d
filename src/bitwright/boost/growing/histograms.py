"""Packed integer histograms.

A bin is one word, with the gradient sum above the hessian sum, as `GradientStats.pack` lays it out. Rows are
added into narrow words of 16 + 16 bits, which fit the first-level cache. Before those can overflow they are
emptied into wide words of 32 + 32 bits, where feature f's bins run from `offsets[f]` to `offsets[f + 1]`.
Listed features go straight into wide words. What outliers have beyond their codes is summed in two more
histograms, a whole word for gradients and another for hessians.

Throughout, `narrow` is (feature in the group * SLOTS) int32, `wide` is (bin) int64, and `start` is the first
row of the shard that the entries belong to. With `counting`, each row adds 1 instead of its codes.
"""

import numpy as np

from bitwright.boost.arrays import Array, Integer
from bitwright.boost.binning.binned import Binned
from bitwright.boost.gradients import widen
from bitwright.boost.growing.rows import ROW_SHIFT
from bitwright.boost.native import SLOTS, add_row, helper, prefetch
from bitwright.tensor.kernels.jit import inline

HESSIAN_BITS = 0xFFFFFFFF
"""The hessian's half of a wide word."""
# How many rows ahead a histogram prefetches. Set by hand, to cover the wait for memory.
_PREFETCH_AHEAD = 16


@inline
def _narrow_word(entry: np.int64) -> np.int64:
    grad_code = np.int64(np.int8(entry >> 8))
    hess_code = entry & 255
    return (grad_code << 16) + hess_code


@helper
def flush(narrow: Array, offsets: Array, wide: Array) -> None:
    """Empty a group's narrow words into the wide ones. `offsets` is (feature in the group + 1)."""
    for feature in range(offsets.size - 1):
        source = narrow[feature * SLOTS :]
        target = wide[offsets[feature] : offsets[feature + 1]]
        for index in range(target.size):
            target[index] += widen(source[index])
            source[index] = 0
    for padding in range(offsets.size - 1, narrow.size // SLOTS):  # rows are padded with bin 0
        narrow[padding * SLOTS] = 0


@helper
def accumulate_group(
    entries: Array, begin: int, end: int, table: Array, start: int, width: int, counting: bool, narrow: Array
) -> None:
    """Add `entries[begin:end]` to the narrow words of one group of `width` features.

    `table` is (row, feature in the group). The entries after `end` are only prefetched.
    """
    stride = table.shape[1]
    last = entries.size - 1
    shard_offset = start * stride
    quads = (width + 3) >> 2
    for index in range(begin, end):
        coming = np.int64(entries[np.uint64(min(index + _PREFETCH_AHEAD, last))])
        coming_offset = shard_offset + (coming >> ROW_SHIFT) * stride
        prefetch(table, coming_offset)
        prefetch(table, coming_offset + width - 1)
        entry = np.int64(entries[np.uint64(index)])
        word = 1 if counting else _narrow_word(entry)
        add_row(narrow, table, shard_offset + (entry >> ROW_SHIFT) * stride, quads, word)


@inline
def _add_to_list(binned: Binned, row: Integer, word: Integer, wide: Array) -> None:
    cells = binned.cells[binned.starts[row] : binned.starts[row + 1]]
    for index in range(cells.size):
        wide[cells[index]] += word


@helper
def accumulate_lists(entries: Array, binned: Binned, start: int, counting: bool, wide: Array) -> int:
    """Add entries to the listed features' bins, and return the sum of their words."""
    total = 0
    for index in range(entries.size):
        coming = np.int64(entries[min(index + _PREFETCH_AHEAD, entries.size - 1)])
        prefetch(binned.cells, binned.starts[start + (coming >> ROW_SHIFT)])
        entry = np.int64(entries[index])
        word = 1 if counting else widen(_narrow_word(entry))
        _add_to_list(binned, start + (entry >> ROW_SHIFT), word, wide)
        total += int(word)
    return total


@helper
def accumulate_excess(
    outliers: Array, excess: Array, table: Array, binned: Binned, start: int, wide: Array
) -> int:
    """Add the outliers' `excess` (place) to every feature's bins, and return its sum.

    `table` is (group, row, feature in the group).
    """
    group_width = table.shape[2]
    narrow_features = len(binned.columns)
    total = 0
    for index in range(outliers.size):
        entry = np.int64(outliers[index])
        row = start + (entry >> ROW_SHIFT)
        word = np.int64(excess[entry & 0xFFFF])
        if word == 0:
            continue
        for group in range(len(table)):
            bins = table[group, row]
            offsets = binned.offsets[group * group_width : narrow_features]
            for feature in range(min(group_width, offsets.size)):
                wide[np.uint64(offsets[feature] + bins[feature])] += word
        if narrow_features < binned.zero_bins.size:
            _add_to_list(binned, row, word, wide)
        total += int(word)
    return total


@helper
def fill_zero_bins(binned: Binned, total: int, wide: Array) -> None:
    """Give each sparse feature's bin of 0 whatever its other bins lack of the `total`."""
    for feature in range(binned.dense, binned.zero_bins.size):
        words = wide[binned.offsets[feature] : binned.offsets[feature + 1]]
        rest = total
        for index in range(words.size):
            rest -= words[index]
        words[binned.zero_bins[feature]] += rest
