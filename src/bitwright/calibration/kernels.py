"""The compiled loops behind an observer: one pass over float32 data, and sums over histograms.

A float32's bin is its top 16 bits: the sign, the exponent and 7 bits of the mantissa. The bins of NaN, which
sound data leaves empty, count the zeros.
"""

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.jit import inline, kernel, kernel_with
from bitwright.tensor.kernels.threads import Work, claim_thread_index, first_task, next_task, vector_kernel

Keys = NDArray[np.int32]
Counts = NDArray[np.int64]

TABLE_BINS = 2**16
BIN_SHIFT = 16
"""From the bits of a float32 to its bin."""
MAGNITUDE_BITS = 0x7FFFFFFF
TASK_VALUES = 2**17
"""The values that a thread takes at a time. Set by hand."""
TASK_RESULTS = 5
"""The numbers that each task gives: see `tally`."""

# The values that are binned before they are counted, so that binning can use vector instructions.
_RUN_VALUES = 1024
_FIRST_NEGATIVE_BIN = 0x8000
_FIRST_ZERO_BIN = 0x7F80
# Zeros are spread over many bins, since increments of one bin wait for each other. It is a power of two.
_ZERO_BINS = 64
_TINY = 1e-300  # keeps a bin of no width from a division by zero


@inline
def _tally_task(
    values: NDArray[np.float32], shift: float, table: NDArray[np.uint32], bins: NDArray[np.uint32]
) -> tuple[np.int32, np.int32, np.uint32, float, float]:
    """Count `values` into `table`, with `bins` as working room, and return a row of `tally`'s results."""
    words = values.view(np.int32)
    least = np.int32(MAGNITUDE_BITS)
    greatest = np.int32(-MAGNITUDE_BITS - 1)
    nearest_zero = np.uint32(0xFFFFFFFF)
    total = 0.0
    squares = 0.0
    for start in range(0, values.size, _RUN_VALUES):
        run_words = words[start : start + _RUN_VALUES]
        run_values = values[start : start + _RUN_VALUES]
        for i in range(run_words.size):
            word = run_words[i]
            magnitude = np.uint32(word & MAGNITUDE_BITS)
            ordered = np.int32(word ^ ((word >> 31) & MAGNITUDE_BITS))
            least = min(least, ordered)
            greatest = max(greatest, ordered)
            # Subtracting 1 wraps zero round to the largest number, and so leaves it out.
            nearest_zero = min(nearest_zero, np.uint32(magnitude - np.uint32(1)))
            zero_bin = np.uint32(_FIRST_ZERO_BIN + (np.uint32(i) & np.uint32(_ZERO_BINS - 1)))
            value_bin = np.uint32(np.uint32(word) >> np.uint32(BIN_SHIFT))
            bins[i] = value_bin if magnitude else zero_bin
        for i in range(run_values.size):
            offset = np.float64(run_values[i]) - shift
            total += offset
            squares += offset * offset
        for i in range(run_words.size):
            table[bins[i]] += np.uint32(1)
    return least, greatest, nearest_zero, total, squares


@vector_kernel(_nrt=True, fastmath={"reassoc", "contract"})
def tally(
    work: Work, values: NDArray[np.float32], tables: NDArray[np.uint32], results: NDArray[np.float64]
) -> None:
    """Count values into their bins, and gather their extremes and sums, on several threads.

    Args:
        work: The tasks, which the threads share.
        values: [count].
        tables: [threads, TABLE_BINS]. Each thread counts into its own row.
        results: [tasks, TASK_RESULTS]. Each task fills a row with its least and its greatest value as ordered
            integers (see `from_ordered`), one less than the bits of its least magnitude above 0, and the sums
            of `value - values[0]` and of its square.
    """
    table = tables[claim_thread_index(work)]
    bins = np.empty(_RUN_VALUES, np.uint32)
    task = first_task(work)
    while task >= 0:
        task_values = values[task * TASK_VALUES : (task + 1) * TASK_VALUES]
        shift = np.float64(values[0])
        least, greatest, nearest_zero, total, squares = _tally_task(task_values, shift, table, bins)
        results[task, 0] = least
        results[task, 1] = greatest
        results[task, 2] = nearest_zero
        results[task, 3] = total
        results[task, 4] = squares
        task = next_task(work)


def from_ordered(ordered: float) -> float:
    """Return the float32 that an ordered integer stands for.

    That integer is the float's bits, with the magnitude's flipped if it is negative. It sorts as floats do.
    """
    word = int(ordered)
    return float(np.int32(word ^ ((word >> 31) & MAGNITUDE_BITS)).view(np.float32))


