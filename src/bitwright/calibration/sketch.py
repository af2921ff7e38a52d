"""A summary of a stream of values, of bounded size, that adds up exactly.

Bins are fixed in advance, 128 to each power of two, so counts never depend on how the data was split, and a
bin's middle is within 0.4% of every value in it, at any magnitude. Only occupied bins are kept.
"""

import math
import threading
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration import kernels
from bitwright.tensor.kernels.threads import crew_size, run

_PER_OCTAVE = 128
_BIAS = 1074  # makes the key of float64's least subnormal positive; key 0 is the value 0
LARGEST_KEY = (1024 + _BIAS + 1) * _PER_OCTAVE - 1
_FLOAT32_OFFSET = (_BIAS - 126) * _PER_OCTAVE
_LEADING_BITS = -(2**45)  # of a float64: the sign, the exponent and 7 bits of the mantissa
_FAST_CHUNK = 2**24
_WIDE_CHUNK = 2**16
_scratch = threading.local()


class NotFiniteError(Exception):
    """The values hold a NaN or an infinity. The caller knows where they came from, and says so."""


@dataclass(frozen=True, eq=False)
class Sketch:
    count: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    std_dev: float = 0.0
    keys: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def __add__(self, other: "Sketch") -> "Sketch":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        a, b = self.count / count, other.count / count
        # Chan's update, on deviations and halves, because squares and differences can overflow.
        half_gap = other.mean / 2 - self.mean / 2
        spread = math.hypot(self.std_dev * a**0.5, other.std_dev * b**0.5, half_gap * (2 * (a * b) ** 0.5))
        keys, counts = kernels.add_bins(self.keys, self.counts, other.keys, other.counts)
        low, high = min(self.min, other.min), max(self.max, other.max)
        mean = self.mean + half_gap * b + half_gap * b
        return Sketch(count, low, high, mean, spread, keys.copy(), counts.copy())

    def edges(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each bin's least and greatest value, in ascending order."""
        size, sign = np.abs(self.keys), np.sign(self.keys)
        near, far = sign * _magnitude(size), sign * _magnitude(size + 1)
        lows, highs = np.minimum(near, far), np.maximum(near, far)
        return np.clip(lows, self.min, self.max), np.clip(highs, self.min, self.max)

    def ranked(self, rank: int, absolute: bool) -> float:
        """The value, or magnitude, at this index of the sorted data, within 0.4%."""
        peak = max(-self.min, self.max)
        if rank == self.count - 1:
            return peak if absolute else self.max
        if rank == 0 and not absolute:
            return self.min
        keys = np.abs(self.keys) if absolute else self.keys
        order = np.argsort(keys, kind="stable")
        key = keys[order[np.searchsorted(np.cumsum(self.counts[order]), rank, side="right")]]
        lows, highs = (edge[keys == key] for edge in self.edges())
        ends = np.abs([lows, highs]) if absolute else np.array([lows, highs])
        return float(ends.min() + (ends.max() - ends.min()) / 2)


def _magnitude(keys: NDArray[np.int32]) -> NDArray[np.float64]:
    octave, place = np.divmod(keys, _PER_OCTAVE)
    with np.errstate(over="ignore", under="ignore"):
        values = np.ldexp((_PER_OCTAVE + place) / (2 * _PER_OCTAVE), octave - _BIAS)
    return np.asarray(np.minimum(values, np.finfo(np.float64).max))


def summarize(values: NDArray[Any]) -> Sketch:
    """The sketch of a one-dimensional array."""
    fast = np.can_cast(values.dtype, np.float32)
    one, step = (_summarize_float32, _FAST_CHUNK) if fast else (_summarize_wide, _WIDE_CHUNK)
    return sum((one(values[start : start + step]) for start in range(0, values.size, step)), Sketch())


def _summarize_float32(values: NDArray[Any]) -> Sketch:
    x = np.ascontiguousarray(values, np.float32).view()
    x.flags.writeable = False  # one compiled version serves read-only input too
    tasks = -(-x.size // kernels.TASK)
    # The tables are handed back only once they are empty again.
    tables, crew, results = vars(_scratch).pop("tables", ()), crew_size(tasks), np.empty((tasks, 5))
    if len(tables) < crew:
        tables = np.zeros((crew, kernels.TABLE), np.uint32)
    run(kernels.tally, tasks, x, tables, results)
    lows, highs, nears, totals, all_squares = results.T.tolist()
    least, most, nearest, total, squares = min(lows), max(highs), min(nears), sum(totals), sum(all_squares)
    low, high = kernels.from_ordered(least), kernels.from_ordered(most)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise NotFiniteError
    first = (int(nearest) + 1) >> 16
    last = int(np.float32(max(-low, high, 0.0)).view(np.uint32) & 0x7FFFFFFF) >> 16
    keys, counts = kernels.drain(tables[:crew], first, last, _FLOAT32_OFFSET)
    _scratch.tables = tables
    if first < _PER_OCTAVE:  # subnormals have too few leading bits to be binned by them
        tiny = x[np.abs(x) < np.finfo(np.float32).smallest_normal]
        normal = np.abs(keys) >= _FLOAT32_OFFSET + _PER_OCTAVE
        keys, counts = kernels.add_bins(keys[normal], counts[normal], *_bins(tiny.astype(np.float64)))
    offset = total / x.size
    spread = math.sqrt(max(squares / x.size - offset * offset, 0.0))
    return Sketch(x.size, low, high, float(x[0]) + offset, spread, keys.copy(), counts.copy())


def _bins(x: NDArray[np.float64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    fraction, octave = np.frexp(np.abs(x))
    size = (octave + (_BIAS - 1)) * _PER_OCTAVE + (fraction * (2 * _PER_OCTAVE)).astype(np.int32)
    keys, counts = np.unique(size * np.sign(x).astype(np.int32), return_counts=True)
    return keys.astype(np.int32), counts.astype(np.int64)


def _summarize_wide(values: NDArray[Any]) -> Sketch:
    x = values.astype(np.float64, copy=False)
    low, high = float(x.min()), float(x.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise NotFiniteError
    peak = max(-low, high)
    octave = 0 if 1e-100 < peak < 1e100 else math.frexp(peak)[1]  # scaled only if squares would not fit
    with np.errstate(under="ignore"):
        unit = np.ldexp(x, -octave) if octave else x
        mean, spread = math.ldexp(unit.mean(), octave), math.ldexp(unit.std(), octave)
    with np.errstate(over="ignore", under="ignore"):
        leading = (x.view(np.int64) & _LEADING_BITS).view(np.float64)
        narrow = leading.astype(np.float32)
    # The leading bits decide the bin, so the fast kernel can count any data whose leading bits fit float32.
    if np.array_equal(narrow, leading) and np.count_nonzero(narrow) == np.count_nonzero(x):
        return replace(_summarize_float32(narrow), min=low, max=high, mean=mean, std_dev=spread)
    return Sketch(x.size, low, high, mean, spread, *_bins(x))
