"""A rare positive: the area under the ROC curve lost, if the float model's probabilities are right."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, jackknife
from bitwright.metrics.classification.classes import log_probabilities
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.evidence import Evidence
from bitwright.records import Batch, Score, Tensors

_SUREST = 15.0  # in logits: where float32 probabilities end


def ranks_two_classes(grid: Grid, evidence: Evidence) -> bool:
    """Whether each sample, or each step of one, is scored for one class against one other."""
    return not grid.is_map and grid.scores(evidence.batches[0], evidence.outputs[0]).shape[-1] <= 2


def expected_auc(chances: Floats, scores: Floats) -> float:
    """Of the ranking by `scores`, where each sample is positive with its chance. Both are [samples]."""
    levels = np.unique(scores, return_inverse=True)[1]
    positives = np.bincount(levels, chances)
    negatives = np.bincount(levels, 1 - chances)
    with_itself = float(chances @ (1 - chances))
    in_order = positives @ (negatives.cumsum() - negatives / 2) - with_itself / 2
    pairs = positives.sum() * negatives.sum() - with_itself
    return float(in_order / pairs) if pairs > 0 else 0.5


class AucMetric(Metric):
    name = "auc"
    counts_decisions = True
    description = "AUC lost in ranking the rare class, if the float model's probabilities are right"
    gain = 0.2  # for normal logits and noise

    def __init__(self, grid: Grid, evidence: Evidence) -> None:
        if not ranks_two_classes(grid, evidence):
            raise evidence.unfit("auc", "one score, or those of two classes, for each sample")
        self.outputs = (grid.output,)
        self._grid = grid
        logits = np.concatenate(list(map(self._logits, evidence.batches, evidence.outputs)))
        self._variance = max(float(logits.var()), 0.01)

    def _logits(self, batch: Batch, outputs: Tensors) -> Floats:
        """[decisions]"""
        scores = self._grid.scores(batch, outputs)
        rows = self._grid.rows(scores, self._grid.real(batch, scores.shape[:-1]))
        log_p = log_probabilities(rows, self._grid.probabilities)
        return np.asarray((log_p[:, 1] - log_p[:, 0]).clip(-_SUREST, _SUREST))

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        return checked(self._logits(batch, outputs))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        squares = np.square(self._logits(batch, outputs) - digest)
        return float(squares.sum() / max(len(squares), 1) / self._variance)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> Floats:
        return np.stack([digest, checked(self._logits(batch, outputs))])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        wanted, found = np.concatenate(observed, axis=1)
        chances = expit(wanted)

        def lost(kept: NDArray[np.bool_]) -> float:
            return 1 - expected_auc(chances[kept], found[kept]) / expected_auc(chances[kept], wanted[kept])

        drop, error, groups = jackknife(lost, len(wanted))
        before = expected_auc(chances, wanted)
        details = {"float_expected_auc": before, "expected_auc": expected_auc(chances, found)}
        return bounded(drop, error, groups, samples, details, _slack(wanted, found, drop))


def _slack(wanted: Floats, found: Floats, drop: float) -> float:
    """What the samples may have missed: swaps of neighbours, and another sample as noisy as the worst."""
    chances = expit(wanted)
    moves = expit(found) - chances
    harms = moves * (found - wanted)  # about in proportion to what each sample adds to the drop
    if not harms.any():
        return 0.0
    pairs = max(float(chances.sum() * (1 - chances).sum()), 1.0)
    swap = float(np.abs(moves).max()) / 2 / pairs
    return UNSEEN * swap + max(drop, 0.0) * float(harms.max() / harms.sum()) / 2
