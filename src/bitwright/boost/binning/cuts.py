"""Cuts one feature's values into bins of about equal weight."""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.native import helper, kernel
from bitwright.boost.trees import round_down

# A gap under this share of a feature's spread is taken for round-off. Set by hand.
_ROUND_OFF = 2.0**-20
# The spread leaves out one in this many of the distinct values, at each end. Set by hand.
_SPREAD_TRIM = 8


@kernel
def count_distinct(column: Array, zeros: int, values: Array, counts: Array) -> int:
    """Count how often each number occurs. NaN is left out.

    Args:
        column: (cell) sorted float64 values, with any NaN last.
        zeros: How many more cells hold 0, as the absent cells of a sparse column do.
        values: (cell + 1) receives the distinct numbers, in order.
        counts: (cell + 1) receives the count of each.

    Returns:
        The number of distinct values.
    """
    size = 0
    for index in range(column.size + 1):
        value = np.nan  # ends the column, after any zeros that are still to be placed
        if index < column.size:
            value = column[index] + 0.0  # turns -0.0 into 0.0
        if zeros and not value < 0:
            values[size] = 0.0
            counts[size] = zeros
            size += 1
            zeros = 0
        if np.isnan(value):
            break
        if size == 0 or values[size - 1] != value:
            values[size] = value
            counts[size] = 0
            size += 1
        counts[size - 1] += 1
    return size


@helper
def _merge_in_float32(values: Array, counts: Array, rows_per_bin: float) -> int:
    """Merge, in place, the values that are equal in float32, which is how ONNX models get them.

    They stay apart where they would fill a bin and differ by more than round-off, as timestamps may.
    Returns the number of values that are left.
    """
    trimmed = values.size // _SPREAD_TRIM
    noise = (values[-1 - trimmed] - values[trimmed]) * _ROUND_OFF
    if not noise < np.inf:
        noise = 0.0
    size = 0
    start = 0
    while start < values.size:
        stop = start + 1
        rows = counts[start]
        while stop < values.size and np.float32(values[stop]) == np.float32(values[start]):
            rows += counts[stop]
            stop += 1
        if rows > rows_per_bin and values[stop - 1] - values[start] > noise:
            for index in range(start, stop):
                values[size] = values[index]
                counts[size] = counts[index]
                size += 1
        else:
            values[size] = values[start]
            counts[size] = rows
            size += 1
        start = stop
    return size


@kernel
def cut_evenly(values: Array, counts: Array, max_bin: int, min_rows: int, below: Array, above: Array) -> int:
    """Give the distinct values bins of about equal weight. A value as heavy as a bin gets its own.

    Args:
        values: (value) in rising order. They are overwritten.
        counts: (value) the rows with each. They are overwritten.
        max_bin: The most bins.
        min_rows: The fewest rows in a bin.
        below: (bin) receives the last value in each bin, and infinity for the last bin.
        above: (bin) receives the first value in the next bin, and NaN for the last bin.

    Returns:
        The number of bins.
    """
    # These two count what the light values have still to share.
    rows_left = 0
    for count in counts:
        rows_left += count
    bins_left = max_bin
    heavy = rows_left / max_bin
    distinct = _merge_in_float32(values, counts, heavy)
    for count in counts[:distinct]:
        if count >= heavy:
            rows_left -= count
            bins_left -= 1

    bins = 0
    filled = 0
    for index in range(distinct - 1):
        filled += counts[index]
        is_heavy = counts[index] >= heavy
        target = max(min_rows, rows_left / max(bins_left, 1))
        has_bin_for_each_value = distinct - index <= max_bin - bins
        if has_bin_for_each_value or is_heavy:
            is_full = filled >= min_rows
        elif counts[index + 1] >= heavy:
            is_full = filled >= max(min_rows, target / 2)
        else:
            is_full = filled >= target
        if is_full and bins < max_bin - 1:
            below[bins] = values[index]
            above[bins] = values[index + 1]
            bins += 1
            if is_heavy:
                rows_left -= filled - counts[index]
            else:
                rows_left -= filled
                bins_left -= 1
            filled = 0
    below[bins] = np.inf
    above[bins] = np.nan
    return bins + 1


def edges_between(below: Array, above: Array) -> tuple[Array, Array]:
    """Place an edge between each pair of values.

    Where float32 can tell the pair apart, the edge is the last number that rounds down to some float32. Any
    value then goes the same way, whether or not it was rounded to float32 first.

    Args:
        below: (edge) the values that must go left.
        above: (edge) the values that must go right. Where one is NaN, the edge is the value below.

    Returns:
        (edge) the edges, and (edge) whether the pair is equal in float32.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        middle = below / 2 + above / 2
        middle = np.where((below <= middle) & (middle < above), middle, below)

        below_32 = below.astype(np.float32)
        above_32 = above.astype(np.float32)
        infinity = np.float32(np.inf)
        last_left = np.clip(middle.astype(np.float32), below_32, np.nextafter(above_32, -infinity))
        first_right = np.nextafter(last_left, infinity)

        tie = last_left.astype(np.float64) / 2 + first_right.astype(np.float64) / 2
        tie_rounds_down = tie.astype(np.float32) == last_left
        edge = np.where(tie_rounds_down, tie, np.nextafter(tie, -np.inf))
    divides_the_pair = (below <= edge) & (round_down(edge) < above_32)
    return np.where(divides_the_pair, edge, middle), below_32 == above_32
