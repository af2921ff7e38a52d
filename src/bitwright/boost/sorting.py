"""Sorting and searching for kernels, which cannot allocate memory."""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.native import helper


@helper
def sort_descending(order: Array, keys: Array) -> None:
    """Sort the indices in `order` in place, by falling `keys[index]` and then by rising index.

    It is Shell's sort, which needs no memory and little compiling.
    """
    gap = 1
    while gap * 9 < order.size:
        gap = gap * 3 + 1
    while gap:
        for start in range(gap, order.size):
            item = order[start]
            place = start
            while place >= gap:
                other = order[place - gap]
                if keys[other] > keys[item] or (keys[other] == keys[item] and other < item):
                    break
                order[place] = other
                place -= gap
            order[place] = item
        gap //= 3


def search_tree(cuts: Array) -> Array:
    """Lay out sorted cuts for `count_below`.

    Args:
        cuts: (..., cut) rising along the last axis, which is padded with infinity to a power of two.

    Returns:
        (..., cut) in the order of a binary heap whose root is element 1. Element 0 holds the last cut.
    """
    size = cuts.shape[-1]
    levels = [np.array([size - 1])]
    for level in range(1, size.bit_length()):
        step = size >> level
        levels.append(np.arange(step - 1, size, 2 * step))
    return np.ascontiguousarray(cuts[..., np.concatenate(levels)])


@helper
def count_below(heap: Array, block: Array, feature: int, counts: Array) -> None:
    """Count, for each row, the cuts that are below its value of one feature.

    No branch depends on the data, and four rows go down the heap together so that their loads overlap.

    Args:
        heap: (cut) from `search_tree`.
        block: (row, feature) values.
        feature: The column of `block` to read.
        counts: (row) receives the result.
    """
    last_row = len(block) - 1
    size = np.uint64(heap.size)
    column = block[:, feature]
    for first_row in range(0, len(block), 4):
        # Unsigned indices spare Numba's test for negative ones.
        row_a = np.uint64(first_row)
        row_b = np.uint64(min(first_row + 1, last_row))
        row_c = np.uint64(min(first_row + 2, last_row))
        row_d = np.uint64(min(first_row + 3, last_row))
        value_a = column[row_a]
        value_b = column[row_b]
        value_c = column[row_c]
        value_d = column[row_d]
        node_a = node_b = node_c = node_d = np.uint64(1)
        level_start = np.uint64(1)
        while level_start < size:
            # The children of node n are 2n and 2n + 1.
            node_a = node_a + node_a + np.uint64(heap[node_a] < value_a)
            node_b = node_b + node_b + np.uint64(heap[node_b] < value_b)
            node_c = node_c + node_c + np.uint64(heap[node_c] < value_c)
            node_d = node_d + node_d + np.uint64(heap[node_d] < value_d)
            level_start += level_start
        counts[row_a] = node_a - size
        counts[row_b] = node_b - size
        counts[row_c] = node_c - size
        counts[row_d] = node_d - size
