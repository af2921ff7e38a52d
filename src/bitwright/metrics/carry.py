"""Carries a drop over from the user's samples to stress samples that are too few to count changes on.

A few dozen samples may hold no low-margin decision, so a bound on their changed decisions is wide however
small the noise is. The smooth loss is steady on so few, and both grow alike with the noise and with the
model's uncertainty.
"""

import math
from dataclasses import replace

from bitwright.metrics.base import Metric
from bitwright.metrics.metric_set import MetricSet
from bitwright.records import Score


def carried_over(metric_set: MetricSet, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """Give the best estimate of a candidate's score on stress samples.

    Args:
        metric_set: The criteria.
        own: Their score on the user's own samples.
        stressed: Their score on the stress samples alone.
        loss_ratio: The smooth loss on the stress samples, over that on the user's.

    Returns:
        `stressed`, with a part replaced wherever carrying it over gives a tighter bound.
    """
    can_carry = own.parts and stressed.parts and math.isfinite(loss_ratio)
    if not can_carry or stressed.samples >= own.samples:
        return stressed
    parts = []
    for criterion, own_part, stressed_part in zip(
        metric_set.criteria, own.parts, stressed.parts, strict=True
    ):
        parts.append(_tighter(criterion.metric, own_part, stressed_part, loss_ratio))
    return metric_set.joined(parts)


def _tighter(metric: Metric, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """Pick the estimate with the tighter bound, unless the stress samples belie the carried one."""
    if not metric.counts_decisions or not math.isfinite(own.upper):
        return stressed
    growth = loss_ratio ** (metric.power / 2)
    upper = growth * own.upper
    if not stressed.drop <= upper < stressed.upper:
        return stressed
    error = growth * own.standard_error
    return replace(stressed, drop=growth * own.drop, upper=upper, standard_error=error, is_carried_over=True)
