"""The one pass over float32 data that an observer makes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.tensor.kernels.jit import inline, kernel, kernel_with
from bitwright.tensor.kernels.threads import Work, first_task, next_task, take_seat, vector_kernel

TABLE = 2**16
"""A float32's bin is its top 16 bits: the sign, the exponent and 7 bits of the mantissa."""
TASK = 2**17
_RUN = 1024
_INFINITY = 0x7F80
_SIGN = 0x8000
_MAGNITUDE = 0x7FFFFFFF


@inline
def _tally(
    x: NDArray[np.float32], shift: float, table: NDArray[np.uint32], bins: NDArray[np.uint32]
) -> tuple[np.int32, np.int32, np.uint32, float, float]:
    """Count `x` into `table`, and zeros into the bins of NaN.

    Returns the least and greatest value as ordered integers (see `from_ordered`), one less than the bits of
    the least magnitude above 0, and the sums of `x - shift` and of its square.
    """
    words = x.view(np.int32)
    least, most, nearest = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE - 1), np.uint32(0xFFFFFFFF)
    total = squares = 0.0
    for start in range(0, x.size, _RUN):
        run, values = words[start : start + _RUN], x[start : start + _RUN]
        for i in range(run.size):
            word = run[i]
            magnitude = np.uint32(word & _MAGNITUDE)
            ordered = np.int32(word ^ ((word >> 31) & _MAGNITUDE))
            least, most = min(least, ordered), max(most, ordered)
            nearest = min(nearest, np.uint32(magnitude - np.uint32(1)))
            # Zeros are spread over many bins, since increments of one bin wait for each other.
            spread = np.uint32(_INFINITY + (np.uint32(i) & np.uint32(63)))
            bins[i] = np.uint32(np.uint32(word) >> np.uint32(16)) if magnitude else spread
        for i in range(values.size):
            offset = np.float64(values[i]) - shift
            total += offset
            squares += offset * offset
        for i in range(run.size):
            table[bins[i]] += np.uint32(1)
    return least, most, nearest, total, squares


@vector_kernel(_nrt=True, fastmath={"reassoc", "contract"})
def tally(
    work: Work, x: NDArray[np.float32], tables: NDArray[np.uint32], results: NDArray[np.float64]
) -> None:
    """Each thread counts into its own row of `tables`, and each task fills a row of `results`."""
    table, bins = tables[take_seat(work)], np.empty(_RUN, np.uint32)
    task = first_task(work)
    while task >= 0:
        least, most, nearest, total, squares = _tally(
            x[task * TASK : (task + 1) * TASK], np.float64(x[0]), table, bins
        )
        for column, value in enumerate(
            (np.float64(least), np.float64(most), np.float64(nearest), total, squares)
        ):
            results[task, column] = value
        task = next_task(work)


def from_ordered(ordered: Any) -> float:
    word = int(ordered)
    return float(np.int32(word ^ ((word >> 31) & _MAGNITUDE)).view(np.float32))


@inline
def _take(tables: NDArray[np.uint32], slot: int) -> int:
    count = 0
    for row in range(len(tables)):
        count += tables[row, slot]
        tables[row, slot] = 0
    return count


@kernel
def drain(
    tables: NDArray[np.uint32], first: int, last: int, offset: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Empty the bins of magnitude `first` to `last`, and zero's, into sorted signed keys and counts."""
    room = 2 * max(last - first + 1, 0) + 1
    keys, counts = np.empty(room, np.int32), np.empty(room, np.int64)
    used = 0
    for slot in range(last, first - 1, -1):
        keys[used], counts[used] = -slot - offset, _take(tables, _SIGN + slot)
        used += counts[used] > 0
    keys[used], counts[used] = 0, 0
    for slot in range(_INFINITY, _INFINITY + 64):
        counts[used] += _take(tables, slot)
    used += counts[used] > 0
    for slot in range(first, last + 1):
        keys[used], counts[used] = slot + offset, _take(tables, slot)
        used += counts[used] > 0
    return keys[:used], counts[:used]


@kernel
def add_bins(
    keys_a: NDArray[np.int32], a: NDArray[np.int64], keys_b: NDArray[np.int32], b: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The sum of two histograms with sorted keys."""
    keys, counts = np.empty(a.size + b.size, np.int32), np.empty(a.size + b.size, np.int64)
    i = j = used = 0
    while i < a.size or j < b.size:
        key = keys_a[i] if j == b.size or (i < a.size and keys_a[i] < keys_b[j]) else keys_b[j]
        count = 0
        if i < a.size and keys_a[i] == key:
            count += a[i]
            i += 1
        if j < b.size and keys_b[j] == key:
            count += b[j]
            j += 1
        keys[used], counts[used] = key, count
        used += 1
    return keys[:used], counts[:used]


@kernel_with(fastmath={"reassoc", "contract"})
def squared_error(
    lows: NDArray[np.float64],
    highs: NDArray[np.float64],
    counts: NDArray[np.float64],
    step: float,
    first: float,
    last: float,
) -> float:
    """The squared error of rounding to `step` times `first` to `last`, with even density in a bin."""
    total, per_step = 0.0, 1.0 / step
    for i in range(counts.size):
        a, b = lows[i] * per_step, highs[i] * per_step
        code_a, code_b = min(max(np.rint(a), first), last), min(max(np.rint(b), first), last)
        u, v = a - code_a, b - code_b
        within = (u * u + u * v + v * v) * (1 / 3)
        across = ((code_b - code_a) * (1 / 12) + (v * v * v - u * u * u) * (1 / 3)) / max(b - a, 1e-300)
        total += counts[i] * (within if code_a == code_b else across)
    return total * step * step
