"""Rare classes: the mean IoU lost, with every class counting alike however few decisions it has.

A decision that changes from one class to another costs the difference of their probabilities, as in
`classes`. Each of the two classes bears that cost, over its own area. For a well-calibrated model this is
about the IoU that the class is expected to lose.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bitwright.metrics.arrays import Flags, Floats, require_finite
from bitwright.metrics.base import Metric
from bitwright.metrics.bounds import Estimate, bounded_score, jackknife
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.classification.low_margin import chance_of_change, jitter_for, margin_growth
from bitwright.metrics.classification.probabilities import divergences, softened
from bitwright.records import Array, Batch, Score, Tensors

_MOST_SCORES = 1 << 22  # of one sample, that are looked at. By hand: it bounds time and memory
_MOST_DECISIONS = 1024  # of one sample, that are kept. By hand: it bounds time and memory
_SURE_SHARE = 0.05  # a sure decision's chance to be kept, beside a tied one's of the same class. By hand
# A small class counts half, so that a stray pixel cannot decide the mean.
_SMALL_CLASS = 4.0  # its size in decisions. By hand
_SMALL_SHARE = 1e-4  # or as a share of all decisions, if that is more. By hand
_LEAST_SCORE = 0.25  # what one such class scores, if half of it is right. It stands in where there is none
_WIDEST_JITTER = 0.75  # in logits. By simulation: wider, it finds low margins where there are none
_LOW_MARGIN_SHARE = 0.25  # of the decisions, among which the worst noise sets the slack. By hand
_HIDDEN_SHARE = 0.5  # of the change of area that is put down to noise, which the bound adds. By simulation
# What a class loses for each share of its area that it gains or loses as a whole. That is so if a quarter,
# or three quarters, of the decisions at its border are right, where a calibrated model has half.
_SHIFT_COST = 0.25


class _Digest(NamedTuple):
    """A weighted sample of the float model's decisions for one batch."""

    places: Array  # [decisions]
    weights: Floats  # [decisions]: how many each stands for
    log_p: Floats  # [decisions, classes]
    rarity: Floats  # [decisions]: sums to one, with about the same for each class


class _Contests(NamedTuple):
    """Each decision as one between two classes. All fields are [decisions]."""

    chosen: Array  # the float model's class
    rival: Array  # the strongest other class in the candidate
    confidence: Array  # the float model's probability of its class
    before: Array  # its margin over the rival, in logits
    after: Array  # the candidate's
    weights: Array  # how many decisions each stands for
    owner: Array  # the sample that each belongs to


class _Observation(NamedTuple):
    contests: _Contests
    samples: int


class _Changes(NamedTuple):
    """What to expect of each decision under a jittered threshold (see `low_margin`), as [decisions]."""

    lost: Floats  # the probability that it loses
    moved: Floats  # the chance that it goes over to the rival, less that of the way back


def _normal_density(values: Floats) -> Floats:
    return np.exp(-(values**2) / 2) / math.sqrt(2 * math.pi)


def _expected_changes(before: Floats, after: Floats, jitter: float) -> _Changes:
    """A decision changes if the jitter takes exactly one of its two margins under 0."""
    start = -before / jitter
    end = -after / jitter
    moved = ndtr(end) - ndtr(start)
    chance = np.abs(moved)
    # The float model's jittered margin, summed over the draws that change: a truncated normal's mean.
    margins = np.abs(before * moved + jitter * (_normal_density(start) - _normal_density(end)))
    mean_margin = np.minimum(margins / np.maximum(chance, 1e-12), np.abs(after - before))
    return _Changes(chance * np.tanh(mean_margin / 2), moved)


def _best_other(scores: Array, excluded: Array) -> Array:
    """Find the best of the [decisions, classes], leaving out one class of each, [decisions]."""
    others = scores.copy()
    others[np.arange(len(scores)), excluded] = -np.inf
    return np.asarray(others.argmax(axis=1))


def _margins(log_p: Array, chosen: Array, rival: Array) -> Array:
    rows = np.arange(len(log_p))
    return np.asarray(log_p[rows, chosen] - log_p[rows, rival])


def _small_class_size(decisions: float) -> float:
    return max(_SMALL_CLASS, _SMALL_SHARE * decisions)


