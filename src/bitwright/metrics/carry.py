"""Carries a drop over from the user's samples to stress samples that are too few to count changes on.

A few dozen samples may hold no close call, so a bound on their changed decisions is wide however small the
noise is. The smooth loss is steady on so few, and both grow alike with the noise and with the model's doubt.
"""

import math
from dataclasses import replace

from bitwright.metrics.base import Metric
from bitwright.metrics.panel import Panel
from bitwright.records import Score

_COUNTED = {
    "class",
    "answers",
    "multilabel",
    "entities",
    "iou",
    "auc",
    "agreement",
    "alarms",
    "language",
    "ctc",
}


def carried_over(panel: Panel, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """The panel's score on stress samples.

    Args:
        panel: The judges.
        own: Their score on the user's samples.
        stressed: Their score on the stress samples alone.
        loss_ratio: The smooth loss on the stress samples, over that on the user's.
    """
    if not (own.parts and stressed.parts and math.isfinite(loss_ratio)) or stressed.samples >= own.samples:
        return stressed
    each = zip(panel.judges, own.parts, stressed.parts, strict=True)
    return panel.joined([_for_judge(judge.metric, *scores, loss_ratio) for judge, *scores in each])


def _for_judge(metric: Metric, own: Score, stressed: Score, loss_ratio: float) -> Score:
    """Long inputs may hold more decisions than the user's samples do. Then their own count is the better."""
    if metric.name not in _COUNTED or not math.isfinite(own.upper) or _is_surer(stressed, own):
        return stressed
    growth = loss_ratio ** (metric.power / 2)
    return replace(
        stressed,
        drop=growth * own.drop,
        upper=max(growth * own.upper, stressed.drop),
        standard_error=growth * own.standard_error,
        is_carried_over=True,
    )


def _is_surer(score: Score, other: Score) -> bool:
    """Whether its bound is the nearer to its drop, as a multiple of that."""
    return score.drop > 0 and score.upper * other.drop <= other.upper * score.drop and other.drop > 0
