"""From what the user asked for to a panel of judges, such that no output is without one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitwright.errors import InputError
from bitwright.metrics.agreement import AgreementMetric, label_outputs
from bitwright.metrics.answers import AnswerMetric, finds_answers
from bitwright.metrics.attachments import attachments
from bitwright.metrics.audio import AudioMetric
from bitwright.metrics.base import Metric
from bitwright.metrics.classes import ClassMetric
from bitwright.metrics.ctc import CtcMetric
from bitwright.metrics.custom import CustomMetric, Function, load_function
from bitwright.metrics.detection import DetectionMetric
from bitwright.metrics.entities import EntitiesMetric
from bitwright.metrics.error import ErrorMetric, parts_of
from bitwright.metrics.evaluate import EvaluateMetric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.generation import GenerationMetric
from bitwright.metrics.guess import guess, guess_output
from bitwright.metrics.multilabel import MultilabelMetric
from bitwright.metrics.panel import Judge, Panel
from bitwright.metrics.parts import Output, Part
from bitwright.metrics.perplexity import PerplexityMetric
from bitwright.metrics.rank import RankMetric
from bitwright.metrics.rare import auc_alone, iou_alone, rare_class_metrics
from bitwright.metrics.residual import residual_metrics
from bitwright.metrics.search import SearchMetric
from bitwright.metrics.similarity import SimilarityMetric
from bitwright.metrics.speech import generation_metrics
from bitwright.records import check_number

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
    heads = [output for output, found in guesses.items() if found and task in found.readings.split(",")]
    first = _METRICS[name](evidence.only(*heads) if heads else evidence)
    # Only an output that can be nothing else is spared the error metric.
    more = (x for x in heads if x not in first.outputs and (own := guesses[x]) and own.readings == task)
    found = [first, *(_METRICS[name](evidence.only(output)) for output in more)]
    classes = [metric for metric in found if isinstance(metric, ClassMetric)]
    labels = [AgreementMetric(x, label) for x in classes for label in label_outputs(x, evidence)]
    rare = [each for metric in found if name != "accuracy" for each in rare_class_metrics(metric, evidence)]
    return [*found, *labels, *rare]


def _guide(evidence: Evidence) -> Metric:
    """For a user's function. A detector's rows may change their number, which `error` cannot follow."""
    return (DetectionMetric if "detection" in guess(evidence).readings.split(",") else ErrorMetric)(evidence)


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


def _judge(metric: Metric, goal: Goal, alone: bool) -> Judge:
    """Where `error` is the only metric, both budgets are for it."""
    most = goal.budget if alone and goal.budget is not None else math.inf
    if isinstance(metric, ErrorMetric) and goal.max_error is not None and goal.max_error < most:
        return Judge(metric, goal.max_error, "--max-error")
    return Judge(metric, metric.default_budget if goal.budget is None else goal.budget)


def choose_metric(goal: Goal, evidence: Evidence) -> Panel:
    for name in evidence.floats:
        if any(array.size and np.isnan(array.max()) for array in evidence.all_of(name)):
            raise InputError(f"The float model's output {name!r} is NaN on this data. Check its range.")
    metrics: list[Metric]
    if _is_function(given := goal.metric if goal.evaluate is None else goal.evaluate):
        kind = CustomMetric if goal.evaluate is None else EvaluateMetric
        metrics = [kind(load_function(given) if isinstance(given, str) else given, evidence, _guide)]
        readings, why = [], goal.why
    else:
        names, why = guess(evidence) if given == "auto" else (str(given), goal.why)
        readings = list(dict.fromkeys(names.split(",")))
        metrics = [metric for name in readings for metric in _fitted(name, evidence)]
    judges = [_judge(metric, goal, alone=len(metrics) == 1) for metric in metrics]
    if "error" not in readings and (parts := _left_over(metrics, evidence)):
        usual = math.inf if goal.budget == math.inf else ErrorMetric.default_budget
        budget = usual if goal.max_error is None else goal.max_error
        judges.append(Judge(ErrorMetric(evidence, parts), budget, "--max-error"))
    return Panel(judges, readings, why)
