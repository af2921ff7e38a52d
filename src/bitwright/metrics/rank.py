"""Rerankers: rank correlation lost between the two models' scores."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from bitwright.metrics.base import Floats, Metric, bounded, checked, jackknife
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors


def _spearman(left: Array, right: Array) -> float:
    first, second = (ranks - ranks.mean() for ranks in (rankdata(left), rankdata(right)))
    spread = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / spread) if spread else float(np.array_equal(first, second))


class RankMetric(Metric):
    name = "rank"
    description = "Spearman correlation lost between the two models' scores"

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("rank", (1, 2), "logit", "score"),)
        examples = evidence.all_of(self.outputs[0])
        self._variance = float(np.concatenate(list(map(self._scores, examples))).var()) or 1.0

    @staticmethod
    def _scores(array: Array) -> Floats:
        """[samples]. Two classes, irrelevant and relevant, rank by their difference."""
        array = array.astype(np.float64)
        return array[:, 1] - array[:, 0] if array.shape[1:] == (2,) else array.reshape(-1)

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        return self._scores(outputs[self.outputs[0]])

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return float(np.mean((self.digest(batch, outputs) - digest) ** 2) / self._variance)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> Floats:
        label = batch.label
        if label is None or label.size != digest.size or label.dtype.kind not in "biuf":
            label = np.full(digest.size, np.nan)
        return np.stack([digest, checked(self.digest(batch, outputs)), label.reshape(-1)], axis=1)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        wanted, found, label = np.concatenate(observed).T
        drop, error, groups = jackknife(lambda kept: 1 - _spearman(wanted[kept], found[kept]), len(wanted))
        details = {"largest_score_change": float(np.abs(found - wanted).max())}
        if (known := np.isfinite(label)).sum() > 2:
            details["float_spearman"] = _spearman(wanted[known], label[known])
            details["spearman"] = _spearman(found[known], label[known])
        return bounded(drop, error, groups, samples, details)
