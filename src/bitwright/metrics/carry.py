"""Carries a drop over from the user's samples to stress samples that are too few to count changes on.

A few dozen samples may hold no close call, so a bound on their changed decisions is wide however small the
noise is. The smooth loss is steady on so few, and both grow alike with the noise and with the model's doubt.
"""

import math
from dataclasses import replace

from bitwright.metrics.base import Metric
from bitwright.metrics.metric_set import MetricSet
from bitwright.records import Score


def carried_over(metric_set: MetricSet, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """The panel's score on stress samples.

    Args:
        panel: The judges.
        own: Their score on the user's samples.
        stressed: Their score on the stress samples alone.
        loss_ratio: The smooth loss on the stress samples, over that on the user's.
    """
    if not (own.parts and stressed.parts and math.isfinite(loss_ratio)) or stressed.samples >= own.samples:
        return stressed
    each = zip(metric_set.criteria, own.parts, stressed.parts, strict=True)
    return metric_set.joined(
        [_for_judge(criterion.metric, usual, found, loss_ratio) for criterion, usual, found in each]
    )


def _for_judge(metric: Metric, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """The estimate with the tighter bound. A carried one gives way where the stress samples belie it."""
    if not metric.counts_decisions or not math.isfinite(own.upper):
        return stressed
    growth = loss_ratio ** (metric.power / 2)
    upper = growth * own.upper
    if not stressed.drop <= upper < stressed.upper:
        return stressed
    error = growth * own.standard_error
    return replace(stressed, drop=growth * own.drop, upper=upper, standard_error=error, is_carried_over=True)
