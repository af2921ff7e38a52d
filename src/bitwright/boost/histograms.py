"""Packed integer histograms.

A bin is one word, with the gradient sum above the hessian sum, as `GradientStats.pack` lays it out. Rows are
added into narrow words of 16 + 16 bits, which fit the first-level cache. Before those can overflow they are
emptied into wide words of 32 + 32 bits, where feature f's bins run from `offsets[f]` to `offsets[f + 1]`.
"""

from typing import Any

import numpy as np

from bitwright.boost.native import SLOTS, Array, add_row, helper, prefetch
from bitwright.tensor.kernels.jit import inline

LOW = 0xFFFFFFFF
"""The hessian's half of a wide word."""
_AHEAD = 16  # rows to prefetch; chosen by hand, to cover the wait for memory


@inline
def widen(word: Any) -> Any:
    return (np.int64(word) >> 16 << 32) + (word & 0xFFFF)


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
        word = 1 if counting else (np.int64(np.int8(entry >> 8)) << 16) + (entry & 255)
        add_row(narrow, table, base + (entry >> 16) * stride, (width + 3) >> 2, word)
