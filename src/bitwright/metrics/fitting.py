"""The two usual ways to fit a metric to a model: once for all its outputs, or once for each of its heads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from bitwright.metrics.base import Metric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.guess_output import guess_output

Fit = Callable[[Evidence], Sequence[Metric]]
"""Builds one or more metrics for a model, the leading one first. It raises InputError if none applies."""

HeadMetric = TypeVar("HeadMetric", bound=Metric)


def once(build: Callable[[Evidence], Metric]) -> Fit:
    """Fit a single metric, which picks its own outputs."""
    return lambda evidence: [build(evidence)]


def for_each_head(
    build: Callable[[Evidence], HeadMetric],
    task: str,
    extras: Sequence[Callable[[HeadMetric, Evidence], Sequence[Metric]]] = (),
) -> Fit:
    """Fit a metric to each output that looks like its task, since a model may have several heads.

    Args:
        build: Makes the metric, for an output that it picks from the evidence. If no output looks like the
            task, it picks among them all.
        task: The name by which `guess_output` calls such an output.
        extras: Each gives further metrics that go with one head's, such as those of its rare classes.
    """

    def fit(evidence: Evidence) -> Sequence[Metric]:
        heads = _head_metrics(build, task, evidence)
        metrics: list[Metric] = list(heads)
        for extra in extras:
            for head in heads:
                metrics += extra(head, evidence)
        return metrics

    return fit


def _head_metrics(build: Callable[[Evidence], HeadMetric], task: str, evidence: Evidence) -> list[HeadMetric]:
    tasks_by_head = {}
    for output in evidence.floats:
        guess = guess_output(evidence, output)
        if guess and task in guess.metric_names:
            tasks_by_head[output] = guess.metric_names
    if not tasks_by_head:
        return [build(evidence)]

    first = build(evidence.only(*tasks_by_head))
    metrics = [first]
    for output, tasks in tasks_by_head.items():
        # Only an output that can be nothing else is spared the error metric.
        if output not in first.outputs and tasks == (task,):
            metrics.append(build(evidence.only(output)))
    return metrics
