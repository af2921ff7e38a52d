"""A classifier's own label output, such as a scikit-learn model's: the share of labels that change."""

from collections.abc import Sequence

import numpy as np

from bitwright.metrics.base import Floats, Metric, bounded, ratio
from bitwright.metrics.classification.classes import ClassMetric, Decisions
from bitwright.metrics.classification.low_margin import expected_changes
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_Digest = tuple[list[Floats], Array]


def label_outputs(classes: ClassMetric, evidence: Evidence) -> list[str]:
    """The outputs that only name each sample's best class."""
    if len(classes.outputs) > 1 or evidence.floats[classes.outputs[0]].ndim != 2:
        return []
    digests = map(classes.digest, evidence.batches, evidence.outputs)
    best, found = np.concatenate([rows.argmax(-1) for (rows,) in digests]).tolist(), []
    for name in (spec.name for spec in evidence.scored if spec.last_op == "ArgMax"):
        named = np.concatenate([each.reshape(-1) for each in evidence.all_of(name)]).tolist()
        pairs = set(zip(named, best, strict=False))
        if len(named) == len(best) and 1 < len(pairs) == len(set(named)) == len(set(best)):
            found.append(name)
    return found


class AgreementMetric(Metric):
    """A label says nothing of how close the call was, so each change counts in full.

    Few change, so their share is estimated from the scores behind them.
    """

    name = "agreement"
    counts_decisions = True
    description = "the share of labels that change"
    power, gain = 1, 0.4

    def __init__(self, classes: ClassMetric, output: str) -> None:
        self._classes, self.outputs = classes, (output, *classes.outputs)

    @property
    def judged(self) -> tuple[str, ...]:
        return self.outputs[:1]

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        return self._classes.digest(batch, outputs), outputs[self.outputs[0]].reshape(-1)

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        return self._classes.distance(batch, digest[0], outputs)

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> tuple[Decisions, Array]:
        return self._classes.observe(batch, digest[0], outputs)[0], digest[1] != outputs[
            self.outputs[0]
        ].ravel()

    def score(self, observed: Sequence[tuple[Decisions, Array]], samples: int) -> Score:
        wanted, found = np.concatenate([(x.wanted, x.found) for x, _ in observed], axis=1)
        changed = np.concatenate([each for _, each in observed])
        expected, slack = expected_changes(wanted, found)
        unexplained = changed & (found.argmax(-1) == 0)
        estimate = ratio(np.maximum(expected, unexplained), np.ones(len(changed)))
        return bounded(*estimate, samples, {"counted_drop": 100 * changed.mean()}, slack / len(changed))
