"""Chooses the steps to which one tree's gradients are rounded.

Rounding noise dominates if a step is far above the typical value. So the number of steps is doubled as
needed, and a few rows far above the rest do not set the scale.
"""

import logging
from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.gradients import MAX_BINS, GradientStats
from bitwright.boost.places import RowPlace
from bitwright.boost.settings import Settings
from bitwright.support.cluster import Cluster

# About how many rows are sampled to estimate a typical gradient. Set by hand.
_PROBE_ROWS = 4096
# The most rows for which the finest steps cost little, and are always used. Set by hand.
_FEW_ROWS = 1 << 15
# The next three were set by hand, and checked on the `hard` and `tails` benchmarks.
# An outlier is at least this many times the median magnitude.
_OUTLIER_FACTOR = 8
# Outliers are at most this share of the rows,
_OUTLIER_SHARE = 1 / 64
# or this many rows, if that is more.
_OUTLIER_ROWS = 2048
# Outliers are set apart only if that makes the steps more than this many times finer. Set by hand.
_MIN_REFINEMENT = 2

_SMALLEST_LIMIT = float(np.finfo(np.float32).tiny) * MAX_BINS  # whose steps are still normal float32 numbers
# Magnitudes are counted in buckets, by their float32 bits above this many. Each power of two has eight.
_BUCKET_SHIFT = 20
_BUCKETS = 255 * 8  # one for each finite exponent, and three bits of mantissa
_LAST_BITS = (np.arange(1, _BUCKETS + 1) << _BUCKET_SHIFT) - 1
_BUCKET_TOPS = _LAST_BITS.astype(np.int32).view(np.float32).astype(np.float64)


class Quantization(NamedTuple):
    """How one tree's gradients and hessians are rounded."""

    limits: GradientStats  # the values of the largest codes
    bins: int  # the number of steps
    constant_hessian: bool
    has_outliers: bool  # whether some rows lie beyond the limits

    @property
    def scales(self) -> tuple[float, float]:
        """The value of one step of a gradient's code, and of a hessian's."""
        return self.limits.scales(self.bins, self.constant_hessian)


def probe_rows(place: RowPlace) -> Array:
    """Return (row): those of a rank's rows from which a typical gradient is estimated."""
    stride = (place.total // _PROBE_ROWS) | 1
    return place.every(stride)


def _count_magnitudes(sample: Array) -> Array:
    """Return (bucket) counts of the values in `sample` (row)."""
    buckets = np.abs(sample).view(np.int32) >> _BUCKET_SHIFT
    return np.bincount(buckets, minlength=_BUCKETS)


def _outlier_limit(counts: Array, largest: float, rows: int) -> float:
    """Find where the outliers begin, from a sample's `counts` (bucket). Without any, return `largest`."""
    at_or_below = counts[1:].cumsum()  # the first bucket holds the zeros
    not_zero = at_or_below[-1]
    if not_zero == 0:
        return largest
    most_outliers = max(_OUTLIER_SHARE, _OUTLIER_ROWS / rows) * counts.sum()
    median, tail = _BUCKET_TOPS[1 + np.searchsorted(at_or_below, [not_zero / 2, not_zero - most_outliers])]
    overflow_limit = largest * rows * MAX_BINS / 2**62  # below it, the excess might not fit a word
    limit = max(_OUTLIER_FACTOR * median, tail, overflow_limit, _SMALLEST_LIMIT)
    if _MIN_REFINEMENT * limit < largest:
        return float(np.float32(limit))
    return largest


def _mean_share(counts: Array, limit: float) -> float:
    """Return the mean magnitude as a share of `limit`. In fixed point, it is the same on any machine."""
    shares = np.minimum(_BUCKET_TOPS / limit, 1)
    fixed_point = (shares * 2**32).astype(np.int64)
    return float((counts * fixed_point).sum() / 2**32 / counts.sum())


def _refine(bins: int, typical_share: float, rows: int) -> int:
    """Double the number of steps until it resolves `typical_share` of the limit, as far as sums allow."""
    while bins < MAX_BINS and bins * typical_share < 1:
        finer = min(2 * bins, MAX_BINS)
        if rows > GradientStats.rows_per_word(finer, 64):
            logging.getLogger(__name__).info("Keeping %d gradient steps: more could overflow.", bins)
            break
        bins = finer
    return bins


def choose_quantization(
    grad: Array,
    hess: Array,
    stats: GradientStats,
    constant_hessian: bool,
    rows: int,
    settings: Settings,
    cluster: Cluster,
) -> Quantization:
    """Choose the limits and the number of steps for one tree. Every rank gets the same.

    Args:
        grad: (row) the float32 gradients of this rank's `probe_rows`.
        hess: (row) their float32 hessians.
        stats: The maxima over all rows of all ranks.
        constant_hessian: Whether all hessians are equal.
        rows: The number of rows on all ranks.
        settings: Gives the fewest steps, and whether more may be used.
        cluster: The ranks.
    """
    stats = stats.merge(GradientStats(_SMALLEST_LIMIT, _SMALLEST_LIMIT))
    if not settings.adaptive_quant_bins:
        return Quantization(stats, settings.num_grad_quant_bins, constant_hessian, has_outliers=False)

    local_counts = np.array([_count_magnitudes(grad), _count_magnitudes(hess)], np.int32)
    grad_counts, hess_counts = cluster.allreduce(local_counts)
    limits = GradientStats(
        _outlier_limit(grad_counts, stats.max_abs_grad, rows),
        _outlier_limit(hess_counts, stats.max_hess, rows),
    )
    has_outliers = limits != stats

    if rows <= _FEW_ROWS or has_outliers:
        typical_share = 0.0  # the finest steps: noise has no rows to average out over, or the tail is long
    else:
        typical_share = _mean_share(grad_counts, limits.max_abs_grad)
        if not constant_hessian:
            typical_share = min(typical_share, _mean_share(hess_counts, limits.max_hess))
    bins = _refine(settings.num_grad_quant_bins, typical_share, rows)
    return Quantization(limits, bins, constant_hessian, has_outliers)
