"""Embeddings that search: the share of NDCG@10 lost, estimated without labels.

A count of changed ranks among a few hundred samples is noisy, and grows with the collection. How far each
query's scores move, as a share of their spread, does neither. So that is measured, and the NDCG@10 that it
costs is computed for one reference collection.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, gammaln

from bitwright.metrics.base import Floats, bounded, jackknife
from bitwright.metrics.retrieval.vectors import VectorMetric, Vectors
from bitwright.records import Array, Score
from bitwright.records.judgments import is_judgment

# The reference collection is modelled on Cranfield's (Cleverdon 1967), as all-MiniLM-L6-v2 scores it. A
# document with the standard score z is relevant with the chance logistic(_SLOPE * z + _OFFSET).
_DOCUMENTS = 1400
_SLOPE = 1.17
_OFFSET = -5.4
_SKEW = 0.5  # of a query's scores. benchmarks/labelled.py holds the estimate against the labelled loss
_RANKS = np.arange(10)
_DISCOUNTS = 1 / np.log2(_RANKS + 2)
_LEAST_OF_EACH = 4  # queries and documents; with fewer, every sample serves as both
Flags = NDArray[np.bool_]


def _expected_dcg(noise: float) -> float:
    """A query's DCG@10 in the reference collection, if normal noise of this deviation moves its scores."""
    scores = np.linspace(-3.9, 9, 500)
    shape = 4 / _SKEW**2  # of the gamma distribution with that skew
    unscaled = shape + scores * math.sqrt(shape)
    share = np.exp((shape - 1) * np.log(unscaled) - unscaled)
    share /= share.sum()
    moves = np.exp(-0.5 * ((scores[:, None] - scores) / max(noise, 1e-9)) ** 2)  # [to, from]
    moves /= moves.sum(axis=0)
    documents = _DOCUMENTS * moves @ share
    relevant = _DOCUMENTS * moves @ (share * expit(_SLOPE * scores + _OFFSET))
    # A document's rank is the number that score higher, which has a Poisson distribution.
    higher = (np.cumsum(documents[::-1])[::-1] - documents / 2)[:, None]
    rank_chances = np.exp(_RANKS * np.log(higher) - higher - gammaln(_RANKS + 1))
    return float(relevant @ rank_chances @ _DISCOUNTS)


@cache
def _loss_curve() -> tuple[Floats, Floats]:
    """Variances of the noise, and the share of DCG@10 that each costs."""
    deviations = np.append(0, np.geomspace(0.05, 20, 30))
    kept = np.array([_expected_dcg(deviation) for deviation in deviations])
    return deviations**2, 1 - kept / kept[0]


def ndcg_lost(before: Floats, after: Floats, counted: Flags) -> float:
    """The share of NDCG@10 that the reference collection loses if its scores move as these did.

    Args:
        before: The float model's scores, [queries, documents].
        after: The candidate's.
        counted: Which of those count.
    """
    counts = np.maximum(counted.sum(axis=1, keepdims=True), 1)

    def standardized(scores: Floats) -> Floats:
        centred = (scores - (scores * counted).sum(axis=1, keepdims=True) / counts) * counted
        return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12))

    moved = np.square(standardized(before) - standardized(after)).sum(axis=1)[counted.any(axis=1)]
    correlation = max(1 - float(moved.mean()) / 2, 1e-3)
    return float(np.interp(1 / correlation**2 - 1, *_loss_curve()))


def _roles(vectors: Vectors) -> tuple[Flags, Flags]:
    """[samples] each: the queries, and the documents."""
    if vectors.label is not None and is_judgment(vectors.label):
        queries = vectors.label["is_query"]
        if min(queries.sum(), (~queries).sum()) >= _LEAST_OF_EACH:
            return queries, ~queries
    everyone = np.ones(len(vectors.wanted), bool)
    return everyone, everyone


def _gains(judgments: Array, document_ids: Array) -> Floats:
    """[queries, documents], from the queries' labels."""
    gains = np.zeros((len(judgments), len(document_ids)))
    for row, judgment in zip(gains, judgments, strict=True):
        row[:] = (document_ids[:, None] == judgment["documents"]) @ judgment["gains"]
    return gains


def labelled_ndcg(gains: Floats, scores: Floats) -> float:
    """The mean NDCG@10 of the queries that have a relevant document. Both are [queries, documents]."""
    discounts = _DISCOUNTS[: gains.shape[1]]

    def dcg(order_by: Floats) -> Floats:
        best = np.argsort(-order_by, axis=1, kind="stable")[:, : len(discounts)]
        return np.asarray(np.take_along_axis(gains, best, axis=1) @ discounts)

    judged = gains.any(axis=1)
    return float(np.mean(dcg(scores)[judged] / dcg(gains)[judged]))


class SearchMetric(VectorMetric):
    name = "search"
    description = "the NDCG@10 that a search is estimated to lose"

    def score_order(self, vectors: Vectors, samples: int) -> Score:
        queries, documents = _roles(vectors)
        before = vectors.wanted[queries] @ vectors.wanted[documents].T
        after = vectors.found[queries] @ vectors.found[documents].T
        in_float_index = vectors.found[queries] @ vectors.wanted[documents].T
        apart = np.flatnonzero(queries)[:, None] != np.flatnonzero(documents)  # no text searches for itself

        def lost(kept: Flags) -> float:
            return ndcg_lost(before, after, apart & kept[queries, None] & kept[documents])

        details = {"float_index_drop": 100 * ndcg_lost(before, in_float_index, apart)}
        if not queries.all() and vectors.label is not None and vectors.ids is not None:
            details |= {"queries": queries.sum(), "documents": documents.sum()}
            gains = _gains(vectors.label[queries], vectors.ids[documents])
            if gains.any():
                details["float_label_ndcg_at_10"] = labelled_ndcg(gains, before)
                details["label_ndcg_at_10"] = labelled_ndcg(gains, after)
        return bounded(*jackknife(lost, len(queries)), samples, details)
