"""Classifiers: the float model's probability of the chosen class, lost."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from bitwright.errors import BitwrightWarning
from bitwright.metrics.base import Floats, Metric, bounded, checked, ratio, real_positions
from bitwright.metrics.evidence import CLASS_WORDS, Evidence, says
from bitwright.records import Array, Batch, Score, Tensors

# By hand, these bound time and memory: classes kept of a decision, decisions of an image, and draws in all.
_RIVALS, _MOST_PIXELS, _DRAWS = 8, 1024, 400_000
_LEAST_PROBABILITY, _LEAST_LOGIT = 1e-12, -1e4  # floors that keep logarithms finite
_WIDEST_JITTER = 1.5  # in logits. By hand: the estimate's noise against its bias, which the tests simulate
_TEMPERATURE = 2.5  # by hand, in the range usual for distillation


def is_probability(array: Array, axis: int = -1) -> bool:
    if not array.size or not 0 <= array.min() <= array.max() <= 1:
        return False
    lone = array.ndim < 2 or array.shape[axis] == 1
    return lone or bool(np.allclose(array.sum(axis, dtype=np.float64), 1, atol=1e-2))


def class_axis(array: Array) -> int:
    """Maps of classes over an image come channels first; all else has its classes last."""
    return 1 if array.ndim > 3 else -1


def log_probabilities(scores: Array, probabilities: bool) -> Floats:
    """Of [..., classes]. A lone score stands for two classes."""
    scores = scores.astype(np.float64)
    if scores.shape[-1] == 1:
        scores = np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], -1)
    if probabilities:
        scores = np.log(np.maximum(scores, _LEAST_PROBABILITY))
    return np.asarray(log_softmax(np.maximum(scores, _LEAST_LOGIT), axis=-1))


def divergence(wanted: Array, found: Array) -> float:
    """The mean KL divergence between log probabilities, [..., classes]."""
    return float((np.exp(wanted) * (wanted - found)).sum() / max(wanted.size // wanted.shape[-1], 1))


class _Decisions(NamedTuple):
    wanted: Floats  # [decisions, rivals]: the float model's log probabilities of its best, and of the choice
    found: Floats  # the candidate's, of the same classes
    owner: Array  # [decisions]: the sample of the batch that each belongs to
    size: int
    classes: set[int]  # those that the float model chose
    correct: Floats  # [3]: labelled decisions, and how many of them each model got right


class ClassMetric(Metric):
    name = "class"
    description = "the float model's probability of the chosen class, lost: the accuracy drop to expect"
    _warned = False

    def __init__(self, evidence: Evidence) -> None:
        spans = [name for name in evidence.floats if says(name, "start_logit", "end_logit")]
        self.outputs = tuple(spans or [evidence.pick("class", range(6), *CLASS_WORDS)])
        self._probabilities = {
            key: all(is_probability(x, class_axis(x)) for x in evidence.all_of(key)) for key in self.outputs
        }

    def _places(self, batch: Batch, grid: tuple[int, ...]) -> Array:
        """Which of the decisions, laid out in `grid`, count."""
        count, mask = math.prod(grid), real_positions(batch, grid)
        if mask is not None and len(grid) == 2:
            return np.flatnonzero(mask)
        if len(grid) > 2 and count > _MOST_PIXELS * batch.size:
            return np.sort(np.random.default_rng(0).integers(0, count, _MOST_PIXELS * batch.size))
        return np.arange(count)

    def _rows(self, batch: Batch, outputs: Tensors, name: str) -> tuple[Floats, Array, int]:
        scores = outputs[name]
        if scores.ndim < 2:
            scores = scores.reshape(batch.size if scores.size % batch.size == 0 else 1, -1)
        scores = np.moveaxis(scores, class_axis(scores), -1)
        if len(self.outputs) > 1 and batch.mask is not None and scores.shape == batch.mask.shape:
            scores = np.where(batch.mask, scores, 0 if self._probabilities[name] else -np.inf)  # answer spans
        places, flat = self._places(batch, scores.shape[:-1]), scores.reshape(-1, scores.shape[-1])
        return log_probabilities(flat[places], self._probabilities[name]), places, len(flat)

    def digest(self, batch: Batch, outputs: Tensors) -> list[Floats]:
        return [self._rows(batch, outputs, name)[0] for name in self.outputs]

    def distance(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> float:
        """At a raised temperature, so that all samples and many classes count, and not a few close calls."""
        pairs = zip(digest, self.digest(batch, outputs), strict=True)
        softened = ([log_softmax(rows / _TEMPERATURE, axis=-1) for rows in pair] for pair in pairs)
        return float(np.mean([divergence(*pair) for pair in softened]))

    def observe(self, batch: Batch, digest: list[Floats], outputs: Tensors) -> list[_Decisions]:
        observed = []
        for name, wanted in zip(self.outputs, digest, strict=True):
            found, places, decisions = self._rows(batch, outputs, name)
            chosen, correct = checked(found).argmax(-1), np.zeros(3)
            label = batch.label
            if label is not None and label.shape == (decisions, wanted.shape[-1]):
                label = label.argmax(-1)
            if label is not None and label.size == decisions and label.dtype.kind in "biuf":
                truth = label.reshape(-1)[places]
                known = (truth >= 0) & (truth == np.rint(truth))
                correct += known.sum(), (wanted.argmax(-1) == truth).sum(), (chosen == truth).sum()
            rivals = np.argsort(-wanted, axis=-1, kind="stable")[:, :_RIVALS]
            rivals[:, -1] = np.where((rivals == chosen[:, None]).any(-1), rivals[:, -1], chosen)
            padding = ((0, 0), (0, _RIVALS - rivals.shape[1]))
            pair = (np.take_along_axis(side, rivals, -1) for side in (wanted, found))
            best, theirs = (np.pad(side, padding, constant_values=_LEAST_LOGIT) for side in pair)
            owner = places * batch.size // max(decisions, 1)
            observed.append(_Decisions(best, theirs, owner, batch.size, set(rivals[:, 0].tolist()), correct))
        return observed

    def score(self, observed: Sequence[list[_Decisions]], samples: int) -> Score:
        starts = np.cumsum([0, *(parts[0].size for parts in observed)])
        owner = np.concatenate([x.owner + starts[at] for at, parts in enumerate(observed) for x in parts])
        parts = [part for each in observed for part in each]
        wanted, found = np.concatenate([p.wanted for p in parts]), np.concatenate([p.found for p in parts])
        if not self._warned and samples >= 16 and len(set().union(*(part.classes for part in parts))) == 1:
            self._warned = True
            warnings.warn(
                f"The float model gives all {samples} samples that were scored the same class, so the drop "
                "says nothing of the others. Add samples of each class, and check their preprocessing.",
                BitwrightWarning,
                stacklevel=2,
            )
        lost, unseen = expected_loss(wanted, found)
        confidence, chosen = np.exp(wanted[:, 0]), found.argmax(-1)
        drop, error, groups = ratio(*(np.bincount(owner, each, samples) for each in (lost, confidence)))
        kept = np.exp(wanted[np.arange(len(chosen)), chosen]).sum() / confidence.sum()
        details = {"agreement": (chosen == 0).mean(), "counted_drop": 100 * (1 - kept)}
        labelled, *right = sum((part.correct for part in parts), np.zeros(3))
        if labelled:
            details |= {"float_accuracy": right[0] / labelled, "accuracy": right[1] / labelled}
        return bounded(drop, error, groups, samples, details, slack=unseen / confidence.sum())


def expected_loss(wanted: Floats, found: Floats) -> tuple[Floats, float]:
    """Each decision's smoothed loss of probability, and what one more close call could have added.

    Both arguments are log probabilities, [decisions, rivals], with the float model's choice first.
    Few decisions change, so counting them is noisy. Instead each one's measured noise is applied to many
    jittered copies of its own logits. That is a kernel estimate of how dense close calls are; it keeps
    a systematic shift, heavy tails, and noise that is larger where the model is unsure.
    """
    count, real = len(wanted), wanted > _LEAST_LOGIT / 2
    gaps = wanted - wanted[:, :1]
    moved = found - found[:, :1]
    margins = np.sort(-gaps[:, 1])
    near = margins[min(round(1.5 * math.sqrt(count)), count // 2)]
    jitter = min(0.5 * near, _WIDEST_JITTER)
    # A mere change of temperature moves no decision, so it must not count as noise on jittered logits.
    usable = real[:, 1] & (moved[:, 1] > _LEAST_LOGIT / 2)
    power = float((gaps[usable, 1] ** 2).sum())
    slope = np.clip((gaps[usable, 1] * moved[usable, 1]).sum() / power, 0.5, 2) if power else 1.0
    noise = np.where(real, moved / slope - gaps, 0)
    reach = np.maximum(gaps, gaps + noise)[:, 1:].max(-1) > -5 * jitter
    close, lost = np.flatnonzero(reach), np.zeros(count)
    draws = int(np.clip(_DRAWS // max(len(close), 1), 16, 4096))
    width, rng = max(int(real.sum(-1).max()), 2), np.random.default_rng(0)
    for rows in np.array_split(close, len(close) * draws // 50_000 + 1):
        shaken = gaps[rows, None, :width] + rng.normal(0, jitter / math.sqrt(2), (len(rows), draws, width))
        chosen = (shaken + noise[rows, None, :width]).argmax(-1)
        row, draw = np.nonzero(chosen != shaken.argmax(-1))
        shares = softmax(shaken[row, draw], axis=-1)
        losses = shares.max(-1) - shares[np.arange(len(row)), chosen[row, draw]]
        lost[rows] = np.bincount(row, losses, len(rows)) / draws * np.exp(wanted[rows]).sum(-1)
    worst = float(np.abs(noise[:, 1]).max())
    return lost, 0.5 * math.tanh(worst / 4) * min(worst / max(2 * jitter, 1e-12), 1.0)
