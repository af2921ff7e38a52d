"""Rerankers: rank correlation lost between the two models' scores, within each query."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its slow `stats` only if it is used

from bitwright.metrics.base import UNSEEN, Floats, Metric, bounded, checked, jackknife, ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_TOP = 10


class _Scores(NamedTuple):
    wanted: Floats  # [documents]
    found: Floats
    label: Floats  # NaN where there is none
    query: Array


def _spearman(left: Array, right: Array) -> float:
    first, second = (ranks - ranks.mean() for ranks in map(scipy.stats.rankdata, (left, right)))
    spread = np.sqrt((first @ first) * (second @ second))
    return float(first @ second / spread) if spread else float(np.array_equal(first, second))


def _retrieval(gains: Array, relevant: Array, scores: Array) -> tuple[float, float]:
    """One query's NDCG@10 with linear gains, and the reciprocal rank of its first relevant document."""
    order, discount = np.argsort(-scores, kind="stable"), 1 / np.log2(2 + np.arange(min(len(scores), _TOP)))
    best = np.sort(gains)[::-1][:_TOP] @ discount
    return float(gains[order[:_TOP]] @ discount / best), 1 / (1 + int(relevant[order].argmax()))


class RankMetric(Metric):
    name = "rank"
    description = "Spearman correlation lost between the two models' scores"
    gain = 0.55  # for normal scores and noise

    def __init__(self, evidence: Evidence) -> None:
        self.outputs = (evidence.pick("rank", (1, 2), "logit", "score"),)
        examples = evidence.all_of(self.outputs[0])
        self._variance = float(np.concatenate(list(map(self._scores, examples))).var()) or 1.0
        self._lists = examples[0].ndim == 2 and examples[0].shape[1] > 2  # each sample is a query
        self._within = self._lists or evidence.has_queries
        if self._within:  # in a short list, swaps of neighbours rule, and they grow as the noise does
            self.description, self.power, self.gain = f"{self.description}, within each query", 1, 0.5

    @staticmethod
    def _scores(array: Array) -> Floats:
        """[documents]. Two classes, irrelevant and relevant, rank by their difference."""
        array = array.astype(np.float64)
        return array[:, 1] - array[:, 0] if array.shape[1:] == (2,) else array.reshape(-1)

    def digest(self, batch: Batch, outputs: Tensors) -> Floats:
        return self._scores(outputs[self.outputs[0]])

    def distance(self, batch: Batch, digest: Floats, outputs: Tensors) -> float:
        return float(np.mean((self.digest(batch, outputs) - digest) ** 2) / self._variance)

    def observe(self, batch: Batch, digest: Floats, outputs: Tensors) -> _Scores:
        label = batch.label
        if label is None or label.size != digest.size or label.dtype.kind not in "biuf":
            label = np.full(digest.size, np.nan)
        keys = batch.ids.astype(np.uint64) if batch.group is None or self._lists else batch.group
        query = keys[np.arange(len(digest)) * batch.size // len(digest)]
        return _Scores(
            digest, checked(self.digest(batch, outputs)), label.reshape(-1).astype(np.float64), query
        )

    def score(self, observed: Sequence[_Scores], samples: int) -> Score:
        wanted, found, label, query = map(np.concatenate, zip(*observed, strict=True))
        details = {"largest_score_change": float(np.abs(found - wanted).max())}
        if (known := np.isfinite(label)).sum() > 2:
            details["float_spearman"] = _spearman(wanted[known], label[known])
            details["spearman"] = _spearman(found[known], label[known])
        order = np.argsort(query, kind="stable")
        lists = np.split(order, np.flatnonzero(np.diff(query[order])) + 1) if self._within else []
        if not (lists := [rows for rows in lists if np.ptp(wanted[rows])]):
            overall = jackknife(lambda kept: 1 - _spearman(wanted[kept], found[kept]), len(wanted))
            notes = [
                "No query was scored with two documents, so the drop is over all at once."
            ] * self._within
            return bounded(*overall, samples, details, notes=notes)
        lost = np.array([1 - _spearman(wanted[rows], found[rows]) for rows in lists])
        details |= {"queries": len(lists), "overall_drop": 100 * (1 - _spearman(wanted, found))}
        details |= _retrieved(lists, wanted, found, label)
        swap = np.mean([12 / (len(rows) ** 3 - len(rows)) for rows in lists])  # what one of neighbours costs
        slack = 0.0 if lost.max() > 1e-12 else float(UNSEEN * swap / len(lists))
        return bounded(*ratio(lost, np.ones(len(lost))), samples, details, slack)


def _retrieved(lists: Sequence[Array], wanted: Floats, found: Floats, label: Floats) -> dict[str, float]:
    """NDCG@10 and MRR. As the truth, the float model's ten best gain 10 to 1, and its first is relevant."""
    figures: dict[str, list[tuple[float, float]]] = {}
    for rows in lists:
        place = scipy.stats.rankdata(-wanted[rows], "min")
        figures.setdefault("", []).append(
            _retrieval(np.maximum(_TOP + 1 - place, 0), place == 1, found[rows])
        )
        if (gains := np.nan_to_num(label[rows]).clip(0)).any():
            for key, scores in (("float_label_", wanted), ("label_", found)):
                figures.setdefault(key, []).append(_retrieval(gains, gains > 0, scores[rows]))
    return {
        f"{key}{name}": float(value)
        for key, each in figures.items()
        for name, value in zip(("ndcg_at_10", "mrr"), np.mean(each, axis=0), strict=True)
    }
