"""What the metrics of embedding models share: pooling, and the figures that compare vectors."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.metrics.base import Floats, Metric, bounded, checked, ratio, real_positions
from bitwright.metrics.evidence import EMBEDDING_WORDS, Evidence, says
from bitwright.records import Array, Batch, Score, Tensors

_MOST_COMPARED = 2048  # by hand: it bounds the time
_LENGTHS = (16, 64, 256, 1024, 1 << 31)  # in tokens: the ranges that are reported


class Vectors(NamedTuple):
    """Both models' vectors for some samples."""

    wanted: Array  # [samples, width], of length one: the float model's
    found: Array
    ids: Array | None  # [samples], as are the next two
    lengths: Array | None
    label: Array | None


def _joined(observed: Sequence[Vectors]) -> Vectors:
    """A field that some batch lacks is left out."""
    fields: list[Array | None] = []
    for parts in zip(*observed, strict=True):
        if any(part is None for part in parts):
            fields.append(None)
        else:
            fields.append(np.concatenate(parts)[:_MOST_COMPARED])
    return Vectors._make(fields)


class VectorMetric(Metric):
    """Compares one pooled vector of length one for each sample."""

    averages_wide_outputs = True
    needs_batch_invariance = True

    def __init__(self, evidence: Evidence) -> None:
        pooled = evidence.data_options.pooling and any(array.ndim == 3 for array in evidence.floats.values())
        ready = any(says(name, "sentence_embedding") for name in evidence.floats)
        ranks = (3,) if pooled and not ready else (1, 2, 3, 4)
        self.outputs = (evidence.pick(self.name, ranks, *EMBEDDING_WORDS),)
        self.pooling = evidence.data_options.pooling or "mean"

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

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> Vectors:
        def by_sample(array: Array | None) -> Array | None:
            return array if array is not None and array.shape == (len(digest),) else None

        lengths = None if batch.mask is None else batch.mask.sum(1)
        found = checked(self.digest(batch, outputs))
        return Vectors(digest, found, by_sample(batch.ids), by_sample(lengths), by_sample(batch.label))

    @abstractmethod
    def score_order(self, vectors: Vectors, samples: int) -> Score:
        """What is lost of the order of similarities. There are at least four vectors, and not all alike."""

    def score(self, observed: Sequence[Vectors], samples: int) -> Score:
        vectors = _joined(observed)
        count = len(vectors.wanted)
        cosine = 1 - ((vectors.wanted - vectors.found) ** 2).sum(1) / 2
        details = {"cosine": float(cosine.mean()), "worst_cosine": float(cosine.min())}
        before = vectors.wanted @ vectors.wanted.T
        if count < 4 or np.ptp(before[np.triu_indices(count, 1)]) < 1e-9:
            return bounded(*ratio(1 - cosine, np.ones(count)), samples, details)  # there is no order to keep
        score = self.score_order(vectors, samples)
        details |= _neighbours(vectors, before)
        if vectors.lengths is not None:
            details |= _by_length(vectors.lengths, cosine, score.drop)
        return replace(score, details={**score.details, **details})


def _neighbours(vectors: Vectors, before: Floats) -> dict[str, float]:
    """`before` is the float model's similarities, [samples, samples]."""
    details = {}
    if len(before) > 20:  # how many of the ten nearest float documents a quantized query still finds
        nearest = _nearest(before, 10)
        mixed = _nearest(vectors.found @ vectors.wanted.T, 10)
        details["recall_at_10"] = float((nearest[:, :, None] == mixed[:, None, :]).any(-1).mean())
    label = vectors.label
    if label is not None and label.dtype.kind in "biuU":
        after = vectors.found @ vectors.found.T
        for key, similarity in (("float_neighbour_accuracy", before), ("neighbour_accuracy", after)):
            details[key] = float((label[_nearest(similarity, 1)[:, 0]] == label).mean())
    return details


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
