"""Rerankers: rank correlation lost between the two models' scores, within each query."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its slow `stats` only if it is used

from bitwright.metrics.arrays import Flags, Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import UNSEEN, bounded_score, jackknife, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_TOP = 10  # documents that NDCG@10 counts
_GAIN_WITHIN_QUERIES = 0.5  # the metric's `gain`, where it goes query by query. By hand


class _Documents(NamedTuple):
    """All fields are [documents]."""

    baseline: Floats
    candidate: Floats
    label: Floats  # NaN where there is none
    query: Array


def _scores(output: Array) -> Floats:
    """Read an output as [documents]. Two classes, irrelevant and relevant, rank by their difference."""
    scores = output.astype(np.float64)
    if scores.shape[1:] == (2,):
        return scores[:, 1] - scores[:, 0]
    return scores.reshape(-1)


def _centred_ranks(values: Array) -> Floats:
    ranks = scipy.stats.rankdata(values)
    return np.asarray(ranks - ranks.mean())


def _spearman(left: Array, right: Array) -> float:
    left_ranks = _centred_ranks(left)
    right_ranks = _centred_ranks(right)
    spread = np.sqrt((left_ranks @ left_ranks) * (right_ranks @ right_ranks))
    if spread:
        return float(left_ranks @ right_ranks / spread)
    return 1.0 if np.array_equal(left_ranks, right_ranks) else 0.0


class RankMetric(Metric[Floats, _Documents]):
    """Compares the order of documents: within each query if the data has queries, or else over all."""

    name = "rank"
    description = "Spearman correlation lost between the two models' scores"
    gain = 0.55  # for normal scores and noise

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("rank", (1, 2), "logit", "score"),)
        examples = evidence.all_of(self.outputs[0])
        scores = np.concatenate([_scores(example) for example in examples])
        self._variance = float(scores.var()) or 1.0
        self._sample_is_query = examples[0].ndim == 2 and examples[0].shape[1] > 2
        self._has_queries = self._sample_is_query or evidence.has_queries
        if self._has_queries:
            self.description = f"{self.description}, within each query"
            self.power = 1  # in a short list most changes are swaps of neighbours, which grow with the noise
            self.gain = _GAIN_WITHIN_QUERIES

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        return _scores(outputs[self.outputs[0]])

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return float(np.mean((self.digest(batch, outputs) - digest) ** 2) / self._variance)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Documents:
        label = batch.label
        if label is None or label.size != digest.size or label.dtype.kind not in "biuf":
            label = np.full(digest.size, np.nan)
        queries = batch.group
        if queries is None or self._sample_is_query:
            queries = batch.ids.astype(np.uint64)
        owner = np.arange(len(digest)) * batch.size // len(digest)
        return _Documents(
            baseline=digest,
            candidate=require_finite(self.digest(batch, outputs)),
            label=label.reshape(-1).astype(np.float64),
            query=queries[owner],
        )

    def score(self, observed: Sequence[_Documents], samples: int) -> Score:
        documents = _Documents._make(np.concatenate(field) for field in zip(*observed, strict=True))
        baseline, candidate, label, _ = documents
        details = {"largest_score_change": float(np.abs(candidate - baseline).max())}
        known = np.isfinite(label)
        if known.sum() > 2:
            details["float_spearman"] = _spearman(baseline[known], label[known])
            details["spearman"] = _spearman(candidate[known], label[known])

        notes = []
        if self._has_queries:
            queries = _ordered_queries(documents)
            if queries:
                return _score_by_query(queries, documents, samples, details)
            notes.append("No query was scored with two documents, so the drop is over all at once.")
        estimate = jackknife(lambda kept: 1 - _spearman(baseline[kept], candidate[kept]), len(baseline))
        return bounded_score(estimate, samples, details, notes=notes)


def _ordered_queries(documents: _Documents) -> list[Array]:
    """List the indices of each query's documents, for the queries whose float scores are not all equal."""
    order = np.argsort(documents.query, kind="stable")
    starts = np.flatnonzero(np.diff(documents.query[order])) + 1
    return [rows for rows in np.split(order, starts) if np.ptp(documents.baseline[rows])]


def _score_by_query(
    queries: Sequence[Array], documents: _Documents, samples: int, details: dict[str, float]
) -> Score:
    baseline, candidate, _, _ = documents
    lost = np.array([1 - _spearman(baseline[rows], candidate[rows]) for rows in queries])
    details = {
        **details,
        "queries": len(queries),
        "overall_drop": 100 * (1 - _spearman(baseline, candidate)),
        **_retrieval_details(queries, documents),
    }
    cost_of_swap = np.mean([12 / (len(rows) ** 3 - len(rows)) for rows in queries])  # of two neighbours
    slack = 0.0 if lost.max() > 1e-12 else float(UNSEEN * cost_of_swap / len(queries))
    return bounded_score(jackknife_ratio(lost, np.ones(len(lost))), samples, details, slack)


def _ndcg_and_reciprocal_rank(gains: Array, relevant: Flags, scores: Floats) -> tuple[float, float]:
    """Score one query's [documents]: NDCG@10 with linear gains, and 1 / the first relevant one's rank."""
    order = np.argsort(-scores, kind="stable")
    discounts = 1 / np.log2(2 + np.arange(min(len(scores), _TOP)))
    ideal = np.sort(gains)[::-1][:_TOP] @ discounts
    ndcg = float(gains[order[:_TOP]] @ discounts / ideal)
    first_relevant = int(relevant[order].argmax())
    return ndcg, 1 / (1 + first_relevant)


def _retrieval_details(queries: Sequence[Array], documents: _Documents) -> dict[str, float]:
    """Compute NDCG@10 and MRR against the float model's order, and against the labels where there are any."""
    figures: dict[str, list[tuple[float, float]]] = defaultdict(list)  # by the prefix of their keys
    for rows in queries:
        baseline = documents.baseline[rows]
        candidate = documents.candidate[rows]
        # As the truth, the float model's ten best gain 10 to 1, and its first is relevant.
        ranks = scipy.stats.rankdata(-baseline, "min")
        figures[""].append(_ndcg_and_reciprocal_rank(np.maximum(_TOP + 1 - ranks, 0), ranks == 1, candidate))
        gains = np.nan_to_num(documents.label[rows]).clip(0)
        if gains.any():
            figures["float_label_"].append(_ndcg_and_reciprocal_rank(gains, gains > 0, baseline))
            figures["label_"].append(_ndcg_and_reciprocal_rank(gains, gains > 0, candidate))

    details = {}
    for prefix, by_query in figures.items():
        ndcg, mrr = np.mean(by_query, axis=0)
        details[f"{prefix}ndcg_at_10"] = float(ndcg)
        details[f"{prefix}mrr"] = float(mrr)
    return details