class IouMetric(Metric[_Digest, _Observation]):
    """Compares the two models' decisions class by class.

    Args:
        grid: The decisions.
        background: The class that is left out of the mean, if one dominates the others.
    """

    name = "iou"
    description = "mean IoU lost, with each rare class counting alike"
    gain = 4.0
    counts_decisions = True

    def __init__(self, grid: Grid, background: int | None) -> None:
        self.outputs = (grid.output,)
        self._grid = grid
        self._background = background

    def _keeping_chances(self, scores: Array, places: Array, most: int) -> Floats:
        """Give each of the [places] a chance to be kept, so that about `most` are.

        It is high for a rare class and for a low margin, which an even sample of pixels would miss.
        """
        shape = scores.shape[:-1]
        log_p = require_finite(self._grid.log_probabilities(scores, places))
        best = log_p.argmax(axis=1)
        second = _best_other(log_p, best)
        closeness = np.exp(-_margins(log_p, best, second))
        best_class = self._grid.classes(best, places, shape)
        second_class = self._grid.classes(second, places, shape)
        areas = np.bincount(best_class, minlength=second_class.max() + 1) + _small_class_size(len(places))
        importance = (_SURE_SHARE + closeness) / areas[best_class] + closeness / areas[second_class]
        chances = importance * most / importance.sum()
        # What a small class cannot use of its share goes to the others.
        boost = most / np.minimum(chances, 1).sum()
        return np.asarray(np.minimum(chances * boost, 1), np.float64)

    def digest(self, batch: Batch, outputs: Tensors) -> _Digest:
        scores = self._grid.scores(batch, outputs)
        shape = scores.shape[:-1]
        places = self._grid.real_places(batch, shape)
        rng = np.random.default_rng(np.abs(batch.ids))

        share = min(_MOST_SCORES * batch.size / max(len(places) * scores.shape[-1], 1), 1.0)
        if share < 1:
            places = places[rng.random(len(places)) < share]
        weights = np.full(len(places), 1 / share)
        most = _MOST_DECISIONS * batch.size
        if len(places) > most:
            chances = self._keeping_chances(scores, places, most)
            kept = rng.random(len(places)) < chances
            places = places[kept]
            weights = weights[kept] / chances[kept]

        log_p = require_finite(self._grid.log_probabilities(scores, places))
        chosen = self._grid.classes(log_p.argmax(axis=1), places, shape)
        areas = np.bincount(chosen, weights) + _small_class_size(weights.sum())
        rarity = weights / areas[chosen]
        return _Digest(places, weights, log_p, rarity / rarity.sum())

    def distance(self, batch: Batch, digest: _Digest, outputs: Tensors) -> float:
        """Compute the KL divergence at a raised temperature, with the classes weighed alike."""
        candidate = self._grid.log_probabilities(self._grid.scores(batch, outputs), digest.places)
        return float(digest.rarity @ divergences(softened(digest.log_p), softened(candidate)))

    def observe(self, batch: Batch, digest: _Digest, outputs: Tensors) -> _Observation:
        scores = self._grid.scores(batch, outputs)
        shape = scores.shape[:-1]
        candidate = require_finite(self._grid.log_probabilities(scores, digest.places))
        chosen = digest.log_p.argmax(axis=1)
        rival = _best_other(candidate, chosen)
        contests = _Contests(
            chosen=self._grid.classes(chosen, digest.places, shape).astype(np.int32),
            rival=self._grid.classes(rival, digest.places, shape).astype(np.int32),
            confidence=np.exp(digest.log_p.max(axis=1)).astype(np.float32),
            before=_margins(digest.log_p, chosen, rival).astype(np.float32),
            after=_margins(candidate, chosen, rival).astype(np.float32),
            weights=digest.weights.astype(np.float32),
            owner=(digest.places * batch.size // max(math.prod(shape), 1)).astype(np.int32),
        )
        return _Observation(contests, batch.size)

    def score(self, observed: Sequence[_Observation], samples: int) -> Score:
        contests = _joined(observed)
        if not len(contests.chosen):
            return bounded_score(Estimate(0.0, 0.0, 0), samples, {})
        before = contests.before.astype(np.float64)
        after = contests.after / margin_growth(before, contests.after.astype(np.float64))
        jitter = min(jitter_for(before), _WIDEST_JITTER)
        totals = _ClassTotals(contests, _expected_changes(before, after, jitter), self._background)
        estimate = jackknife(lambda kept: totals.drop(kept[contests.owner]), samples)

        is_low_margin = before <= np.quantile(before, _LOW_MARGIN_SHARE)
        worst_noise = float(np.abs(after - before)[is_low_margin].max())
        cost_of_one_more = 0.5 * math.tanh(worst_noise / 4) * chance_of_change(worst_noise, jitter)
        return bounded_score(estimate, samples, totals.details(), totals.slack(cost_of_one_more))


def _joined(observed: Sequence[_Observation]) -> _Contests:
    """Join the contests of all batches, with the samples counted through."""
    starts = np.cumsum([0, *(batch.samples for batch in observed)])
    parts = []
    for (contests, _), start in zip(observed, starts, strict=False):
        parts.append(contests._replace(owner=contests.owner + start))
    return _Contests._make(np.concatenate(field) for field in zip(*parts, strict=True))


class _ClassTotals:
    """Adds up what each class has and loses. In its methods, `kept` flags the [decisions] that count."""

    def __init__(self, contests: _Contests, changes: _Changes, background: int | None) -> None:
        self._contests = contests
        weights = contests.weights.astype(np.float64)
        probability_of_both = contests.confidence * (1 + np.exp(-contests.before))
        self._lost = weights * changes.lost * probability_of_both
        self._moved = weights * changes.moved
        self._right = weights * contests.confidence
        self._small_size = _small_class_size(weights.sum())
        classes = int(max(contests.chosen.max(), contests.rival.max())) + 1
        self._is_counted = np.arange(classes) != background
        self._everything = np.ones(len(weights), bool)

    def _sums(self, classes: Array, values: Array, kept: Flags) -> Floats:
        """Sum the values by class, [classes], with 0 for the background."""
        sums = np.bincount(classes, values * kept, len(self._is_counted))
        return np.asarray(sums * self._is_counted, np.float64)

    def _prices_and_scores(self, kept: Flags) -> tuple[Floats, Floats]:
        """Give for each class the share of the mean that one of its decisions is worth, and its own score."""
        areas = self._sums(self._contests.chosen, self._contests.weights, kept) + self._small_size
        scores = self._sums(self._contests.chosen, self._right, kept) / areas
        prices = self._is_counted / areas / max(float(scores.sum()), _LEAST_SCORE)
        return prices, scores

    def _shift(self, prices: Floats, kept: Flags) -> tuple[float, float]:
        """Give the share of area that the classes gain or lose together, and what more the noise may hide."""
        growth = kept * self._moved * (prices[self._contests.rival] - prices[self._contests.chosen])
        total = abs(float(growth.sum()))
        # Noise alone leaves a sum that is not 0. Its expected square is the sum of the squares.
        shift = math.sqrt(max(total**2 - float(growth @ growth), 0.0))
        return shift, _HIDDEN_SHARE * (total - shift)

    def drop(self, kept: Flags) -> float:
        prices, _ = self._prices_and_scores(kept)
        price_of_both = prices[self._contests.chosen] + prices[self._contests.rival]
        shift, _ = self._shift(prices, kept)
        return float(self._lost @ (kept * price_of_both)) + _SHIFT_COST * shift

    def slack(self, unseen: float) -> float:
        """Allow for a hidden shift, and for a class of the usual size that loses `unseen` more."""
        prices, scores = self._prices_and_scores(self._everything)
        usual_price = np.average(prices, weights=scores) if scores.any() else prices.max()
        _, hidden_shift = self._shift(prices, self._everything)
        return float(unseen * usual_price) + _SHIFT_COST * hidden_shift

    def details(self) -> dict[str, float]:
        """Count without smoothing, with the float model's decisions as the truth."""
        contests = self._contests
        changed = contests.after < 0
        areas = self._sums(contests.chosen, contests.weights, self._everything)
        intersection = self._sums(contests.chosen, contests.weights, ~changed)
        union = areas + self._sums(contests.rival, contests.weights, changed)
        present = areas > 0
        details = {"rare_classes": float(present.sum()), "rare_share": areas.sum() / contests.weights.sum()}
        if present.any():
            details["counted_drop"] = 100 * (1 - np.mean(intersection[present] / union[present]))
        return details
