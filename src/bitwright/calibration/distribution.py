"""Answers questions about observed values: exactly while they are kept, and from their sketch after that."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration.ranges import SEARCHES, Density, Range, full_range
from bitwright.calibration.sketch import Sketch
from bitwright.records import Array
from bitwright.tensor.params import QuantizationType

METHODS = ("minmax", "percentile", *SEARCHES)
"""The ways to choose a range."""


@dataclass(frozen=True, eq=False)
class Distribution:
    """The values of one channel, or of a whole tensor.

    Attributes:
        sketch: Their summary, of at least one value.
        exact: [count]: the values themselves, if they were kept.
    """

    sketch: Sketch
    exact: Array | None

    def magnitude_percentile(self, percent: float) -> float:
        """Return the nearest-rank percentile of the magnitudes."""
        return self._ranked(self._nearest_rank(percent), absolute=True)

    def histogram(self, bins: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the counts, [bins], and the edges, [bins + 1], of equal bins from min to max."""
        sketch = self.sketch
        margin = 0.5 if sketch.min == sketch.max else 0.0  # as in NumPy
        # The ends are halved, since their difference can overflow.
        edges = 2 * np.linspace((sketch.min - margin) / 2, (sketch.max + margin) / 2, bins + 1)
        inner_edges = edges[1:-1]
        if self.exact is None:
            below = np.rint(Density.of_sketch(sketch).below(inner_edges)).astype(np.int64)
        else:
            below = np.searchsorted(np.sort(self.exact), inner_edges)
        counts = np.diff(np.concatenate([[0], below, [sketch.count]]))
        return counts, edges

    def range(self, method: str, qtype: QuantizationType, symmetric: bool, percentile: float) -> Range:
        """Choose a range, no wider than the values need. `Observer.range` describes the arguments."""
        sketch = self.sketch
        full_low, full_high = full_range(sketch.min, sketch.max, symmetric)
        if method == "minmax" or sketch.min == sketch.max or qtype is QuantizationType.FLOAT16:
            return full_low, full_high
        if method == "percentile":
            low, high = self._percentile_range(percentile, symmetric)
        else:
            low, high = self._searched_range(method, qtype.bits, symmetric)
        if low < high:
            return max(low, full_low), min(high, full_high)
        return full_low, full_high

    def _nearest_rank(self, percent: float) -> int:
        # The percentage is read as the decimal that the user wrote, so that no rounding moves the rank.
        return math.ceil(Fraction(str(percent)) * self.sketch.count / 100) - 1

    def _ranked(self, rank: int, absolute: bool) -> float:
        if self.exact is None:
            return self.sketch.ranked(rank, absolute)
        values = np.abs(self.exact) if absolute else self.exact
        return float(np.partition(values, rank)[rank])

    def _percentile_range(self, percentile: float, symmetric: bool) -> Range:
        if symmetric:
            peak = self.magnitude_percentile(percentile)
            return -peak, peak
        high_rank = self._nearest_rank(percentile)
        low_rank = self.sketch.count - 1 - high_rank
        return self._ranked(low_rank, absolute=False), self._ranked(high_rank, absolute=False)

    def _searched_range(self, method: str, bits: int, symmetric: bool) -> Range:
        density = Density.of_sketch(self.sketch) if self.exact is None else Density.of_values(self.exact)
        # The search works in units of a power of two near the peak, where no square overflows.
        _, exponent = math.frexp(self.sketch.peak)
        unit = math.ldexp(0.5, exponent)
        low, high = SEARCHES[method](density.scaled(unit), bits, symmetric)
        return unit * low, unit * high
