"""Ways to choose the range that a tensor's codes cover, from a histogram."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bitwright.calibration import kernels
from bitwright.calibration.sketch import Sketch

Range = tuple[float, float]
Floats = NDArray[np.float64]
_KL_BINS = 2048  # as in Migacz's talk


@dataclass(frozen=True, eq=False)
class Density:
    """Ascending bins, each with its values spread evenly. A bin of no width is a point."""

    lows: Floats
    highs: Floats
    counts: Floats

    @classmethod
    def of_sketch(cls, sketch: Sketch) -> Self:
        return cls(*sketch.edges(), sketch.counts.astype(np.float64))

    @classmethod
    def of_values(cls, values: NDArray[Any]) -> Self:
        """Bins that are narrow both in value and in rank, with the zeros on their own."""
        x = np.sort(values).astype(np.float64)
        grid = 2 * np.linspace(x[0] / 2, x[-1] / 2, 2048)
        marks = np.concatenate([grid, x[:: x.size // 1024 + 1], [0.0, math.ulp(0.0)]])
        cuts = np.unique(np.concatenate([[0, x.size], np.searchsorted(x, marks)]))
        return cls(x[cuts[:-1]], x[cuts[1:] - 1], np.diff(cuts).astype(np.float64))

    def scaled(self, unit: float) -> "Density":
        return Density(self.lows / unit, self.highs / unit, self.counts)

    def without_zeros(self) -> "Density":
        keep = (self.lows != 0) | (self.highs != 0)
        return Density(self.lows[keep], self.highs[keep], self.counts[keep])

    def below(self, points: Floats) -> Floats:
        """How many values lie below each point."""
        index = np.maximum(np.searchsorted(self.lows, points, side="left") - 1, 0)
        low, width = self.lows[index], self.highs[index] - self.lows[index]
        share = np.divide(np.clip(points - low, 0, width), width, out=1.0 * (points > low), where=width > 0)
        result: Floats = np.cumsum(self.counts)[index] - (1 - share) * self.counts[index]
        return result

    def rebinned(self, edges: Floats) -> Floats:
        """Counts between edges that span the data."""
        return np.diff(np.concatenate([[0], self.below(edges[1:-1]), [self.counts.sum()]]))


def full_range(low: float, high: float, symmetric: bool) -> Range:
    peak = max(-low, high)
    return (-peak, peak) if symmetric else (low, high)


def _whole(density: Density, symmetric: bool) -> Range:
    return full_range(float(density.lows[0]), float(density.highs[-1]), symmetric)


def _error(density: Density, low: float, high: float, bits: int, symmetric: bool) -> float:
    """The squared error under the mapping that `QuantizationParams.from_min_max` gives."""
    steps = 2**bits - 1
    step = (high - low) / (steps - symmetric)
    if step <= 0:
        return math.inf
    first = float(-(2 ** (bits - 1)) if symmetric else round(low / step))
    return kernels.squared_error(density.lows, density.highs, density.counts, step, first, first + steps)


def _search(density: Density, symmetric: bool, cost: Callable[[float, float], float]) -> Range:
    """Draw each end in by turns, on ever finer geometric grids. Never worse than the full range."""
    low, high = _whole(density, symmetric)
    anchor = 0.0
    if not low <= 0 <= high:
        median = np.searchsorted(np.cumsum(density.counts), density.counts.sum() / 2)
        anchor = float(density.lows[median] + density.highs[median]) / 2

    def ends(octaves: tuple[float, float]) -> Range:
        return low + (anchor - low) * (1 - 2 ** -octaves[0]), high + (anchor - high) * (1 - 2 ** -octaves[1])

    @cache
    def score(octaves: tuple[float, float]) -> float:
        return cost(*ends(octaves))

    moves = [(1, 1)] if symmetric else [(0, 1)] * (high > anchor) + [(1, 0)] * (low < anchor)
    best = (0.0, 0.0)
    for stride, reach in ((1 / 2, 20), (1 / 8, 6), (1 / 32, 6), (1 / 128, 4)):
        for a, b in moves:
            shifts = [stride * k for k in range(-reach, reach + 1)]
            tried = [(max(best[0] + a * shift, 0), max(best[1] + b * shift, 0)) for shift in shifts]
            best = min([best, *tried], key=score)
    return ends(best)


def least_squared_error(density: Density, bits: int, symmetric: bool) -> Range:
    return _search(density, symmetric, lambda low, high: _error(density, low, high, bits, symmetric))


def least_divergence(density: Density, bits: int, symmetric: bool) -> Range:
    """Entropy calibration, after Migacz, "8-bit Inference with TensorRT", 2017.

    Exact zeros are left out: they survive any range, and their spike would decide the result.
    """
    levels = 2**bits
    whole = _whole(density, symmetric)
    if levels >= _KL_BINS:
        return whole
    counts = density.without_zeros().rebinned(np.linspace(*whole, _KL_BINS + 1))
    per_unit = _KL_BINS / (whole[1] - whole[0])

    def divergence(low: float, high: float) -> float:
        start, stop = round((low - whole[0]) * per_unit), round((high - whole[0]) * per_unit)
        kept = counts[start:stop]
        if kept.size < levels or not kept.any():
            return math.inf
        reference = kept.copy()
        reference[0] += counts[:start].sum()
        reference[-1] += counts[stop:].sum()
        used = reference > 0
        level = np.arange(kept.size) * levels // kept.size
        merged = np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1)
        # Both are shares of all the values, so that what is clipped away always counts as a loss.
        p, q = reference[used], np.maximum(merged[level[used]], 1e-4)
        return float(p @ np.log(p / q))

    return _search(density, symmetric, divergence)


@cache
def aciq_widths(bits: int) -> tuple[float, float]:
    """The best clipping point of a unit Gaussian and of a unit Laplace distribution."""
    a = np.arange(0.5, 24, 0.005)
    rounding = a**2 / (3 * 4.0**bits)
    tail = np.array([math.erfc(point / math.sqrt(2)) for point in a])
    gaussian = (a**2 + 1) * tail - math.sqrt(2 / math.pi) * a * np.exp(-(a**2) / 2)
    return float(a[np.argmin(gaussian + rounding)]), float(a[np.argmin(2 * np.exp(-a) + rounding)])


def aciq(density: Density, bits: int, symmetric: bool) -> Range:
    """Analytic clipping (Banner et al., 2019), by a Gaussian or a Laplace fit, whichever errs less."""
    low, high = _whole(density, symmetric)
    rectified = density.lows[0] == 0 or density.highs[-1] == 0
    fitted = density.without_zeros() if rectified else density
    middles = (fitted.lows + fitted.highs) / 2
    centre = 0.0 if rectified or symmetric else float(np.average(middles, weights=fitted.counts))
    variance = (middles - centre) ** 2 + (fitted.highs - fitted.lows) ** 2 / 12
    sigma = math.sqrt(np.average(variance, weights=fitted.counts))
    b = float(np.average(np.sqrt(variance), weights=fitted.counts))
    # Half a bell gets all the codes, which is worth one more bit.
    gaussian, laplace = aciq_widths(bits + bool(rectified and not symmetric))
    fits = [
        (max(centre - width, low), min(centre + width, high)) for width in (gaussian * sigma, laplace * b)
    ]
    return min(fits, key=lambda fit: _error(density, fit[0], fit[1], bits, symmetric))


SEARCHES = {"mse": least_squared_error, "kl": least_divergence, "aciq": aciq}
