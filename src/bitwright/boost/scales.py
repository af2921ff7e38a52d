"""Chooses the steps to which one tree's gradients are rounded."""

import logging
from typing import NamedTuple

import numpy as np

from bitwright.boost.gradients import MAX_BINS, GradientStats
from bitwright.boost.native import Array
from bitwright.boost.settings import Settings
from bitwright.support.cluster import Cluster

# Chosen by hand: the rows that judge a typical gradient, and the most for which the finest steps cost little.
_PROBE_ROWS, _FEW_ROWS = 4096, 1 << 15
# Chosen by hand, and checked on the `hard` and `tails` benchmarks. An outlier is this many times the median,
# and is among the largest rows: this share of them, or this many.
_OUTLYING, _OUTLIER_SHARE, _OUTLIER_ROWS = 8, 1 / 64, 2048
_TINY = float(np.finfo(np.float32).tiny) * MAX_BINS
_SHIFT = 20  # magnitudes are counted by their first bits, which gives eight classes to each power of two
_TOPS = ((np.arange(1, 2041) << _SHIFT) - 1).astype(np.int32).view(np.float32).astype(np.float64)


class Steps(NamedTuple):
    limits: GradientStats  # the values of the largest codes
    bins: int
    outliers: bool  # whether some rows lie beyond the limits


def _limit(counts: Array, top: float, rows: int) -> float:
    """Where the outliers begin, given the counts of a sample's magnitudes; or `top`, if there are none."""
    if not (below := counts[1:].cumsum())[-1]:
        return top
    allowed = max(_OUTLIER_SHARE, _OUTLIER_ROWS / rows) * counts.sum()
    median, tail = _TOPS[1 + np.searchsorted(below, [below[-1] / 2, below[-1] - allowed])]
    limit = max(_OUTLYING * median, tail, top * rows * MAX_BINS / 2**62, _TINY)  # the excess must fit a word
    return float(np.float32(limit)) if 2 * limit < top else top


def choose_steps(
    grad: Array,
    hess: Array,
    stats: GradientStats,
    constant: bool,
    place: tuple[int, int],
    settings: Settings,
    cluster: Cluster,
) -> Steps:
    """For (row) arrays. `place` is the global number of the first row, and the number of rows on all ranks.

    Noise rules if a step is far above the typical value. So the steps are doubled as needed, and a few rows
    far above the rest do not set the scale.
    """
    stats, bins, (first_row, rows) = (
        stats.merge(GradientStats(_TINY, _TINY)),
        settings.num_grad_quant_bins,
        place,
    )
    if not settings.adaptive_quant_bins:
        return Steps(stats, bins, False)
    stride = rows // _PROBE_ROWS | 1
    classes = (
        np.abs(values[-first_row % stride :: stride]).view(np.int32) >> _SHIFT for values in (grad, hess)
    )
    counts = cluster.allreduce(
        np.array([np.bincount(each, minlength=len(_TOPS)) for each in classes], np.int32)
    )
    tops = [
        _limit(each, top, rows)
        for each, top in zip(counts, (stats.max_abs_grad, stats.max_hess), strict=True)
    ]
    shares = np.minimum(_TOPS / np.array(tops)[:, None], 1)
    mean_grad, mean_hess = (counts * (shares * 2**32).astype(np.int64)).sum(axis=1) / 2**32 / counts[0].sum()
    limits = GradientStats(*tops)
    finest = rows <= _FEW_ROWS or limits != stats  # noise has no rows to average out over, or a long tail
    while bins < MAX_BINS and (finest or bins * mean_grad < 1 or (bins * mean_hess < 1 and not constant)):
        if rows > GradientStats.rows_per_word(finer := min(2 * bins, MAX_BINS), 64):
            logging.getLogger(__name__).info("Keeping %d gradient steps: more could overflow.", bins)
            break
        bins = finer
    return Steps(limits, bins, limits != stats)
