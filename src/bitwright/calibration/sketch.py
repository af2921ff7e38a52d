"""A summary of a stream of values, of bounded size, that adds up exactly.

Bins are fixed in advance, 128 to each power of two, so counts never depend on how the data was split, and a
bin's middle is within 0.4% of every value in it, at any magnitude. Only occupied bins are kept. Each has a
key, whose sign is that of its values and whose size grows with their magnitude. Key 0 is the value 0.
"""

import math
import threading
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration import kernels
from bitwright.calibration.kernels import Counts, Keys
from bitwright.records import Array
from bitwright.tensor.kernels.threads import run, threads_for

_BINS_PER_OCTAVE = 128
_EXPONENT_BIAS = 1074  # makes the key of float64's least subnormal positive
LARGEST_KEY = (1024 + _EXPONENT_BIAS + 1) * _BINS_PER_OCTAVE - 1
_FLOAT32_KEY_OFFSET = (_EXPONENT_BIAS - 126) * _BINS_PER_OCTAVE  # from a float32's top 16 bits to its key
_LEADING_BITS = -(2**45)  # of a float64: the sign, the exponent and 7 bits of the mantissa
# The magnitudes whose squares can be summed in float64 as they are.
_LEAST_PLAIN_PEAK = 1e-100
_MOST_PLAIN_PEAK = 1e100
# The values that are summarized at a time, which bounds the copies. Set by hand.
_FLOAT32_CHUNK = 2**24
_FLOAT64_CHUNK = 2**16

_per_thread = threading.local()
"""Keeps each thread's empty tables of bins for its next call."""


class NotFiniteError(Exception):
    """The values hold a NaN or an infinity. The caller knows where they came from, and says so."""


