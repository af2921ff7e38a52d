"""Language models: exp(KL) - 1, the steadier twin of the rise in perplexity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.base import Floats, Metric, bounded, by_sample, checked, ratio, real_positions
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_KEPT = 128  # tokens sampled at a position. By hand: the estimate's noise against the digest's size
_ROWS_AT_ONCE = 8  # so few rows of a large vocabulary stay in the processor's cache


class _Digest(NamedTuple):
    """For each position, a sample of the vocabulary that stands for the whole distribution."""

    rows: Array
    tokens: Array  # [positions, kept], as are the next two
    log_p: Array
    weight: Array
    best: Array
    target: Array  # [positions]: the next token of the text, or -1
    target_log_p: Array


def _exponentials(block: Array) -> tuple[Array, Array, Floats]:
    """Of [rows, vocabulary]: the best tokens, the unnormalised probabilities, and their log sums."""
    block = block.astype(np.float32, copy=False)
    best = block.argmax(-1)
    top = np.take_along_axis(block, best[:, None], -1)
    block -= top
    np.exp(block, out=block)
    return best, block, top[:, 0] + np.log(block.sum(-1).astype(np.float64))


def _sample(mass: Array, rng: np.random.Generator) -> Array:
    """Systematic sampling: a token is drawn with chance min(1, _KEPT * p), so likely ones always are."""
    cumulative = np.cumsum(mass, axis=-1, dtype=np.float64)
    points = (np.arange(_KEPT) + rng.random((len(mass), 1))) / _KEPT * cumulative[:, -1:]
    drawn = [row.searchsorted(at, side="right") for row, at in zip(cumulative, points, strict=True)]
    return np.array(drawn).clip(max=mass.shape[1] - 1)


class PerplexityMetric(Metric):
    name = "perplexity"
    per_token = True
    description = "the rise in perplexity, estimated as exp(KL) - 1"

    def __init__(self, evidence: Evidence, reads_text: bool = True) -> None:
        self.outputs = (evidence.pick("perplexity", (2, 3), "logit"),)
        self._tokens = evidence.tokens if reads_text else None

    def _flat(self, outputs: Tensors) -> Array:
        logits = outputs[self.outputs[0]]
        return logits.reshape(-1, logits.shape[-1])

    def _targets(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        target = np.full(shape[:-1], -1)
        ids = batch.inputs.get(self._tokens or "")
        if ids is not None and ids.ndim == 2 and ids.shape == target.shape:
            mask = real_positions(batch, shape)
            target[:, :-1] = ids[:, 1:] if mask is None else np.where(mask[:, 1:], ids[:, 1:], -1)
        return np.where(target < shape[-1], target, -1).reshape(-1)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        shape, flat = outputs[self.outputs[0]].shape, self._flat(outputs)
        mask = real_positions(batch, shape[:-1])
        rows = np.arange(len(flat)) if mask is None else np.flatnonzero(mask)
        exact = shape[-1] <= 2 * _KEPT
        rng = np.random.default_rng(batch.ids.astype(np.uint64))  # a derived sample's id is negative
        tokens = np.empty((len(rows), shape[-1] if exact else _KEPT), np.int32)
        best, norm = np.empty(len(rows), np.int64), np.empty(len(rows))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            best[part], mass, norm[part] = _exponentials(flat[rows[part]])
            tokens[part] = np.arange(shape[-1]) if exact else _sample(mass, rng)
        log_p = (flat[rows[:, None], tokens] - norm[:, None]).astype(np.float32)
        weight = np.exp(log_p)
        if not exact:  # Horvitz-Thompson weights, which make sums over the sample unbiased
            weight = np.maximum(weight, 1 / _KEPT) * (np.diff(tokens, axis=1, prepend=-1) != 0)
        target = self._targets(batch, shape)[rows]
        return _Digest(rows, tokens, log_p, weight, best, target, flat[rows, target] - norm)

    def _shift(self, digest: _Digest, outputs: Tensors, norm: Floats) -> Floats:
        found = (self._flat(outputs)[digest.rows[:, None], digest.tokens] - norm[:, None]).astype(np.float32)
        return np.where(digest.weight > 0, found - digest.log_p, 0).astype(np.float64)

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        # KL = log E[exp(d)] - E[d] for a change d of the logits, so only the sampled tokens are touched.
        shift = self._shift(digest, outputs, np.zeros(len(digest.rows)))
        weight = digest.weight / digest.weight.sum(-1, np.float64, keepdims=True)
        shift -= (weight * shift).sum(-1, keepdims=True)
        return float(np.log((weight * np.exp(np.minimum(shift, 500))).sum(-1)).mean())

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> Floats:
        flat, rows = self._flat(outputs), digest.rows
        best, norm = np.empty(len(rows), np.int64), np.empty(len(rows))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            best[part], _, norm[part] = _exponentials(flat[rows[part]])
        divergence = -(digest.weight * checked(self._shift(digest, outputs, checked(norm)))).sum(-1)
        known = digest.target >= 0
        surprise = (np.where(known, -x, 0) for x in (digest.target_log_p, flat[rows, digest.target] - norm))
        columns = (divergence, np.ones(len(rows)), best == digest.best, known, *surprise)
        size = len(by_sample(outputs[self.outputs[0]], batch))
        return np.stack([np.bincount(rows * size // len(flat), column, size) for column in columns], axis=1)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        table = np.concatenate(observed)
        divergence, error, groups = ratio(table[:, 0], table[:, 1])
        _, positions, agreed, known, before, after = table.sum(0)
        details = {"kl": max(divergence, 0), "agreement": agreed / positions, "tokens": positions}
        if known:
            details |= {"float_perplexity": np.exp(before / known), "perplexity": np.exp(after / known)}
            details["perplexity_rise"] = 100 * np.expm1((after - before) / known)
        rise = math.expm1(min(divergence, 500))
        return bounded(rise, (1 + rise) * error, groups, samples, details)
