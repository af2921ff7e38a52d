"""A rare positive: the area under the ROC curve lost, if the float model's probabilities are right."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from bitwright.metrics.arrays import Flags, Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.classification.probabilities import SUREST_LOGIT
from bitwright.metrics.evidence import Evidence
from bitwright.records import Batch, Score, Tensors

_LEAST_VARIANCE = 0.01  # of the logits, by which the loss is divided. By hand


def ranks_two_classes(grid: Grid, evidence: Evidence) -> bool:
    """Tell whether each sample, or each step of one, is scored for one class against one other."""
    return not grid.is_map and grid.scores(evidence.batches[0], evidence.outputs[0]).shape[-1] <= 2


def expected_auc(chances: Floats, scores: Floats) -> float:
    """Compute the AUC to expect of a ranking.

    Args:
        chances: Each sample's probability of being positive, [samples].
        scores: What the samples are ranked by, [samples]. A tie counts as half in order.
    """
    _, levels = np.unique(scores, return_inverse=True)
    positives = np.bincount(levels, chances)
    negatives = np.bincount(levels, 1 - chances)
    self_pairs = float(chances @ (1 - chances))  # no sample is both the positive and the negative of a pair
    pairs_in_order = positives @ (negatives.cumsum() - negatives / 2) - self_pairs / 2
    pairs = positives.sum() * negatives.sum() - self_pairs
    return float(pairs_in_order / pairs) if pairs > 0 else 0.5


class AucMetric(Metric[Floats, Floats]):
    """Compares how well the two models' scores rank the samples of a two-class grid.

    Raises:
        InputError: If the grid is a map, or has more than two classes.
    """

    name = "auc"
    description = "AUC lost in ranking the rare class, if the float model's probabilities are right"
    gain = 0.2  # for normal logits and noise
    counts_decisions = True

    def __init__(self, grid: Grid, evidence: Evidence) -> None:
        if not ranks_two_classes(grid, evidence):
            raise evidence.unfit("auc", "one score, or those of two classes, for each sample")
        self.outputs = (grid.output,)
        self._grid = grid
        logits = np.concatenate([self._logits(batch, outputs) for batch, outputs in evidence.results()])
        self._variance = max(float(logits.var()), _LEAST_VARIANCE)

    def _logits(self, batch: Batch, outputs: Tensors) -> Floats:
        """Give the log odds of the second class, [decisions]."""
        scores = self._grid.scores(batch, outputs)
        places = self._grid.real_places(batch, scores.shape[:-1])
        log_p = self._grid.log_probabilities(scores, places)
        return np.asarray((log_p[:, 1] - log_p[:, 0]).clip(-SUREST_LOGIT, SUREST_LOGIT))

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        return require_finite(self._logits(batch, outputs))

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        squares = np.square(self._logits(batch, outputs) - digest)
        return float(squares.sum() / max(len(squares), 1) / self._variance)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> Floats:
        """Return both models' logits, [2, decisions]."""
        return np.stack([digest, self.digest(batch, outputs)])

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        baseline, candidate = np.concatenate(observed, axis=1)
        chances = expit(baseline)

        def share_lost(kept: Flags) -> float:
            before = expected_auc(chances[kept], baseline[kept])
            after = expected_auc(chances[kept], candidate[kept])
            return 1 - after / before

        estimate = jackknife(share_lost, len(baseline))
        details = {
            "float_expected_auc": expected_auc(chances, baseline),
            "expected_auc": expected_auc(chances, candidate),
        }
        return bounded_score(estimate, samples, details, _slack(baseline, candidate, estimate.value))


def _slack(baseline: Floats, candidate: Floats, drop: float) -> float:
    """Allow for what the samples may have missed: swaps of neighbours, and one more as noisy as the worst."""
    chances = expit(baseline)
    moves = expit(candidate) - chances
    harms = moves * (candidate - baseline)  # about in proportion to what each sample adds to the drop
    if not harms.any():
        return 0.0
    pairs = max(float(chances.sum() * (1 - chances).sum()), 1.0)
    cost_of_swap = float(np.abs(moves).max()) / 2 / pairs
    worst_share = float(harms.max() / harms.sum())
    return UNSEEN * cost_of_swap + max(drop, 0.0) * worst_share / 2
