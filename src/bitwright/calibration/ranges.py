"""Ways to choose the range that a tensor's codes cover, from a histogram.

Each of `SEARCHES` takes a `Density`, the width of a code in bits, and whether the range must be symmetric.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration import kernels
from bitwright.calibration.sketch import Sketch
from bitwright.records import Array

Range = tuple[float, float]
Floats = NDArray[np.float64]
_Octaves = tuple[float, float]
"""How many times the low end and the high end of a range have been drawn halfway in."""

# Exact values are binned at so many evenly spaced values. Set by hand.
_CUTS_BY_VALUE = 2048
# They are also binned at about so many evenly spaced ranks. Set by hand.
_CUTS_BY_RANK = 1024
# Each round of the search: its stride in octaves, and the strides that it tries either way. Set by hand.
_SEARCH_ROUNDS = ((1 / 2, 20), (1 / 8, 6), (1 / 32, 6), (1 / 128, 4))
# The bins of entropy calibration, as in Migacz's talk.
_KL_BINS = 2048
# The least count of a quantized bin, which keeps the divergence finite. Set by hand.
_KL_LEAST_COUNT = 1e-4
# The clipping points of a unit distribution that ACIQ compares: the first, the end and the step.
_ACIQ_POINTS = (0.5, 24, 0.005)


@dataclass(frozen=True, eq=False)
class Density:
    """Ascending bins, each with its values spread evenly. A bin of no width is a point.

    Attributes:
        lows: [bins]: each bin's least value.
        highs: [bins]: its greatest value.
        counts: [bins]: the number of values in it.
    """

    lows: Floats
    highs: Floats
    counts: Floats

    @classmethod
    def of_sketch(cls, sketch: Sketch) -> Self:
        """Take a sketch's own bins."""
        lows, highs = sketch.edges()
        return cls(lows, highs, sketch.counts.astype(np.float64))

    @classmethod
    def of_values(cls, values: Array) -> Self:
        """Put `values`, [count], in bins that are narrow in value and in rank, with zeros on their own."""
        ascending = np.sort(values).astype(np.float64)
        # The ends are halved, since their difference can overflow.
        by_value = 2 * np.linspace(ascending[0] / 2, ascending[-1] / 2, _CUTS_BY_VALUE)
        by_rank = ascending[:: ascending.size // _CUTS_BY_RANK + 1]
        around_zero = [0.0, math.ulp(0.0)]
        inner_cuts = np.searchsorted(ascending, np.concatenate([by_value, by_rank, around_zero]))
        cuts = np.unique(np.concatenate([[0, ascending.size], inner_cuts]))
        return cls(ascending[cuts[:-1]], ascending[cuts[1:] - 1], np.diff(cuts).astype(np.float64))

    def scaled(self, unit: float) -> "Density":
        """Return the density of the values divided by `unit`."""
        return Density(self.lows / unit, self.highs / unit, self.counts)

    def without_zeros(self) -> "Density":
        """Leave out the bin of exact zeros."""
        keep = (self.lows != 0) | (self.highs != 0)
        return Density(self.lows[keep], self.highs[keep], self.counts[keep])

    def below(self, points: Floats) -> Floats:
        """Estimate how many values lie below each point. Both are [points]."""
        index = np.maximum(np.searchsorted(self.lows, points, side="left") - 1, 0)
        low = self.lows[index]
        width = self.highs[index] - low
        share_below = np.where(points > low, 1.0, 0.0)  # all or nothing, for a bin of no width
        np.divide(np.clip(points - low, 0, width), width, out=share_below, where=width > 0)
        counts: Floats = np.cumsum(self.counts)[index] - (1 - share_below) * self.counts[index]
        return counts

    def rebinned(self, edges: Floats) -> Floats:
        """Estimate the counts, [bins], between `edges`, [bins + 1], which span the data."""
        cumulative = np.concatenate([[0], self.below(edges[1:-1]), [self.counts.sum()]])
        return np.diff(cumulative)


def full_range(low: float, high: float, symmetric: bool) -> Range:
    """Return the narrowest range that holds both extremes."""
    if not symmetric:
        return low, high
    peak = max(-low, high)
    return -peak, peak


def _full_range_of(density: Density, symmetric: bool) -> Range:
    return full_range(float(density.lows[0]), float(density.highs[-1]), symmetric)


def _squared_error(density: Density, low: float, high: float, bits: int, symmetric: bool) -> float:
    """Sum the squared error under the mapping that `QuantizationParams.from_min_max` gives."""
    steps = 2**bits - 1
    steps_in_range = steps - 1 if symmetric else steps  # a symmetric range leaves out the lowest code
    step = (high - low) / steps_in_range
    if step <= 0:
        return math.inf
    first_code = -(2 ** (bits - 1)) if symmetric else round(low / step)
    first = float(first_code)
    return kernels.squared_error(density.lows, density.highs, density.counts, step, first, first + steps)


def _median(density: Density) -> float:
    index = np.searchsorted(np.cumsum(density.counts), density.counts.sum() / 2)
    return float(density.lows[index] + density.highs[index]) / 2


def _search(density: Density, symmetric: bool, cost: Callable[[float, float], float]) -> Range:
    """Draw each end in by turns, on ever finer geometric grids. The result is no worse than the full range.

    The ends move towards 0, or towards the median if the values lie on one side of 0.
    """
    low, high = _full_range_of(density, symmetric)
    anchor = 0.0 if low <= 0 <= high else _median(density)

    def range_at(octaves: _Octaves) -> Range:
        low_octaves, high_octaves = octaves
        new_low = low + (anchor - low) * (1 - 2**-low_octaves)
        new_high = high + (anchor - high) * (1 - 2**-high_octaves)
        return new_low, new_high

    @cache
    def cost_at(octaves: _Octaves) -> float:
        return cost(*range_at(octaves))

    directions = []  # how far a move takes the low end, and the high end
    if symmetric:
        directions.append((1, 1))
    else:
        if high > anchor:
            directions.append((0, 1))
        if low < anchor:
            directions.append((1, 0))

    best = (0.0, 0.0)
    for stride, reach in _SEARCH_ROUNDS:
        for low_direction, high_direction in directions:
            candidates = [best]
            for strides in range(-reach, reach + 1):
                shift = stride * strides
                low_octaves = max(best[0] + low_direction * shift, 0)
                high_octaves = max(best[1] + high_direction * shift, 0)
                candidates.append((low_octaves, high_octaves))
            best = min(candidates, key=cost_at)
    return range_at(best)


def least_squared_error(density: Density, bits: int, symmetric: bool) -> Range:
    """Find the range with the least squared error of rounding and clipping together."""
    return _search(density, symmetric, lambda low, high: _squared_error(density, low, high, bits, symmetric))


def _divergence(counts: Floats, start: int, stop: int, levels: int) -> float:
    """Measure how far the histogram, clipped to `counts[start:stop]`, is from its quantized form."""
    kept = counts[start:stop]
    if kept.size < levels or not kept.any():
        return math.inf
    clipped = kept.copy()
    clipped[0] += counts[:start].sum()
    clipped[-1] += counts[stop:].sum()
    is_occupied = clipped > 0
    # Quantizing spreads each level's count evenly over its occupied bins.
    level_of_bin = np.arange(kept.size) * levels // kept.size
    occupied_bins = np.maximum(np.bincount(level_of_bin, is_occupied), 1)
    count_per_bin = np.bincount(level_of_bin, kept) / occupied_bins
    # Both are shares of all the values, so that what is clipped away always counts as a loss.
    reference = clipped[is_occupied]
    quantized = np.maximum(count_per_bin[level_of_bin[is_occupied]], _KL_LEAST_COUNT)
    return float(reference @ np.log(reference / quantized))


def least_divergence(density: Density, bits: int, symmetric: bool) -> Range:
    """Find a range by entropy calibration, after Migacz, "8-bit Inference with TensorRT", 2017.

    Exact zeros are left out: they survive any range, and their spike would decide the result.
    """
    levels = 2**bits
    full_low, full_high = _full_range_of(density, symmetric)
    if levels >= _KL_BINS:
        return full_low, full_high
    counts = density.without_zeros().rebinned(np.linspace(full_low, full_high, _KL_BINS + 1))
    bins_per_unit = _KL_BINS / (full_high - full_low)

    def cost(low: float, high: float) -> float:
        start = round((low - full_low) * bins_per_unit)
        stop = round((high - full_low) * bins_per_unit)
        return _divergence(counts, start, stop, levels)

    return _search(density, symmetric, cost)


@cache
def aciq_widths(bits: int) -> tuple[float, float]:
    """Return the best clipping point of a unit Gaussian, and that of a unit Laplace distribution."""
    points = np.arange(*_ACIQ_POINTS)
    rounding_error = points**2 / (3 * 4.0**bits)
    gaussian_tails = np.array([math.erfc(point / math.sqrt(2)) for point in points])
    bell = np.exp(-(points**2) / 2)
    gaussian_clipping_error = (points**2 + 1) * gaussian_tails - math.sqrt(2 / math.pi) * points * bell
    laplace_clipping_error = 2 * np.exp(-points)
    gaussian_width = points[np.argmin(gaussian_clipping_error + rounding_error)]
    laplace_width = points[np.argmin(laplace_clipping_error + rounding_error)]
    return float(gaussian_width), float(laplace_width)


def aciq(density: Density, bits: int, symmetric: bool) -> Range:
    """Clip analytically (Banner et al., 2019), by a Gaussian or a Laplace fit, whichever errs less."""
    low, high = _full_range_of(density, symmetric)
    is_rectified = density.lows[0] == 0 or density.highs[-1] == 0
    fitted = density.without_zeros() if is_rectified else density
    middles = (fitted.lows + fitted.highs) / 2
    centre = 0.0
    if not is_rectified and not symmetric:
        centre = float(np.average(middles, weights=fitted.counts))
    squared_distances = (middles - centre) ** 2 + (fitted.highs - fitted.lows) ** 2 / 12
    gaussian_scale = math.sqrt(np.average(squared_distances, weights=fitted.counts))
    laplace_scale = float(np.average(np.sqrt(squared_distances), weights=fitted.counts))

    # Half a bell gets all the codes, which is worth one more bit.
    effective_bits = bits + 1 if is_rectified and not symmetric else bits
    gaussian_width, laplace_width = aciq_widths(effective_bits)
    widths = (gaussian_width * gaussian_scale, laplace_width * laplace_scale)
    fits = [(max(centre - width, low), min(centre + width, high)) for width in widths]
    return min(fits, key=lambda fit: _squared_error(density, fit[0], fit[1], bits, symmetric))


SEARCHES = {"mse": least_squared_error, "kl": least_divergence, "aciq": aciq}
