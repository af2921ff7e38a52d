"""Chooses the metrics of the rare classes, where a mean over all decisions would not see them."""

from bitwright.metrics.base import Metric
from bitwright.metrics.classification.auc import AucMetric, ranks_two_classes
from bitwright.metrics.classification.balance import balance_of
from bitwright.metrics.classification.classes import ClassMetric
from bitwright.metrics.classification.iou import IouMetric
from bitwright.metrics.classification.multilabel import MultilabelMetric
from bitwright.metrics.evidence import Evidence


def rare_class_metrics(classifier: ClassMetric, evidence: Evidence) -> list[Metric]:
    """List the metrics to check beside a classifier's. There are none where its classes are balanced."""
    if len(classifier.grids) > 1:  # a span's classes are places in a text
        return []
    grid = classifier.grids[0]
    balance = balance_of(grid, evidence)
    if grid.is_map:
        return [IouMetric(grid, balance.dominant)] if balance.is_uneven else []
    metrics: list[Metric] = []
    if balance.is_dominated and balance.shows_rare_classes:
        metrics.append(IouMetric(grid, balance.dominant))
    if balance.is_dominated and ranks_two_classes(grid, evidence):
        metrics.append(AucMetric(grid, evidence))
    return metrics


def rare_label_metrics(multilabel: MultilabelMetric, evidence: Evidence) -> list[Metric]:
    """List the metrics to check beside a multilabel one.

    F1 counts no background, so only a label that dominates the other labels hides anything from it.
    """
    grid = multilabel.grid
    labels = grid.scores(evidence.batches[0], evidence.outputs[0]).shape[-2]
    if labels == 1:
        return []
    balance = balance_of(grid, evidence)
    has_rare_labels = balance.is_dominated and balance.shows_rare_classes
    hides_labels = balance.is_uneven if grid.is_map else has_rare_labels
    return [IouMetric(grid, background=0)] if hides_labels else []


def iou_alone(evidence: Evidence) -> IouMetric:
    """Fit the IoU metric in place of the class metric, to the output and columns that that would read."""
    classifier = ClassMetric(evidence)
    grid = classifier.grids[0]
    metric = IouMetric(grid, balance_of(grid, evidence).dominant)
    metric.unread = classifier.unread
    return metric


def auc_alone(evidence: Evidence) -> AucMetric:
    """Fit the AUC metric in place of the class metric, to the output and columns that that would read."""
    classifier = ClassMetric(evidence)
    metric = AucMetric(classifier.grids[0], evidence)
    metric.unread = classifier.unread
    return metric
