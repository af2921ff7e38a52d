"""Embedding models: rank correlation lost between the two models' pair similarities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitwright.metrics.base import Floats, Metric, bounded, checked, jackknife, ratio, real_positions
from bitwright.metrics.evidence import EMBEDDING_WORDS, Evidence, says
from bitwright.records import Array, Batch, Score, Tensors

# All by hand: levels of similarity, the share of pairs that makes a level rare, and caps that bound time.
_BANDS, _RARE, _PAIRS_IN_BAND, _MOST_COMPARED = 20, 0.001, 1500, 2048
_LENGTHS = (16, 64, 256, 1024, 1 << 31)  # in tokens: the ranges that are reported


class _Vectors(NamedTuple):
    wanted: Array  # [samples, width], of length one
    found: Array
    lengths: Array | None
    label: Array | None


class EmbeddingMetric(Metric):
    name = "embedding"
    description = "Spearman correlation lost between the two models' pair similarities"
    gain = 0.2

    def __init__(self, evidence: Evidence) -> None:
        pooled = evidence.reading.pooling and any(array.ndim == 3 for array in evidence.floats.values())
        ready = any(says(name, "sentence_embedding") for name in evidence.floats)
        ranks = (3,) if pooled and not ready else (1, 2, 3, 4)
        self.outputs = (evidence.pick("embedding", ranks, *EMBEDDING_WORDS),)
        self.pooling = evidence.reading.pooling or "mean"

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        vectors = outputs[self.outputs[0]]
        if vectors.ndim > 3:  # a map of features, channels first
            vectors = vectors.reshape(*vectors.shape[:2], -1).mean(-1, dtype=np.float32)
        elif vectors.ndim == 3:
            mask = real_positions(batch, vectors.shape)
            mask = np.ones(vectors.shape[:2], bool) if mask is None else mask
            if self.pooling == "mean":
                vectors = vectors.sum(1, np.float32, where=mask[..., None])
            elif self.pooling == "weighted":  # by position, as in SGPT
                weights = np.arange(1, mask.shape[1] + 1, dtype=np.float32)[:, None]
                vectors = (vectors * weights).sum(1, where=mask[..., None])
            elif self.pooling == "max":
                vectors = vectors.max(1, initial=np.finfo(vectors.dtype).min, where=mask[..., None])
            else:
                place = mask.argmax(1) if self.pooling == "cls" else -1 - mask[:, ::-1].argmax(1)
                vectors = vectors[np.arange(len(vectors)), place]
        vectors = np.atleast_2d(vectors).astype(np.float64)
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        return float(((self.digest(batch, outputs) - digest) ** 2).sum(1).mean() / 2)

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> _Vectors:
        lengths = None if batch.mask is None or len(batch.mask) != len(digest) else batch.mask.sum(1)
        label = batch.label
        classes = label is not None and label.shape == (len(digest),) and label.dtype.kind in "biuU"
        return _Vectors(digest, checked(self.digest(batch, outputs)), lengths, label if classes else None)

    def score(self, observed: Sequence[_Vectors], samples: int) -> Score:
        wanted = np.concatenate([each.wanted for each in observed])[:_MOST_COMPARED]
        found = np.concatenate([each.found for each in observed])[:_MOST_COMPARED]
        count, cosine = len(wanted), 1 - ((wanted - found) ** 2).sum(1) / 2
        details = {"cosine": cosine.mean(), "worst_cosine": cosine.min()}
        before, after = wanted @ wanted.T, found @ found.T
        if count < 4 or np.ptp(before[np.triu_indices(count, 1)]) < 1e-9:
            return bounded(*ratio(1 - cosine, np.ones(count)), samples, details)  # there is no order to keep
        pairs = _Pairs(before, after)
        drop, error, groups = jackknife(lambda kept: pairs.lost(kept[pairs.left] & kept[pairs.right]), count)
        details["random_pairs_drop"] = 100 * pairs.lost(np.ones(len(pairs.left), bool), level=False)
        if count > 20:  # how many of the ten nearest float documents a quantized query still finds
            nearest, mixed = _nearest(before, 10), _nearest(found @ wanted.T, 10)
            details["recall_at_10"] = (nearest[:, :, None] == mixed[:, None, :]).any(-1).mean()
        if len(lengths := [each.lengths for each in observed if each.lengths is not None]) == len(observed):
            details |= _by_length(np.concatenate(lengths)[:count], cosine, 100 * drop)
        if len(labels := [each.label for each in observed if each.label is not None]) == len(observed):
            label = np.concatenate(labels)[:count]
            for key, similarity in (("float_neighbour_accuracy", before), ("neighbour_accuracy", after)):
                details[key] = (label[_nearest(similarity, 1)[:, 0]] == label).mean()
        return bounded(drop, error, groups, samples, details)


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


def _nearest(similarity: Floats, count: int) -> Array:
    """From [samples, samples] to each one's neighbours, [samples, count]."""
    others = np.where(np.eye(len(similarity), dtype=bool), -np.inf, similarity)
    return np.argsort(-others.round(12), axis=1, kind="stable")[:, :count]


def _by_length(lengths: Array, cosine: Floats, drop: float) -> dict[str, float]:
    """The drop for each range of lengths, estimated as proportional to the vectors' squared error."""
    band, details = np.searchsorted(_LENGTHS, lengths), {}
    for number in np.unique(band):
        inside = band == number
        span = f"{lengths[inside].min()}_to_{lengths[inside].max()}_tokens"
        details[f"cosine_{span}"] = float(cosine[inside].mean())
        details[f"drop_{span}"] = drop * float((1 - cosine[inside]).mean() / max((1 - cosine).mean(), 1e-30))
    return details
