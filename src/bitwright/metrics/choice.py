"""From what the user asked for to a panel of judges, such that no output is without one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitwright.metrics.base import Metric
from bitwright.metrics.classification.agreement import AgreementMetric, label_outputs
from bitwright.metrics.classification.answers import AnswerMetric, finds_answers
from bitwright.metrics.classification.classes import ClassMetric
from bitwright.metrics.classification.entities import EntitiesMetric
from bitwright.metrics.classification.multilabel import MultilabelMetric
from bitwright.metrics.classification.rare import auc_alone, iou_alone, rare_class_metrics
from bitwright.metrics.detection.attachments import attachments
from bitwright.metrics.detection.average_precision import DetectionMetric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.guess import guess, guess_output
from bitwright.metrics.language.ctc import CtcMetric
from bitwright.metrics.language.generation import GenerationMetric
from bitwright.metrics.language.perplexity import PerplexityMetric
from bitwright.metrics.language.speech import generation_metrics
from bitwright.metrics.metric_set import Criterion, MetricSet
from bitwright.metrics.retrieval.rank import RankMetric
from bitwright.metrics.retrieval.search import SearchMetric
from bitwright.metrics.retrieval.similarity import SimilarityMetric
from bitwright.metrics.signals.audio import AudioMetric
from bitwright.metrics.signals.error import ErrorMetric, parts_of
from bitwright.metrics.signals.parts import Output, Part
from bitwright.metrics.signals.residual import residual_metrics
from bitwright.metrics.user.custom import CustomMetric, Function, load_function
from bitwright.metrics.user.evaluate import EvaluateMetric
from bitwright.records import check_number
from bitwright.support.errors import InputError

_METRICS: dict[str, Callable[[Evidence], Metric]] = {
    "class": ClassMetric,
    "accuracy": ClassMetric,
    "iou": iou_alone,
    "auc": auc_alone,
    "multilabel": MultilabelMetric,
    "entities": EntitiesMetric,
    "search": SearchMetric,
    "similarity": SimilarityMetric,
    "perplexity": PerplexityMetric,
    "generation": GenerationMetric,
    "error": ErrorMetric,
    "detection": DetectionMetric,
    "ctc": CtcMetric,
    "audio": AudioMetric,
    "rank": RankMetric,
}
_USES_OF_EMBEDDINGS = ("search", "similarity")
_USES_OF_CLASSES = ("accuracy", "iou", "auc")
_TASKS = dict.fromkeys(_USES_OF_EMBEDDINGS, "embedding") | dict.fromkeys(_USES_OF_CLASSES, "class")
NAMES = ("auto", "embedding", *_METRICS, "residual")
MetricChoice = str | Function


def is_built_in(metric: object) -> bool:
    """Whether this is the name of a metric, or several with commas between."""
    return isinstance(metric, str) and set(metric.split(",")) <= set(NAMES) - {"auto"}


def _is_function(given: object) -> bool:
    return callable(given) or (isinstance(given, str) and ".py:" in given)


@dataclass(frozen=True)
class Goal:
    """What the user asked to keep. It is checked before any model is loaded."""

    metric: MetricChoice = "auto"
    evaluate: MetricChoice | None = None
    budget: float | None = None
    """For the task's metric, in percent: None for the metric's own, and infinite for none."""
    max_error: float | None = None
    """For the error metric, which judges what that metric does not read."""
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


def _fitted(name: str, evidence: Evidence) -> list[Metric]:
    """The metric, once for each output that reads as its task: a model may have several heads."""
    if name == "generation":
        return generation_metrics(evidence)
    if name in ("error", "detection", "perplexity"):
        return [_METRICS[name](evidence)]
    if name == "embedding":
        return [metric for use in _USES_OF_EMBEDDINGS for metric in _fitted(use, evidence)]
    if name == "residual":
        return residual_metrics(evidence)
    if name == "class" and finds_answers(evidence):
        return [AnswerMetric(evidence)]
    task = _TASKS.get(name, name)
    guesses = {output: guess_output(evidence, output) for output in evidence.floats}
    heads = [output for output, found in guesses.items() if found and task in found.metric_names.split(",")]
    first = _METRICS[name](evidence.only(*heads) if heads else evidence)
    # Only an output that can be nothing else is spared the error metric.
    more = (x for x in heads if x not in first.outputs and (own := guesses[x]) and own.metric_names == task)
    found = [first, *(_METRICS[name](evidence.only(output)) for output in more)]
    classes = [metric for metric in found if isinstance(metric, ClassMetric)]
    labels = [AgreementMetric(x, label) for x in classes for label in label_outputs(x, evidence)]
    rare = [each for metric in found if name != "accuracy" for each in rare_class_metrics(metric, evidence)]
    return [*found, *labels, *rare]


def _guide(evidence: Evidence) -> Metric:
    """For a user's function. A detector's rows may change their number, which `error` cannot follow."""
    return (DetectionMetric if "detection" in guess(evidence).metric_names.split(",") else ErrorMetric)(
        evidence
    )


def _left_over(metrics: list[Metric], evidence: Evidence) -> list[Part]:
    """The outputs, and the columns of outputs, that no metric reads. Caches and state are exempt."""
    judged, parts = {name for metric in metrics for name in metric.judged}, list[Part]()
    others = [spec.name for spec in evidence.scored if spec.name not in judged]
    for metric in metrics:
        parts += [Output(name, evidence, columns) for name, columns in metric.unread.items()]
        if isinstance(metric, DetectionMetric):
            parts += attachments(metric, evidence, others)
    attached = {name for part in parts for name in part.outputs}
    distinct = {part.name: part for part in parts}.values()  # two readings may leave the same columns
    return [*distinct, *parts_of([name for name in others if name not in attached], evidence)]


def _judge(metric: Metric, goal: Goal, alone: bool) -> Criterion:
    """Where `error` is the only metric, both budgets are for it."""
    most = goal.budget if alone and goal.budget is not None else math.inf
    if isinstance(metric, ErrorMetric) and goal.max_error is not None and goal.max_error < most:
        return Criterion(metric, goal.max_error, "--max-error")
    return Criterion(metric, metric.default_budget if goal.budget is None else goal.budget)


def choose_metric(goal: Goal, evidence: Evidence) -> MetricSet:
    for name in evidence.floats:
        if any(array.size and np.isnan(array.max()) for array in evidence.all_of(name)):
            raise InputError(f"The float model's output {name!r} is NaN on this data. Check its range.")
    metrics: list[Metric]
    if _is_function(given := goal.metric if goal.evaluate is None else goal.evaluate):
        kind = CustomMetric if goal.evaluate is None else EvaluateMetric
        metrics = [kind(load_function(given) if isinstance(given, str) else given, evidence, _guide)]
        metric_names, why = [], goal.why
    else:
        names, why = guess(evidence) if given == "auto" else (str(given), goal.why)
        metric_names = list(dict.fromkeys(names.split(",")))
        metrics = [metric for name in metric_names for metric in _fitted(name, evidence)]
    criteria = [_judge(metric, goal, alone=len(metrics) == 1) for metric in metrics]
    if "error" not in metric_names and (parts := _left_over(metrics, evidence)):
        usual = math.inf if goal.budget == math.inf else ErrorMetric.default_budget
        budget = usual if goal.max_error is None else goal.max_error
        criteria.append(Criterion(ErrorMetric(evidence, parts), budget, "--max-error"))
    return MetricSet(criteria, metric_names, why)
