"""From what the user asked for to a metric set that leaves no output unchecked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitwright.metrics.base import Metric
from bitwright.metrics.catalog import ENTRIES, NAMES, RECOGNIZERS
from bitwright.metrics.detection.attachments import attachments
from bitwright.metrics.detection.average_precision import DetectionMetric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.guess import guess_task
from bitwright.metrics.metric_set import Criterion, MetricSet
from bitwright.metrics.signals.error import ErrorMetric, parts_of
from bitwright.metrics.signals.parts import Output, Part
from bitwright.metrics.user.custom import CustomMetric
from bitwright.metrics.user.evaluate import EvaluateMetric
from bitwright.metrics.user.function import Function, load_function
from bitwright.records import check_number
from bitwright.support.errors import InputError

MetricChoice = str | Function
"""The names of built-in metrics with commas between, a function, or FILE.py:FUNCTION."""


def is_built_in(metric: object) -> bool:
    """Tell whether this is the name of a built-in metric, or several of them with commas between."""
    return isinstance(metric, str) and all(name in ENTRIES for name in metric.split(","))


def _is_function(choice: object) -> bool:
    return callable(choice) or (isinstance(choice, str) and ".py:" in choice)


@dataclass(frozen=True)
class Goal:
    """What the user asked to keep. It is checked before any model is loaded.

    Attributes:
        metric: "auto", built-in metrics, or a function that compares the two models' outputs for a batch.
        evaluate: In place of `metric`: a function that scores a model on a whole set of samples.
        budget: For the task's metric, in percent. None means the metric's default, and infinity no limit.
        max_error: The budget of the error metric, which checks whatever the task's metric does not read.
        why: The reason that the report gives for the metric, unless it is guessed.

    Raises:
        InputError: If there is no such metric, or the options contradict each other.
    """

    metric: MetricChoice = "auto"
    evaluate: MetricChoice | None = None
    budget: float | None = None
    max_error: float | None = None
    why: str = "It was asked for."

    def __post_init__(self) -> None:
        if not (_is_function(self.metric) or is_built_in(self.metric) or self.metric == "auto"):
            raise InputError(
                f"There is no metric {self.metric!r}. Use {', '.join(NAMES)} or FILE.py:FUNCTION."
            )
        if self.evaluate is not None and not _is_function(self.evaluate):
            raise InputError(f"evaluate is {self.evaluate!r}. Give a function, or FILE.py:FUNCTION.")
        if self.evaluate is not None and self.metric != "auto":
            raise InputError("Both a metric and a function to evaluate were given. Leave one out.")
        if self.max_error is not None:
            check_number("The largest error", self.max_error)


def choose_metric(goal: Goal, evidence: Evidence) -> MetricSet:
    """Fit the metrics that the user asked for to a model, or guess them from its task.

    Args:
        goal: What the user asked to keep.
        evidence: A few runs of the float model.

    Returns:
        The task's criteria, followed by the error metric for any outputs that those do not read.

    Raises:
        InputError: If the float model gives NaN, a metric cannot apply to it, or the user's function fails.
    """
    _refuse_nan(evidence)
    metrics: list[Metric] = []
    if goal.evaluate is not None:
        metrics.append(EvaluateMetric(_loaded(goal.evaluate), evidence, _guide))
    elif _is_function(goal.metric):
        metrics.append(CustomMetric(_loaded(goal.metric), evidence, _guide))

    metric_names: Sequence[str] = ()
    why = goal.why
    if not metrics:
        metric_names, why = _built_in_names(goal, evidence)
        for name in metric_names:
            metrics += ENTRIES[name].fit(evidence)

    criteria = [_criterion(metric, goal, is_alone=len(metrics) == 1) for metric in metrics]
    if ErrorMetric.name not in metric_names:
        parts = _unchecked_parts(metrics, evidence)
        if parts:
            criteria.append(Criterion(ErrorMetric(evidence, parts), _error_budget(goal), "--max-error"))
    return MetricSet(criteria, metric_names, why)


def _refuse_nan(evidence: Evidence) -> None:
    for name in evidence.floats:
        if any(array.size and np.isnan(array.max()) for array in evidence.all_of(name)):
            raise InputError(f"The float model's output {name!r} is NaN on this data. Check its range.")


def _loaded(choice: MetricChoice) -> Function:
    return load_function(choice) if isinstance(choice, str) else choice


def _built_in_names(goal: Goal, evidence: Evidence) -> tuple[Sequence[str], str]:
    """Give the distinct names of the metrics to fit, and the reason for them."""
    if goal.metric == "auto":
        return guess_task(evidence, RECOGNIZERS)
    names = str(goal.metric).split(",")
    return list(dict.fromkeys(names)), goal.why


def _guide(evidence: Evidence) -> Metric:
    """Choose the metric whose smooth loss guides the search for a user's function."""
    if DetectionMetric.name in guess_task(evidence, RECOGNIZERS).metric_names:
        return DetectionMetric(evidence)  # the number of rows may change, which `error` cannot follow
    return ErrorMetric(evidence)


def _criterion(metric: Metric, goal: Goal, is_alone: bool) -> Criterion:
    if isinstance(metric, ErrorMetric) and goal.max_error is not None:
        # Where `error` is the only metric, both budgets are for it, and the tighter one holds.
        other_budget = math.inf
        if is_alone and goal.budget is not None:
            other_budget = goal.budget
        if goal.max_error < other_budget:
            return Criterion(metric, goal.max_error, "--max-error")
    if goal.budget is None:
        return Criterion(metric, metric.default_budget)
    return Criterion(metric, goal.budget)


def _error_budget(goal: Goal) -> float:
    """Give the budget for the outputs that the task's metrics do not read."""
    if goal.max_error is not None:
        return goal.max_error
    if goal.budget == math.inf:
        return math.inf
    return ErrorMetric.default_budget


def _unchecked_parts(metrics: Sequence[Metric], evidence: Evidence) -> list[Part]:
    """List the outputs, and the columns of outputs, that no metric reads. Caches and state are exempt."""
    uncovered = [spec.name for spec in evidence.scored]
    for metric in metrics:
        uncovered = [name for name in uncovered if name not in metric.covered]

    parts: list[Part] = []
    for metric in metrics:
        parts += [Output(name, evidence, columns) for name, columns in metric.unread.items()]
        if isinstance(metric, DetectionMetric):
            parts += attachments(metric, evidence, uncovered)

    whole_outputs = uncovered
    for part in parts:
        whole_outputs = [name for name in whole_outputs if name not in part.outputs]
    distinct = {part.name: part for part in parts}  # two metrics may leave the same columns
    return [*distinct.values(), *parts_of(whole_outputs, evidence)]
