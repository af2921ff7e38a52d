"""Embeddings that search: the share of NDCG@10 lost, estimated without labels.

A count of changed ranks among a few hundred samples is noisy, and grows with the collection. How far each
query's scores move, as a share of their spread, does neither. So that is measured, and the NDCG@10 that it
costs is computed for one reference collection.
"""

import math
from functools import cache

import numpy as np
from scipy.special import expit, gammaln

from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.bounds import bounded_score, jackknife
from bitwright.metrics.retrieval.vectors import VectorMetric, Vectors
from bitwright.records import Array, Score
from bitwright.records.judgments import is_judgment

# The reference collection is modelled on Cranfield's (Cleverdon 1967), as all-MiniLM-L6-v2 scores it.
_DOCUMENTS = 1400  # as many as Cranfield's
# A document with the standard score z is relevant with the chance logistic(_SLOPE * z + _OFFSET).
_SLOPE = 1.17  # fitted on Cranfield's judgments
_OFFSET = -5.4  # fitted with it
_SKEW = 0.5  # of a query's scores. benchmarks/labelled.py holds the estimate against the labelled loss
_SCORE_GRID = np.linspace(-3.9, 9, 500)  # standard scores to sum over. With that skew, none is under -4
_NOISE_GRID = np.geomspace(0.05, 20, 30)  # deviations of the noise, between which the loss is interpolated
_LEAST_CORRELATION = 1e-3  # a floor that keeps the noise's variance finite
_LEAST_OF_EACH = 4  # queries and documents; with fewer, every sample serves as both. By hand
_RANKS = np.arange(10)
_DISCOUNTS = 1 / np.log2(_RANKS + 2)


def _expected_dcg(noise: float) -> float:
    """Compute a query's DCG@10 in the reference collection, under normal noise of this deviation."""
    scores = _SCORE_GRID
    shape = 4 / _SKEW**2  # of the gamma distribution with that skew
    unscaled = shape + scores * math.sqrt(shape)
    shares = np.exp((shape - 1) * np.log(unscaled) - unscaled)
    shares /= shares.sum()

    moves = np.exp(-0.5 * ((scores[:, None] - scores) / max(noise, 1e-9)) ** 2)  # [to, from]
    moves /= moves.sum(axis=0)
    documents = _DOCUMENTS * moves @ shares
    relevant = _DOCUMENTS * moves @ (shares * expit(_SLOPE * scores + _OFFSET))

    # A document's rank is the number that score higher, which has a Poisson distribution.
    at_least_as_high = np.cumsum(documents[::-1])[::-1]
    higher = (at_least_as_high - documents / 2)[:, None]
    rank_chances = np.exp(_RANKS * np.log(higher) - higher - gammaln(_RANKS + 1))
    return float(relevant @ rank_chances @ _DISCOUNTS)


@cache
def _loss_curve() -> tuple[Floats, Floats]:
    """Tabulate variances of the noise, and the share of DCG@10 that each costs."""
    deviations = np.append(0, _NOISE_GRID)
    dcg = np.array([_expected_dcg(deviation) for deviation in deviations])
    return deviations**2, 1 - dcg / dcg[0]


def ndcg_lost(before: Floats, after: Floats, counted: Flags) -> float:
    """Estimate the share of NDCG@10 that the reference collection loses if its scores move as these did.

    Args:
        before: The float model's scores, [queries, documents].
        after: The candidate's.
        counted: Which of those count.
    """
    counts = np.maximum(counted.sum(axis=1, keepdims=True), 1)

    def standardized(scores: Floats) -> Floats:
        means = (scores * counted).sum(axis=1, keepdims=True) / counts
        centred = (scores - means) * counted
        return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12))

    squared_moves = np.square(standardized(before) - standardized(after)).sum(axis=1)
    mean_move = float(squared_moves[counted.any(axis=1)].mean())
    correlation = max(1 - mean_move / 2, _LEAST_CORRELATION)
    noise_variance = 1 / correlation**2 - 1
    variances, losses = _loss_curve()
    return float(np.interp(noise_variance, variances, losses))


def _queries_and_documents(vectors: Vectors) -> tuple[Flags, Flags]:
    """Flag the [samples] that serve as queries, and those that serve as documents."""
    if vectors.label is not None and is_judgment(vectors.label):
        is_query = vectors.label["is_query"]
        if min(is_query.sum(), (~is_query).sum()) >= _LEAST_OF_EACH:
            return is_query, ~is_query
    every_sample = np.ones(len(vectors.baseline), bool)
    return every_sample, every_sample


def _gains(judgments: Array, document_ids: Array) -> Floats:
    """Spread the judgments of [queries] into a table, [queries, documents]."""
    gains = np.zeros((len(judgments), len(document_ids)))
    for query, judgment in enumerate(judgments):
        gains[query] = (document_ids[:, None] == judgment["documents"]) @ judgment["gains"]
    return gains


def _labelled_ndcg(gains: Floats, scores: Floats) -> float:
    """Average NDCG@10 over the queries that have a relevant document. Both are [queries, documents]."""
    discounts = _DISCOUNTS[: gains.shape[1]]

    def dcg(order_by: Floats) -> Floats:
        best = np.argsort(-order_by, axis=1, kind="stable")[:, : len(discounts)]
        return np.asarray(np.take_along_axis(gains, best, axis=1) @ discounts)

    has_relevant = gains.any(axis=1)
    return float(np.mean(dcg(scores)[has_relevant] / dcg(gains)[has_relevant]))


class SearchMetric(VectorMetric):
    """Compares how the two models' queries score their documents."""

    name = "search"
    description = "the NDCG@10 that a search is estimated to lose"

    def score_order(self, vectors: Vectors, samples: int) -> Score:
        queries, documents = _queries_and_documents(vectors)
        before = vectors.baseline[queries] @ vectors.baseline[documents].T
        after = vectors.candidate[queries] @ vectors.candidate[documents].T
        in_float_index = vectors.candidate[queries] @ vectors.baseline[documents].T
        # No text searches for itself.
        is_other = np.flatnonzero(queries)[:, None] != np.flatnonzero(documents)

        details = {"float_index_drop": 100 * ndcg_lost(before, in_float_index, is_other)}
        if not queries.all() and vectors.label is not None and vectors.ids is not None:
            details["queries"] = float(queries.sum())
            details["documents"] = float(documents.sum())
            gains = _gains(vectors.label[queries], vectors.ids[documents])
            if gains.any():
                details["float_label_ndcg_at_10"] = _labelled_ndcg(gains, before)
                details["label_ndcg_at_10"] = _labelled_ndcg(gains, after)

        def share_lost(kept: Flags) -> float:
            return ndcg_lost(before, after, is_other & kept[queries, None] & kept[documents])

        return bounded_score(jackknife(share_lost, len(vectors.baseline)), samples, details)