@dataclass(frozen=True, eq=False)
class Sketch:
    """The moments and the histogram of some values. `Sketch()` has seen none, and `+` joins two.

    Attributes:
        count: The number of values.
        min: The least value.
        max: The greatest value.
        mean: Their mean.
        std_dev: Their population deviation.
        keys: [bins]: the keys of the occupied bins, ascending.
        counts: [bins]: the number of values in each.
    """

    count: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    std_dev: float = 0.0
    keys: Keys = field(default_factory=lambda: np.empty(0, np.int32))
    counts: Counts = field(default_factory=lambda: np.empty(0, np.int64))

    def __add__(self, other: "Sketch") -> "Sketch":
        if not self.count:
            return other
        if not other.count:
            return self
        count = self.count + other.count
        self_share = self.count / count
        other_share = other.count / count
        # Chan's update, on deviations and halves, because squares and differences can overflow.
        half_gap = other.mean / 2 - self.mean / 2
        mean = self.mean + half_gap * other_share + half_gap * other_share
        std_dev = math.hypot(
            self.std_dev * self_share**0.5,
            other.std_dev * other_share**0.5,
            half_gap * (2 * (self_share * other_share) ** 0.5),
        )
        keys, counts = kernels.add_bins(self.keys, self.counts, other.keys, other.counts)
        low = min(self.min, other.min)
        high = max(self.max, other.max)
        return Sketch(count, low, high, mean, std_dev, keys.copy(), counts.copy())

    @property
    def peak(self) -> float:
        """The greatest magnitude."""
        return max(-self.min, self.max)

    def edges(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each bin's least and greatest value, both [bins] and ascending."""
        sizes = np.abs(self.keys)
        signs = np.sign(self.keys)
        inner = signs * _least_magnitudes(sizes)
        outer = signs * _least_magnitudes(sizes + 1)
        lows = np.clip(np.minimum(inner, outer), self.min, self.max)
        highs = np.clip(np.maximum(inner, outer), self.min, self.max)
        return lows, highs

    def ranked(self, rank: int, absolute: bool) -> float:
        """Estimate, within 0.4%, the value at an index of the sorted data.

        Args:
            rank: The index, from 0.
            absolute: Whether to sort the magnitudes, and return one.
        """
        if rank == self.count - 1:
            return self.peak if absolute else self.max
        if rank == 0 and not absolute:
            return self.min
        keys = np.abs(self.keys) if absolute else self.keys
        order = np.argsort(keys, kind="stable")
        place = np.searchsorted(np.cumsum(self.counts[order]), rank, side="right")
        holds_rank = keys == keys[order[place]]  # two bins, where a magnitude has both signs
        lows, highs = self.edges()
        ends = np.array([lows[holds_rank], highs[holds_rank]])
        if absolute:
            ends = np.abs(ends)
        return float(ends.min() + (ends.max() - ends.min()) / 2)


def _least_magnitudes(keys: Keys) -> NDArray[np.float64]:
    octave, place = np.divmod(keys, _BINS_PER_OCTAVE)
    fraction = (_BINS_PER_OCTAVE + place) / (2 * _BINS_PER_OCTAVE)
    with np.errstate(over="ignore", under="ignore"):
        magnitudes = np.ldexp(fraction, octave - _EXPONENT_BIAS)
    return np.asarray(np.minimum(magnitudes, np.finfo(np.float64).max))


def summarize(values: Array) -> Sketch:
    """Make the sketch of `values`, [count], of any real type.

    Raises:
        NotFiniteError: They hold a NaN or an infinity.
    """
    if np.can_cast(values.dtype, np.float32):
        summarize_chunk = _summarize_float32
        chunk_size = _FLOAT32_CHUNK
    else:
        summarize_chunk = _summarize_float64
        chunk_size = _FLOAT64_CHUNK
    sketch = Sketch()
    for start in range(0, values.size, chunk_size):
        sketch += summarize_chunk(values[start : start + chunk_size])
    return sketch


def _require_finite(low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise NotFiniteError


def _take_empty_tables(threads: int) -> NDArray[np.uint32]:
    """Take this thread's tables, or make new ones. They are handed back only once they are empty again."""
    tables: NDArray[np.uint32] | None = vars(_per_thread).pop("tables", None)
    if tables is None or len(tables) < threads:
        return np.zeros((threads, kernels.TABLE_BINS), np.uint32)
    return tables


def _summarize_float32(values: Array) -> Sketch:
    values = np.ascontiguousarray(values, np.float32).view()
    values.flags.writeable = False  # one compiled version serves read-only input too
    tasks = -(-values.size // kernels.TASK_VALUES)
    threads = threads_for(tasks)
    tables = _take_empty_tables(threads)
    results = np.empty((tasks, kernels.TASK_RESULTS))
    run(kernels.tally, tasks, values, tables, results)
    lows, highs, nearest_zeros, totals, squares = results.T.tolist()
    low = kernels.from_ordered(min(lows))
    high = kernels.from_ordered(max(highs))
    _require_finite(low, high)

    least_magnitude_bits = int(min(nearest_zeros)) + 1
    peak_bits = int(np.float32(max(-low, high, 0.0)).view(np.uint32) & kernels.MAGNITUDE_BITS)
    first_bin = least_magnitude_bits >> kernels.BIN_SHIFT
    last_bin = peak_bits >> kernels.BIN_SHIFT
    keys, counts = kernels.drain(tables[:threads], first_bin, last_bin, _FLOAT32_KEY_OFFSET)
    _per_thread.tables = tables
    if first_bin < _BINS_PER_OCTAVE:
        keys, counts = _recount_subnormals(values, keys, counts)

    mean_offset = sum(totals) / values.size  # the sums are of offsets from the first value
    mean = float(values[0]) + mean_offset
    variance = max(sum(squares) / values.size - mean_offset * mean_offset, 0.0)
    return Sketch(values.size, low, high, mean, math.sqrt(variance), keys.copy(), counts.copy())


def _recount_subnormals(values: Array, keys: Keys, counts: Counts) -> tuple[Keys, Counts]:
    """Mend a histogram of float32 values, whose subnormals have too few leading bits to be binned by them."""
    subnormals = values[np.abs(values) < np.finfo(np.float32).smallest_normal]
    subnormal_keys, subnormal_counts = _count_bins(subnormals.astype(np.float64))
    is_normal = np.abs(keys) >= _FLOAT32_KEY_OFFSET + _BINS_PER_OCTAVE
    return kernels.add_bins(keys[is_normal], counts[is_normal], subnormal_keys, subnormal_counts)


def _count_bins(values: NDArray[np.float64]) -> tuple[Keys, Counts]:
    fraction, octave = np.frexp(np.abs(values))
    place = (fraction * (2 * _BINS_PER_OCTAVE)).astype(np.int32)  # from 128 to 255, which adds an octave
    sizes = (octave + (_EXPONENT_BIAS - 1)) * _BINS_PER_OCTAVE + place
    keys, counts = np.unique(sizes * np.sign(values).astype(np.int32), return_counts=True)
    return keys.astype(np.int32), counts.astype(np.int64)


def _mean_and_deviation(values: NDArray[np.float64], peak: float) -> tuple[float, float]:
    """Values are scaled by a power of two first, but only if their squares would not fit."""
    octave = 0
    if not _LEAST_PLAIN_PEAK < peak < _MOST_PLAIN_PEAK:
        _, octave = math.frexp(peak)
    with np.errstate(under="ignore"):
        scaled = np.ldexp(values, -octave) if octave else values
        return math.ldexp(scaled.mean(), octave), math.ldexp(scaled.std(), octave)


def _summarize_float64(values: Array) -> Sketch:
    values = values.astype(np.float64, copy=False)
    low = float(values.min())
    high = float(values.max())
    _require_finite(low, high)
    mean, std_dev = _mean_and_deviation(values, max(-low, high))

    # The leading bits decide the bin, so the fast kernel can count any data whose leading bits fit float32.
    with np.errstate(over="ignore", under="ignore"):
        leading = (values.view(np.int64) & _LEADING_BITS).view(np.float64)
        narrowed = leading.astype(np.float32)
    if np.array_equal(narrowed, leading) and np.count_nonzero(narrowed) == np.count_nonzero(values):
        return replace(_summarize_float32(narrowed), min=low, max=high, mean=mean, std_dev=std_dev)
    keys, counts = _count_bins(values)
    return Sketch(values.size, low, high, mean, std_dev, keys, counts)
