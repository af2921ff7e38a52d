"""The statistics that the metrics share: a drop's standard error by the jackknife, and its upper bound."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from bitwright.metrics.arrays import Flags
from bitwright.records import LEAST_FOR_BOUND, Array, Score

_CONFIDENCE = 0.9  # of every upper bound, as the report states it
_GROUPS = 16  # of samples, for the jackknife. By hand: a steady error against the time to score each
_LEAST_GROUPS = 4  # that give a bound. By hand: the error of fewer is itself too unsure
UNSEEN = 2.3  # -ln(0.1): with no event seen, this many may still be expected, at 90%


class Estimate(NamedTuple):
    """A share that is lost, as a fraction, with its standard error."""

    value: float
    error: float
    groups: int  # of samples, from which the error was taken


def jackknife(statistic: Callable[[Flags], float], count: int) -> Estimate:
    """Compute a statistic, and its standard error from leaving out one group of items at a time.

    The groups are runs of neighbours, and not scattered items, which keeps the error honest for the steps of
    a stream.

    Args:
        statistic: Computes the value from the items that are flagged, [count].
        count: How many items there are.
    """
    groups = min(count, _GROUPS)
    value = statistic(np.ones(count, bool))
    if groups < 2:
        return Estimate(value, 0.0, groups)
    group_of_item = np.arange(count) * groups // count
    left_out = np.array([statistic(group_of_item != group) for group in range(groups)])
    left_out = np.where(np.isfinite(left_out), left_out, value)
    error = float(np.sqrt((groups - 1) * left_out.var()))
    return Estimate(value, error, groups)


def jackknife_ratio(numerators: Array, denominators: Array) -> Estimate:
    """Estimate a ratio of two sums, given what each sample adds to them. Both arrays are [samples]."""

    def ratio(kept: Flags) -> float:
        return float(numerators[kept].sum() / max(denominators[kept].sum(), 1e-300))

    return jackknife(ratio, len(numerators))


def bounded_score(
    estimate: Estimate,
    samples: int,
    details: Mapping[str, float],
    slack: float = 0.0,
    notes: Sequence[str] = (),
) -> Score:
    """Turn an estimate into a score in percent, with its upper bound.

    Args:
        estimate: The share that is lost.
        samples: How many samples it rests on.
        details: Further figures for the report. Those that are not finite are left out.
        slack: A share that is added to the bound, for rare losses that the samples may have missed.
        notes: What the user should know before trusting the score.

    Returns:
        The score. Too few samples or groups say too little of the spread, and give an infinite bound.
    """
    drop = max(estimate.value, 0.0)
    margin = math.inf
    if samples >= LEAST_FOR_BOUND and estimate.groups >= _LEAST_GROUPS:
        margin = float(stdtrit(estimate.groups - 1, _CONFIDENCE)) * estimate.error

    # Losses are skewed, and a low estimate comes with a low error, so the interval is taken on a log scale.
    on_log_scale = 0.0
    if drop > 0:
        on_log_scale = drop * math.exp(min(margin / drop, 1.0))
    upper = max(on_log_scale, drop + margin) + slack
    return Score(
        drop=100 * float(drop),
        upper=100 * float(upper),
        samples=samples,
        standard_error=100 * float(estimate.error),
        details={key: float(value) for key, value in details.items() if math.isfinite(value)},
        notes=tuple(notes),
    )
