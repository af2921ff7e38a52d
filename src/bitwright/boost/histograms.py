"""Packed integer histograms.

A bin is one word, with the gradient sum above the hessian sum, as `GradientStats.pack` lays it out. Rows are
added into narrow words of 16 + 16 bits, which fit the first-level cache. Before those can overflow they are
emptied into wide words of 32 + 32 bits, where feature f's bins run from `offsets[f]` to `offsets[f + 1]`.
Listed features go straight into wide words. What outliers have beyond their codes is summed in two more
histograms, a whole word for gradients and another for hessians.
"""

from typing import Any

import numpy as np

from bitwright.boost.binned import Binned
from bitwright.boost.native import SLOTS, Array, add_row, helper, prefetch
from bitwright.tensor.kernels.jit import inline

LOW = 0xFFFFFFFF
"""The hessian's half of a wide word."""
_AHEAD = 16  # rows to prefetch; chosen by hand, to cover the wait for memory


@inline
def widen(word: Any) -> Any:
    return (np.int64(word) >> 16 << 32) + (word & 0xFFFF)


@inline
def _word(entry: Any) -> Any:
    return (np.int64(np.int8(entry >> 8)) << 16) + (entry & 255)


@helper
def flush(narrow: Array, offsets: Array, wide: Array) -> None:
    for feature in range(offsets.size - 1):
        source, target = narrow[feature * SLOTS :], wide[offsets[feature] : offsets[feature + 1]]
        for index in range(target.size):
            target[index] += widen(source[index])
            source[index] = 0
    for padding in range(offsets.size - 1, narrow.size // SLOTS):  # rows are padded with bin 0
        narrow[padding * SLOTS] = 0


@helper
def accumulate(
    entries: Array, begin: int, end: int, table: Array, start: int, width: int, counting: bool, narrow: Array
) -> None:
    """Add a run of a shard's entries. With `counting`, each row adds 1 instead of its codes.

    `table` is (row, feature in the group), and `narrow` is (feature in the group * SLOTS).
    """
    stride, last = table.shape[1], entries.size - 1
    base = start * stride
    for index in range(begin, end):
        coming = base + (np.int64(entries[np.uint64(min(index + _AHEAD, last))]) >> 16) * stride
        prefetch(table, coming)
        prefetch(table, coming + width - 1)
        entry = np.int64(entries[np.uint64(index)])
        word = 1 if counting else _word(entry)
        add_row(narrow, table, base + (entry >> 16) * stride, (width + 3) >> 2, word)


@inline
def _add_list(binned: Any, row: Any, word: Any, wide: Any) -> None:
    cells = binned.cells[binned.starts[row] : binned.starts[row + 1]]
    for index in range(cells.size):
        wide[cells[index]] += word


@helper
def accumulate_lists(entries: Array, binned: Binned, start: int, counting: bool, wide: Array) -> int:
    """Add entries to the listed features' bins. Returns the sum of their words."""
    total = 0
    for index in range(entries.size):
        coming = start + (np.int64(entries[min(index + _AHEAD, entries.size - 1)]) >> 16)
        prefetch(binned.cells, binned.starts[coming])
        entry = np.int64(entries[index])
        word = 1 if counting else widen(_word(entry))
        _add_list(binned, start + (entry >> 16), word, wide)
        total += word
    return total


@helper
def accumulate_excess(
    outliers: Array, excess: Array, table: Array, binned: Binned, start: int, wide: Array
) -> int:
    """Add outliers to every feature's bins. Returns their sum. `table` is (group, row, feature)."""
    total, width, narrow = 0, table.shape[2], len(binned.columns)
    for index in range(outliers.size):
        entry = np.int64(outliers[index])
        row, word = start + (entry >> 16), np.int64(excess[entry & 0xFFFF])
        if word == 0:
            continue
        for group in range(len(table)):
            bins, offsets = table[group, row], binned.offsets[group * width : narrow]
            for feature in range(min(width, offsets.size)):
                wide[np.uint64(offsets[feature] + bins[feature])] += word
        if narrow < binned.zeros.size:
            _add_list(binned, row, word, wide)
        total += int(word)
    return total


@helper
def fill_zeros(binned: Binned, total: int, wide: Array) -> None:
    """Give each sparse feature's bin of 0 whatever its other bins lack of the `total`."""
    for feature in range(binned.dense, binned.zeros.size):
        own, rest = wide[binned.offsets[feature] : binned.offsets[feature + 1]], total
        for index in range(own.size):
            rest -= own[index]
        own[binned.zeros[feature]] += rest
