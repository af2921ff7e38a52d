"""Embeddings that score pairs: rank correlation lost between the two models' similarities."""

import numpy as np

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.bounds import bounded_score, jackknife
from bitwright.metrics.retrieval.vectors import TIE_DECIMALS, VectorMetric, Vectors
from bitwright.records import Array, Score

_BANDS = 20  # levels of similarity, which count alike. By hand
_RARE = 0.001  # the share of all pairs under which a level is rare, and counts for less. By hand
_PAIRS_IN_BAND = 1500  # that are kept of a level. By hand: it bounds the time


class SimilarityMetric(VectorMetric):
    """Compares how the two models order pairs of samples by their similarity."""

    name = "similarity"
    description = "Spearman correlation lost between the two models' pair similarities"
    gain = 0.2

    def score_order(self, vectors: Vectors, samples: int) -> Score:
        pairs = _Pairs(vectors.baseline @ vectors.baseline.T, vectors.candidate @ vectors.candidate.T)

        def share_lost(kept: Flags) -> float:
            has_both = kept[pairs.left] & kept[pairs.right]
            return pairs.correlation_lost(pairs.balanced_weights * has_both)

        estimate = jackknife(share_lost, len(vectors.candidate))
        details = {"random_pairs_drop": 100 * pairs.correlation_lost(pairs.uniform_weights)}
        return bounded_score(estimate, samples, details)


class _Pairs:
    """A sample of the pairs of samples, from both models' similarities, [samples, samples].

    Nearly all random pairs are unrelated, and the order among those is of no use to anyone. Similarity
    benchmarks and searches compare pairs over the whole range, from unrelated to nearly the same.

    Attributes:
        left: The first sample of each pair, [pairs].
        right: The second.
        uniform_weights: Weights under which the [pairs] stand for random ones.
        balanced_weights: Weights under which every level of similarity counts alike.
    """

    def __init__(self, before: Floats, after: Floats) -> None:
        left, right = np.triu_indices(len(before), 1)
        bands = _bands(before[left, right])
        band_sizes = np.bincount(bands)[bands]
        chances = np.minimum(_PAIRS_IN_BAND / band_sizes, 1)
        kept = np.random.default_rng(0).random(len(bands)) < chances

        self.left = left[kept]
        self.right = right[kept]
        self.uniform_weights = 1 / chances[kept]
        # A level that is very rare in the data counts for less, however many samples there are.
        self.balanced_weights = self.uniform_weights / np.maximum(band_sizes[kept], _RARE * len(bands))
        self._order_before = _dense_ranks(before[self.left, self.right])
        self._order_after = _dense_ranks(after[self.left, self.right])

    def correlation_lost(self, weights: Floats) -> float:
        """Compute one minus Spearman's correlation, with these weights on the [pairs]."""
        weights = weights / weights.sum()
        before = _weighted_ranks(self._order_before, weights)
        after = _weighted_ranks(self._order_after, weights)
        spread = np.sqrt((weights @ before**2) * (weights @ after**2))
        if not spread > 0:
            return 1.0
        return round(float(1 - weights @ (before * after) / spread), TIE_DECIMALS)


def _bands(similarities: Floats) -> Array:
    """Number the level of each of the [pairs], from 0. The rare extremes lie outside the `_BANDS`."""
    low, high = np.quantile(similarities, (_RARE, 1 - _RARE))
    span = high - low
    if not span > 1e-9:
        span = np.ptp(similarities)
    positions = np.clip((similarities - low) / span, -1, 2)
    return np.asarray(np.floor(positions * _BANDS).astype(np.int64) + _BANDS)


def _dense_ranks(similarities: Floats) -> Array:
    _, ranks = np.unique(similarities.round(TIE_DECIMALS), return_inverse=True)
    return ranks


def _weighted_ranks(dense_ranks: Array, weights: Floats) -> Floats:
    """Give each pair the weight below it, with half of that of its ties, centred on 0."""
    mass = np.bincount(dense_ranks, weights)
    midpoints = np.cumsum(mass) - mass / 2
    return np.asarray(midpoints[dense_ranks] - 0.5, np.float64)
