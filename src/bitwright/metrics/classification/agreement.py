"""A classifier's own label output, such as a scikit-learn model's: the share of labels that change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import bounded_score, jackknife_ratio
from bitwright.metrics.classification.classes import ClassMetric, Decisions
from bitwright.metrics.classification.low_margin import expected_changes
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors


class _Digest(NamedTuple):
    scores: list[Floats]  # the class metric's digest
    labels: Array  # [samples]


class _Observation(NamedTuple):
    decisions: Decisions
    changed: Flags  # [samples]


class AgreementMetric(Metric[_Digest, _Observation]):
    """A label says nothing of its margin, so each change counts in full.

    Few labels change, so their share is estimated from the scores behind them.

    Args:
        classifier: The metric of those scores.
        output: The name of the output that holds the labels.
    """

    name = "agreement"
    description = "the share of labels that change"
    power = 1
    gain = 0.4
    counts_decisions = True

    def __init__(self, classifier: ClassMetric, output: str) -> None:
        self.outputs = (output, *classifier.outputs)
        self._classifier = classifier
        self._label_output = output

    @property
    def covered(self) -> tuple[str, ...]:
        return (self._label_output,)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        return _Digest(self._classifier.digest(batch, outputs), outputs[self._label_output].reshape(-1))

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        return self._classifier.distance(batch, digest.scores, outputs)

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> _Observation:
        (decisions,) = self._classifier.observe(batch, digest.scores, outputs)
        return _Observation(decisions, changed=digest.labels != outputs[self._label_output].ravel())

    def score(self, observed: Sequence[_Observation], samples: int) -> Score:
        baseline = np.concatenate([batch.decisions.baseline for batch in observed])
        candidate = np.concatenate([batch.decisions.candidate for batch in observed])
        changed = np.concatenate([batch.changed for batch in observed])
        chances, slack = expected_changes(baseline, candidate)
        is_unexplained = changed & (candidate.argmax(-1) == 0)  # the best class stayed the same
        estimate = jackknife_ratio(np.where(is_unexplained, 1.0, chances), np.ones(len(changed)))
        return bounded_score(estimate, samples, {"counted_drop": 100 * changed.mean()}, slack / len(changed))


def agreement_metrics(classifier: ClassMetric, evidence: Evidence) -> list[AgreementMetric]:
    """Give a metric to each output that only names the classifier's best class for each sample."""
    if len(classifier.outputs) > 1 or evidence.floats[classifier.outputs[0]].ndim != 2:
        return []
    best_classes = []
    for batch, outputs in evidence.results():
        (log_p,) = classifier.digest(batch, outputs)
        best_classes += log_p.argmax(-1).tolist()

    metrics = []
    for spec in evidence.scored:
        if spec.last_op == "ArgMax" and _name_one_to_one(
            evidence.values_of(spec.name).tolist(), best_classes
        ):
            metrics.append(AgreementMetric(classifier, spec.name))
    return metrics


def _name_one_to_one(labels: Sequence[object], classes: Sequence[int]) -> bool:
    if len(labels) != len(classes):
        return False
    pairs = set(zip(labels, classes, strict=True))
    return 1 < len(pairs) == len(set(labels)) == len(set(classes))
