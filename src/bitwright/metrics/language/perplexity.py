"""Language models: exp(KL) - 1, which estimates the rise in perplexity more steadily than measuring it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitwright.metrics.arrays import Floats, by_sample, position_mask, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import Estimate, bounded_score, jackknife_ratio
from bitwright.metrics.evidence import Evidence
from bitwright.records import Array, Batch, Score, Tensors

_KEPT = 128  # tokens sampled at a position. By hand: the estimate's noise against the digest's size
_ROWS_AT_ONCE = 8  # so few rows of a large vocabulary stay in the processor's cache. By hand
_LARGEST_EXPONENT = 500  # a ceiling that keeps exponentials finite
_NO_TARGET = -1


class VocabularySample(NamedTuple):
    """For each scored position, a sample of the vocabulary that stands for the float model's distribution."""

    rows: Array  # [positions]: flat indices among all the batch's positions
    tokens: Array  # [positions, kept]
    log_p: Array  # [positions, kept]
    weight: Array  # [positions, kept]: the probability that each token stands for
    best: Array  # [positions]: the likeliest token
    target: Array  # [positions]: the next token of the text, or _NO_TARGET
    target_log_p: Array  # [positions]


def perplexity_rise(divergence: Estimate) -> Estimate:
    """Turn an estimate of the mean KL divergence into one of exp(KL) - 1."""
    rise = math.expm1(min(divergence.value, _LARGEST_EXPONENT))
    return Estimate(rise, (1 + rise) * divergence.error, divergence.groups)


def _chunks(count: int) -> Iterator[slice]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield slice(start, start + _ROWS_AT_ONCE)


def _exponentiate(logits: Array) -> tuple[Array, Array, Floats]:
    """Exponentiate logits, [rows, vocabulary], which it may overwrite.

    Returns:
        The best tokens, [rows]; the unnormalised probabilities, [rows, vocabulary]; and the log-sum-exp of
        the logits, [rows].
    """
    mass = logits.astype(np.float32, copy=False)
    best = mass.argmax(-1)
    top = np.take_along_axis(mass, best[:, None], -1)
    mass -= top
    np.exp(mass, out=mass)
    log_sums = top[:, 0] + np.log(mass.sum(-1).astype(np.float64))
    return best, mass, log_sums


def _sample_tokens(mass: Array, rng: np.random.Generator) -> Array:
    """Draw [rows, _KEPT] tokens, in order, from unnormalised probabilities, [rows, vocabulary].

    This is systematic sampling: a token is drawn with chance min(1, _KEPT * p), so likely ones always are.
    """
    cumulative = np.cumsum(mass, axis=-1, dtype=np.float64)
    offsets = rng.random((len(mass), 1))
    points = (np.arange(_KEPT) + offsets) / _KEPT * cumulative[:, -1:]
    drawn = []
    for row, row_points in zip(cumulative, points, strict=True):
        drawn.append(row.searchsorted(row_points, side="right"))
    return np.array(drawn).clip(max=mass.shape[1] - 1)


