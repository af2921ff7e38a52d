"""Adds the judges of the rare classes, where a mean over all decisions would not see them."""

from bitwright.metrics.base import Metric
from bitwright.metrics.classification.auc import AucMetric, ranks_two_classes
from bitwright.metrics.classification.classes import ClassMetric
from bitwright.metrics.classification.grids import Balance, Grid, balance_of
from bitwright.metrics.classification.iou import IouMetric
from bitwright.metrics.classification.multilabel import MultilabelMetric
from bitwright.metrics.evidence import Evidence


def rare_class_metrics(metric: Metric, evidence: Evidence) -> list[Metric]:
    """What should be judged beside this metric. There is nothing where the classes are balanced."""
    if isinstance(metric, MultilabelMetric):
        return _beside_labels(metric.grid, evidence)
    if isinstance(metric, ClassMetric) and len(metric.grids) == 1:  # a span's classes are places in a text
        return _beside_classes(metric.grids[0], evidence)
    return []


def _beside_classes(grid: Grid, evidence: Evidence) -> list[Metric]:
    balance = balance_of(grid, evidence)
    if grid.is_map:
        return [_iou(grid, balance)] if balance.is_uneven else []
    metrics: list[Metric] = []
    if balance.is_ruled and balance.shows_rare_classes:
        metrics.append(_iou(grid, balance))
    if balance.is_ruled and ranks_two_classes(grid, evidence):
        metrics.append(AucMetric(grid, evidence))
    return metrics


def _beside_labels(grid: Grid, evidence: Evidence) -> list[Metric]:
    """F1 counts no background, so only one label that rules the others hides anything from it."""
    if grid.scores(evidence.batches[0], evidence.outputs[0]).shape[-2] == 1:
        return []
    balance = balance_of(grid, evidence)
    hidden = balance.is_uneven if grid.is_map else balance.is_ruled and balance.shows_rare_classes
    return [IouMetric(grid, ruling=0)] if hidden else []


def _iou(grid: Grid, balance: Balance) -> IouMetric:
    return IouMetric(grid, balance.commonest if balance.is_ruled else None)


def iou_alone(evidence: Evidence) -> Metric:
    classes = ClassMetric(evidence)
    metric = _iou(classes.grids[0], balance_of(classes.grids[0], evidence))
    metric.unread = classes.unread
    return metric


def auc_alone(evidence: Evidence) -> Metric:
    classes = ClassMetric(evidence)
    metric = AucMetric(classes.grids[0], evidence)
    metric.unread = classes.unread
    return metric
