"""Embeddings that score pairs: rank correlation lost between the two models' similarities."""

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import Floats, bounded, jackknife
from bitwright.metrics.retrieval.vectors import VectorMetric, Vectors
from bitwright.records import Score

# All by hand: levels of similarity, the share of pairs that makes a level rare, and a cap that bounds time.
_BANDS, _RARE, _PAIRS_IN_BAND = 20, 0.001, 1500


class SimilarityMetric(VectorMetric):
    name = "similarity"
    description = "Spearman correlation lost between the two models' pair similarities"
    gain = 0.2

    def score_order(self, vectors: Vectors, samples: int) -> Score:
        pairs = _Pairs(vectors.wanted @ vectors.wanted.T, vectors.found @ vectors.found.T)
        estimate = jackknife(
            lambda kept: pairs.lost(kept[pairs.left] & kept[pairs.right]), len(vectors.found)
        )
        unweighted = pairs.lost(np.ones(len(pairs.left), bool), level=False)
        return bounded(*estimate, samples, {"random_pairs_drop": 100 * unweighted})


class _Pairs:
    """Pairs of samples, weighted so that every level of similarity counts alike.

    Nearly all random pairs are unrelated, and the order among those is of no use to anyone. Similarity
    benchmarks and searches compare pairs over the whole range, from unrelated to nearly the same.
    """

    def __init__(self, before: Floats, after: Floats) -> None:
        left, right = np.triu_indices(len(before), 1)
        similarity = before[left, right]
        low, high = np.quantile(similarity, (_RARE, 1 - _RARE))
        share = (similarity - low) / (high - low if high - low > 1e-9 else np.ptp(similarity))
        band = np.floor(np.clip(share, -1, 2) * _BANDS).astype(np.int64) + _BANDS
        counts = np.bincount(band)[band]
        chance = np.minimum(_PAIRS_IN_BAND / counts, 1)
        kept = np.random.default_rng(0).random(len(band)) < chance
        self.left, self.right = left[kept], right[kept]
        self._uniform = 1 / chance[kept]
        # A level that is very rare in the data counts for less, however many samples there are.
        self._level = self._uniform / np.maximum(counts[kept], _RARE * len(band))
        # Rounding makes ties of pairs that differ only by the order of a sum.
        sides = (side[self.left, self.right].round(12) for side in (before, after))
        self._places = [np.unique(side, return_inverse=True)[1] for side in sides]

    def lost(self, kept: NDArray[np.bool_], level: bool = True) -> float:
        weight = (self._level if level else self._uniform) * kept
        weight = weight / weight.sum()
        ranks = []
        for place in self._places:
            mass = np.bincount(place, weight)
            ranks.append((np.cumsum(mass) - mass / 2)[place] - 0.5)
        spread = np.sqrt((weight @ ranks[0] ** 2) * (weight @ ranks[1] ** 2))
        return round(float(1 - weight @ (ranks[0] * ranks[1]) / spread), 12) if spread > 0 else 1.0