class PerplexityMetric(Metric[VocabularySample, Floats]):
    """Compares the two models' distributions of the next token.

    Args:
        evidence: A few runs of the float model.
        reads_text: Whether the model predicts its own token input, so that its perplexity can be measured.
    """

    name = "perplexity"
    description = "the rise in perplexity, estimated as exp(KL) - 1"
    per_token = True

    def __init__(self, evidence: Evidence, reads_text: bool = True) -> None:
        self.outputs = (evidence.pick("perplexity", (2, 3), "logit"),)
        self._token_input = evidence.tokens if reads_text else None

    def _logits(self, outputs: Tensors) -> Array:
        """View the logits as [all positions, vocabulary]."""
        logits = outputs[self.outputs[0]]
        return logits.reshape(-1, logits.shape[-1])

    def _targets(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """Give the text's next token at [all positions] of logits with this shape."""
        targets = np.full(shape[:-1], _NO_TARGET)
        ids = batch.inputs.get(self._token_input or "")
        if ids is not None and ids.ndim == 2 and ids.shape == targets.shape:
            next_ids = ids[:, 1:]
            mask = position_mask(batch, shape)
            if mask is not None:
                next_ids = np.where(mask[:, 1:], next_ids, _NO_TARGET)
            targets[:, :-1] = next_ids
        return np.where(targets < shape[-1], targets, _NO_TARGET).reshape(-1)

    def digest(self, batch: Batch, outputs: Tensors) -> VocabularySample:
        shape = outputs[self.outputs[0]].shape
        vocabulary = shape[-1]
        logits = self._logits(outputs)
        mask = position_mask(batch, shape[:-1])
        rows = np.arange(len(logits)) if mask is None else np.flatnonzero(mask)

        keeps_all = vocabulary <= 2 * _KEPT
        rng = np.random.default_rng(batch.ids.astype(np.uint64))  # a seed cannot be negative, as an id may be
        tokens = np.empty((len(rows), vocabulary if keeps_all else _KEPT), np.int32)
        best = np.empty(len(rows), np.int64)
        log_sums = np.empty(len(rows))
        for chunk in _chunks(len(rows)):
            best[chunk], mass, log_sums[chunk] = _exponentiate(logits[rows[chunk]])
            tokens[chunk] = np.arange(vocabulary) if keeps_all else _sample_tokens(mass, rng)

        log_p = (logits[rows[:, None], tokens] - log_sums[:, None]).astype(np.float32)
        weight = np.exp(log_p)
        if not keeps_all:  # Horvitz-Thompson weights, which make sums over the sample unbiased
            is_first_draw = np.diff(tokens, axis=1, prepend=-1) != 0
            weight = np.maximum(weight, 1 / _KEPT) * is_first_draw
        target = self._targets(batch, shape)[rows]
        target_log_p = logits[rows, target] - log_sums
        return VocabularySample(rows, tokens, log_p, weight, best, target, target_log_p)

    def _shift(self, digest: VocabularySample, outputs: Tensors, log_sums: Floats) -> Floats:
        """Subtract the float model's log probabilities from the candidate's, [positions, kept]."""
        logits = self._logits(outputs)[digest.rows[:, None], digest.tokens]
        log_p = (logits - log_sums[:, None]).astype(np.float32)
        return np.where(digest.weight > 0, log_p - digest.log_p, 0).astype(np.float64)

    def distance(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> float:
        # KL = log E[exp(d)] - E[d] for a change d of the logits, so only the sampled tokens are touched.
        shift = self._shift(digest, outputs, np.zeros(len(digest.rows)))
        weight = digest.weight / digest.weight.sum(-1, np.float64, keepdims=True)
        shift -= (weight * shift).sum(-1, keepdims=True)
        mean_ratio = (weight * np.exp(np.minimum(shift, _LARGEST_EXPONENT))).sum(-1)
        return float(np.log(mean_ratio).mean())

    def observe(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> Floats:
        """Sum six figures over each sample's positions, as [samples, 6]."""
        logits = self._logits(outputs)
        rows = digest.rows
        best = np.empty(len(rows), np.int64)
        log_sums = np.empty(len(rows))
        for chunk in _chunks(len(rows)):
            best[chunk], _, log_sums[chunk] = _exponentiate(logits[rows[chunk]])
        shift = require_finite(self._shift(digest, outputs, require_finite(log_sums)))

        has_target = digest.target >= 0
        target_log_p = logits[rows, digest.target] - log_sums
        columns = (
            -(digest.weight * shift).sum(-1),  # the KL divergence
            np.ones(len(rows)),
            best == digest.best,
            has_target,
            np.where(has_target, -digest.target_log_p, 0),  # each model's surprise at the text
            np.where(has_target, -target_log_p, 0),
        )
        samples = len(by_sample(outputs[self.outputs[0]], batch))
        owner = rows * samples // len(logits)
        return np.stack([np.bincount(owner, column, samples) for column in columns], axis=1)

    def score(self, observed: Sequence[Floats], samples: int) -> Score:
        table = np.concatenate(observed)
        divergence = jackknife_ratio(table[:, 0], table[:, 1])
        _, positions, agreed, targets, float_surprise, surprise = table.sum(0)
        details = {"kl": max(divergence.value, 0), "agreement": agreed / positions, "tokens": positions}
        if targets:
            details["float_perplexity"] = np.exp(float_surprise / targets)
            details["perplexity"] = np.exp(surprise / targets)
            details["perplexity_rise"] = 100 * np.expm1((surprise - float_surprise) / targets)
        return bounded_score(perplexity_rise(divergence), samples, details)