@inline
def _empty_bin(tables: NDArray[np.uint32], bin_number: int) -> int:
    """Set one bin to 0 in every thread's table, and return what they held together."""
    count = 0
    for thread in range(len(tables)):
        count += tables[thread, bin_number]
        tables[thread, bin_number] = 0
    return count


@inline
def _append_unless_empty(keys: Keys, counts: Counts, used: int, key: int, count: int) -> int:
    """Write a bin after the `used` ones, and return their new number. An empty bin is not counted."""
    keys[used] = key
    counts[used] = count
    return used + 1 if count > 0 else used


@kernel
def drain(tables: NDArray[np.uint32], first: int, last: int, key_offset: int) -> tuple[Keys, Counts]:
    """Move the counts out of `tally`'s tables, which are left empty.

    Args:
        tables: [threads, TABLE_BINS].
        first: The bin of the least magnitude above 0.
        last: The bin of the greatest magnitude.
        key_offset: What is added to a positive value's bin to give its key.

    Returns:
        The ascending signed keys of the occupied bins, and their counts, both [bins]. Zero has the key 0.
    """
    capacity = 2 * max(last - first + 1, 0) + 1
    keys = np.empty(capacity, np.int32)
    counts = np.empty(capacity, np.int64)
    used = 0
    for bin_number in range(last, first - 1, -1):
        count = _empty_bin(tables, _FIRST_NEGATIVE_BIN + bin_number)
        used = _append_unless_empty(keys, counts, used, -bin_number - key_offset, count)
    zeros = 0
    for bin_number in range(_FIRST_ZERO_BIN, _FIRST_ZERO_BIN + _ZERO_BINS):
        zeros += _empty_bin(tables, bin_number)
    used = _append_unless_empty(keys, counts, used, 0, zeros)
    for bin_number in range(first, last + 1):
        count = _empty_bin(tables, bin_number)
        used = _append_unless_empty(keys, counts, used, bin_number + key_offset, count)
    return keys[:used], counts[:used]


@kernel
def add_bins(
    left_keys: Keys, left_counts: Counts, right_keys: Keys, right_counts: Counts
) -> tuple[Keys, Counts]:
    """Add two histograms. Each, like the sum, is ascending keys and their counts, both [bins]."""
    capacity = left_counts.size + right_counts.size
    keys = np.empty(capacity, np.int32)
    counts = np.empty(capacity, np.int64)
    left = 0
    right = 0
    used = 0
    while left < left_counts.size or right < right_counts.size:
        if right == right_counts.size or (left < left_counts.size and left_keys[left] < right_keys[right]):
            key = left_keys[left]
        else:
            key = right_keys[right]
        count = 0
        if left < left_counts.size and left_keys[left] == key:
            count += left_counts[left]
            left += 1
        if right < right_counts.size and right_keys[right] == key:
            count += right_counts[right]
            right += 1
        keys[used] = key
        counts[used] = count
        used += 1
    return keys[:used], counts[:used]


@kernel_with(fastmath={"reassoc", "contract"})
def squared_error(
    lows: NDArray[np.float64],
    highs: NDArray[np.float64],
    counts: NDArray[np.float64],
    step: float,
    first_code: float,
    last_code: float,
) -> float:
    """Sum the squared error of rounding and clipping a histogram's values, spread evenly in each bin.

    Args:
        lows: [bins]: each bin's least value.
        highs: [bins]: its greatest value.
        counts: [bins]: the values in it.
        step: Values are rounded to multiples of this.
        first_code: The least multiple.
        last_code: The greatest multiple.
    """
    total = 0.0
    per_step = 1.0 / step
    for i in range(counts.size):
        low = lows[i] * per_step
        high = highs[i] * per_step
        low_code = min(max(np.rint(low), first_code), last_code)
        high_code = min(max(np.rint(high), first_code), last_code)
        low_error = low - low_code
        high_error = high - high_code
        # The mean squared error is its integral over the bin's width. Each whole step adds 1/12 to that.
        within_one_code = (low_error * low_error + low_error * high_error + high_error * high_error) * (1 / 3)
        whole_steps = (high_code - low_code) * (1 / 12)
        ends = (high_error * high_error * high_error - low_error * low_error * low_error) * (1 / 3)
        across_codes = (whole_steps + ends) / max(high - low, _TINY)
        mean_error = within_one_code if low_code == high_code else across_codes
        total += counts[i] * mean_error
    return total * step * step
