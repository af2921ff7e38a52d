"""What the metrics of embedding models share: pooling, and the figures that compare vectors."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Flags, Floats, real_positions, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import bounded_score, jackknife_ratio
from bitwright.metrics.evidence import EMBEDDING_WORDS, Evidence, mentions
from bitwright.records import Array, Batch, Score, Tensors

TIE_DECIMALS = 12  # rounding to so many makes ties of similarities that differ only by the order of a sum
_MOST_COMPARED = 2048  # vectors. By hand: it bounds the time
_LEAST_COMPARED = 4  # vectors, without which there is no order to keep. By hand
_NEIGHBOURS = 10  # that `recall_at_10` counts
_LEAST_FOR_RECALL = 21  # vectors; of fewer, half are among the nearest ten. By hand
_LENGTHS = (16, 64, 256, 1024, 1 << 31)  # in tokens: the ends of the ranges that are reported


class Vectors(NamedTuple):
    """Both models' vectors for some samples."""

    baseline: Array  # [samples, width], of length one
    candidate: Array
    ids: Array | None  # [samples]. This and the next two are None unless there is one for each vector
    lengths: Array | None  # in tokens
    label: Array | None


def _joined(observed: Sequence[Vectors]) -> Vectors:
    """Join the batches. A field that some batch lacks is left out."""
    fields: list[Array | None] = []
    for parts in zip(*observed, strict=True):
        if any(part is None for part in parts):
            fields.append(None)
        else:
            fields.append(np.concatenate(parts)[:_MOST_COMPARED])
    return Vectors._make(fields)


def _pooled(states: Array, mask: Flags, pooling: str) -> Array:
    """Pool [samples, positions, width] over the real [samples, positions], up to a factor for each sample."""
    is_real = mask[..., None]
    if pooling == "mean":
        return np.asarray(states.sum(1, np.float32, where=is_real))
    if pooling == "weighted":  # by position, as in SGPT
        weights = np.arange(1, mask.shape[1] + 1, dtype=np.float32)[:, None]
        return np.asarray((states * weights).sum(1, where=is_real))
    if pooling == "max":
        return np.asarray(states.max(1, initial=np.finfo(states.dtype).min, where=is_real))
    samples = np.arange(len(states))
    if pooling == "cls":
        return np.asarray(states[samples, mask.argmax(1)])
    last_real = -1 - mask[:, ::-1].argmax(1)
    return np.asarray(states[samples, last_real])


class VectorMetric(Metric[Array, Vectors]):
    """Compares one pooled vector of length one for each sample."""

    needs_batch_invariance = True

    def __init__(self, evidence: Evidence) -> None:
        pooling = evidence.data_options.pooling
        has_states = any(array.ndim == 3 for array in evidence.floats.values())
        pools_itself = any(mentions(name, "sentence_embedding") for name in evidence.floats)
        ranks = (3,) if pooling and has_states and not pools_itself else (1, 2, 3, 4)
        self.outputs = (evidence.pick(self.name, ranks, *EMBEDDING_WORDS),)
        self._pooling = pooling or "mean"

    def digest(self, batch: Batch, outputs: Tensors) -> Array:
        """Keep the vectors, [samples, width]."""
        vectors = outputs[self.outputs[0]]
        if vectors.ndim > 3:  # a map of features, channels first
            vectors = vectors.reshape(*vectors.shape[:2], -1).mean(-1, dtype=np.float32)
        elif vectors.ndim == 3:
            vectors = _pooled(vectors, real_positions(batch, vectors.shape), self._pooling)
        vectors = np.atleast_2d(vectors).astype(np.float64)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(vectors / np.maximum(lengths, 1e-30))

    def distance(self, batch: Batch, digest: Array, outputs: Tensors) -> float:
        """Compute the mean of one minus the cosine."""
        squared_errors = ((self.digest(batch, outputs) - digest) ** 2).sum(1)
        return float(squared_errors.mean() / 2)

    def observe(self, batch: Batch, digest: Array, outputs: Tensors) -> Vectors:
        def if_one_each(array: Array | None) -> Array | None:
            return array if array is not None and array.shape == (len(digest),) else None

        lengths = None if batch.mask is None else batch.mask.sum(1)
        return Vectors(
            baseline=digest,
            candidate=require_finite(self.digest(batch, outputs)),
            ids=if_one_each(batch.ids),
            lengths=if_one_each(lengths),
            label=if_one_each(batch.label),
        )

    @abstractmethod
    def score_order(self, vectors: Vectors, samples: int) -> Score:
        """Score what is lost of the order of similarities. There are at least four vectors, not all alike."""

    def score(self, observed: Sequence[Vectors], samples: int) -> Score:
        vectors = _joined(observed)
        count = len(vectors.baseline)
        cosines = 1 - ((vectors.baseline - vectors.candidate) ** 2).sum(1) / 2
        details = {"cosine": float(cosines.mean()), "worst_cosine": float(cosines.min())}
        similarities = vectors.baseline @ vectors.baseline.T
        if count < _LEAST_COMPARED or np.ptp(similarities[np.triu_indices(count, 1)]) < 1e-9:
            # There is no order to keep, so the cosine that is lost stands in.
            return bounded_score(jackknife_ratio(1 - cosines, np.ones(count)), samples, details)

        score = self.score_order(vectors, samples)
        details |= _neighbour_details(vectors, similarities)
        if vectors.lengths is not None:
            details |= _length_details(vectors.lengths, cosines, score.drop)
        return replace(score, details={**score.details, **details})


def _neighbour_details(vectors: Vectors, float_similarities: Floats) -> dict[str, float]:
    details = {}
    if len(float_similarities) >= _LEAST_FOR_RECALL:
        # How many of the nearest float documents a quantized query still finds.
        nearest = _nearest(float_similarities, _NEIGHBOURS)
        retrieved = _nearest(vectors.candidate @ vectors.baseline.T, _NEIGHBOURS)
        is_retrieved = (nearest[:, :, None] == retrieved[:, None, :]).any(-1)
        details["recall_at_10"] = float(is_retrieved.mean())
    label = vectors.label
    if label is not None and label.dtype.kind in "biuU":
        details["float_neighbour_accuracy"] = _neighbour_accuracy(float_similarities, label)
        details["neighbour_accuracy"] = _neighbour_accuracy(vectors.candidate @ vectors.candidate.T, label)
    return details


def _neighbour_accuracy(similarities: Floats, label: Array) -> float:
    nearest = _nearest(similarities, 1)[:, 0]
    return float((label[nearest] == label).mean())


def _nearest(similarities: Floats, count: int) -> Array:
    """Find each sample's nearest others, [samples, count], from [samples, samples]."""
    to_others = np.where(np.eye(len(similarities), dtype=bool), -np.inf, similarities)
    return np.argsort(-to_others.round(TIE_DECIMALS), axis=1, kind="stable")[:, :count]


def _length_details(lengths: Array, cosines: Floats, drop: float) -> dict[str, float]:
    """Estimate the drop for each range of lengths, as proportional to the vectors' squared error."""
    ranges = np.searchsorted(_LENGTHS, lengths)
    mean_error = max((1 - cosines).mean(), 1e-30)
    details = {}
    for number in np.unique(ranges):
        inside = ranges == number
        span = f"{lengths[inside].min()}_to_{lengths[inside].max()}_tokens"
        details[f"cosine_{span}"] = float(cosines[inside].mean())
        details[f"drop_{span}"] = drop * float((1 - cosines[inside]).mean() / mean_error)
    return details
