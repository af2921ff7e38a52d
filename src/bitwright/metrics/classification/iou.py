"""Rare classes: the mean IoU lost, with every class counting alike however few decisions it has.

A decision that changes from one class to another costs the difference of their probabilities, as in
`classes`. Each of the two classes bears that cost, over its own area. For a well-calibrated model this is
about the IoU that the class is expected to lose.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, ndtr

from bitwright.metrics.base import Floats, Metric, bounded, checked, jackknife
from bitwright.metrics.classification.classes import TEMPERATURE, log_probabilities
from bitwright.metrics.classification.grids import Grid
from bitwright.metrics.classification.low_margin import jitter_for, temperature
from bitwright.records import Array, Batch, Score, Tensors

# Of one sample. By hand, these bound time and memory: the scores that are looked at, and the decisions kept.
_MOST_SCORES = 1 << 22
_MOST_DECISIONS = 1024
_SURE_SHARE = 0.05  # by hand: a sure decision's chance to be kept, beside a close one's of the same class
# A class of this size counts half, so that a stray pixel cannot rule. By hand: decisions, or a share of all.
_SMALL_CLASS = 4.0
_SMALL_SHARE = 1e-4
_LEAST_SCORE = 0.25  # what one such class scores, if half of it is right. It stands in where there is none
_WIDEST_JITTER = 0.75  # in logits. By simulation: wider, it finds close calls where there are none
# What a class loses for each share of its area that it gains or loses as a whole. That is so if a quarter,
# or three quarters, of the decisions at its border are right, where a calibrated model has half.
_SHIFT_COST = 0.25


class _Sample(NamedTuple):
    """Some of the float model's decisions for one batch."""

    places: Array  # [decisions]
    weights: Floats  # how many each stands for
    log_p: Floats  # [decisions, classes]
    rarity: Floats  # [decisions]: sums to one, with about the same for each class


class _Contests(NamedTuple):
    """Each decision as one between the float model's class and its strongest rival in the candidate."""

    chosen: Array  # [decisions]
    rival: Array
    confidence: Array  # the float model's probability of its class
    before: Array  # its margin over the rival, in logits
    after: Array  # the candidate's
    weights: Array
    owner: Array  # the sample that each belongs to


class _Changes(NamedTuple):
    """To expect of each decision, under a jittered threshold: see `close_calls`. All are [decisions]."""

    lost: Floats  # the probability
    moved: Floats  # the chance that it goes over to the rival, less that of the way back


def _density(x: Floats) -> Floats:
    return np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def _changes(before: Floats, after: Floats, jitter: float) -> _Changes:
    """A decision changes if the jitter takes exactly one of its two margins under 0."""
    start = -before / jitter
    end = -after / jitter
    moved = ndtr(end) - ndtr(start)
    chance = np.abs(moved)
    # The float model's jittered margin, summed over the draws that change: a truncated normal's mean.
    margins = np.abs(before * moved + jitter * (_density(start) - _density(end)))
    mean_margin = np.minimum(margins / np.maximum(chance, 1e-12), np.abs(after - before))
    return _Changes(chance * np.tanh(mean_margin / 2), moved)


def _best_two(scores: Array) -> tuple[Array, Array]:
    """[decisions] each, from [decisions, classes]."""
    best = scores.argmax(axis=1)
    return best, _best_but(scores, best)


def _best_but(scores: Array, excluded: Array) -> Array:
    others = scores.copy()
    others[np.arange(len(scores)), excluded] = -np.inf
    return np.asarray(others.argmax(axis=1))


def _margins(log_p: Array, chosen: Array, rival: Array) -> Array:
    rows = np.arange(len(log_p))
    return np.asarray(log_p[rows, chosen] - log_p[rows, rival])


class IouMetric(Metric):
    """`ruling` is the class that is left out of the mean, such as the background."""

    name = "iou"
    counts_decisions = True
    description = "mean IoU lost, with each rare class counting alike"
    gain = 4.0

    def __init__(self, grid: Grid, ruling: int | None) -> None:
        self.outputs = (grid.output,)
        self._grid = grid
        self._ruling = ruling

    def _log_p(self, scores: Array, places: Array) -> Floats:
        return log_probabilities(self._grid.rows(scores, places), self._grid.probabilities)

    def _keeping_chances(self, scores: Array, places: Array, most: int) -> Floats:
        """[places]: high for a rare class and for a close call, which an even sample of pixels would miss."""
        log_p = self._log_p(scores, places)
        best, second = _best_two(checked(log_p))
        closeness = np.exp(-_margins(log_p, best, second))
        best = self._grid.classes(best, places, scores.shape[:-1])
        second = self._grid.classes(second, places, scores.shape[:-1])
        areas = np.bincount(best, minlength=second.max() + 1) + _small_class(len(places))
        importance = (_SURE_SHARE + closeness) / areas[best] + closeness / areas[second]
        chances = importance * most / importance.sum()
        # What a small class cannot use of its share goes to the others.
        unused = most / np.minimum(chances, 1).sum()
        return np.asarray(np.minimum(chances * unused, 1), np.float64)

    def digest(self, batch: Batch, outputs: Tensors) -> _Sample:
        scores = self._grid.scores(batch, outputs)
        places = self._grid.real(batch, scores.shape[:-1])
        rng = np.random.default_rng(np.abs(batch.ids))
        share = min(_MOST_SCORES * batch.size / max(len(places) * scores.shape[-1], 1), 1.0)
        if share < 1:
            places = places[rng.random(len(places)) < share]
        weights = np.full(len(places), 1 / share)
        if len(places) > _MOST_DECISIONS * batch.size:
            chances = self._keeping_chances(scores, places, _MOST_DECISIONS * batch.size)
            kept = rng.random(len(places)) < chances
            places = places[kept]
            weights = weights[kept] / chances[kept]
        log_p = checked(self._log_p(scores, places))
        chosen = self._grid.classes(log_p.argmax(axis=1), places, scores.shape[:-1])
        areas = np.bincount(chosen, weights) + _small_class(weights.sum())
        rarity = weights / areas[chosen]
        return _Sample(places, weights, log_p, rarity / rarity.sum())

    def distance(self, batch: Batch, digest: _Sample, outputs: Tensors) -> float:
        """The KL divergence at a raised temperature, with the classes weighed alike."""
        log_p = self._log_p(self._grid.scores(batch, outputs), digest.places)
        wanted = log_softmax(digest.log_p / TEMPERATURE, axis=1)
        found = log_softmax(log_p / TEMPERATURE, axis=1)
        return float(digest.rarity @ (np.exp(wanted) * (wanted - found)).sum(axis=1))

    def observe(self, batch: Batch, digest: _Sample, outputs: Tensors) -> tuple[_Contests, int]:
        scores = self._grid.scores(batch, outputs)
        shape = scores.shape[:-1]
        found = checked(self._log_p(scores, digest.places))
        chosen = digest.log_p.argmax(axis=1)
        rival = _best_but(found, chosen)
        contests = _Contests(
            chosen=self._grid.classes(chosen, digest.places, shape).astype(np.int32),
            rival=self._grid.classes(rival, digest.places, shape).astype(np.int32),
            confidence=np.exp(digest.log_p.max(axis=1)).astype(np.float32),
            before=_margins(digest.log_p, chosen, rival).astype(np.float32),
            after=_margins(found, chosen, rival).astype(np.float32),
            weights=digest.weights.astype(np.float32),
            owner=(digest.places * batch.size // max(math.prod(shape), 1)).astype(np.int32),
        )
        return contests, batch.size

    def score(self, observed: Sequence[tuple[_Contests, int]], samples: int) -> Score:
        starts = np.cumsum([0, *(size for _, size in observed)])
        batches = [own._replace(owner=own.owner + starts[at]) for at, (own, _) in enumerate(observed)]
        contests = _Contests(*map(np.concatenate, zip(*batches, strict=True)))
        if not len(contests.chosen):
            return bounded(0.0, 0.0, 0, samples, {})
        before = contests.before.astype(np.float64)
        after = contests.after / temperature(before, contests.after.astype(np.float64))
        jitter = min(jitter_for(before), _WIDEST_JITTER)
        ledger = _Ledger(contests, _changes(before, after, jitter), self._ruling)
        drop, error, groups = jackknife(lambda kept: ledger.drop(kept[contests.owner]), samples)
        moves = np.abs(after - before)[before <= np.quantile(before, 0.25)]
        worst = float(moves.max())
        one_more_close_call = 0.5 * math.tanh(worst / 4) * min(worst / (2 * jitter), 1.0)
        return bounded(drop, error, groups, samples, ledger.details(), ledger.slack(one_more_close_call))


def _small_class(decisions: float) -> float:
    return max(_SMALL_CLASS, _SMALL_SHARE * decisions)


class _Ledger:
    """Adds up what each class has and loses."""

    def __init__(self, contests: _Contests, changes: _Changes, ruling: int | None) -> None:
        self._contests = contests
        weights = contests.weights.astype(np.float64)
        both = contests.confidence * (1 + np.exp(-contests.before))  # the two classes' probability
        self._lost = weights * changes.lost * both
        self._moved = weights * changes.moved
        self._right = weights * contests.confidence
        self._small = _small_class(weights.sum())
        classes = int(max(contests.chosen.max(), contests.rival.max())) + 1
        self._counted = np.arange(classes) != ruling
        self._everything = np.ones(len(weights), bool)

    def _sums(self, classes: Array, values: Array, kept: NDArray[np.bool_]) -> Floats:
        """[classes], with 0 for the one that does not count."""
        return np.asarray(np.bincount(classes, values * kept, len(self._counted)) * self._counted, np.float64)

    def _prices(self, kept: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """[classes] each: the share of the mean that one of its decisions is worth, and its own score."""
        areas = self._sums(self._contests.chosen, self._contests.weights, kept) + self._small
        scores = self._sums(self._contests.chosen, self._right, kept) / areas
        return self._counted / areas / max(float(scores.sum()), _LEAST_SCORE), scores

    def _shift(self, prices: Floats, kept: NDArray[np.bool_]) -> tuple[float, float]:
        """The share of area that the classes gain or lose together, and what more may hide in the noise."""
        growth = kept * self._moved * (prices[self._contests.rival] - prices[self._contests.chosen])
        total = abs(float(growth.sum()))
        # Noise alone leaves a sum that is not 0. Its expected square is the sum of the squares.
        shift = math.sqrt(max(total**2 - float(growth @ growth), 0.0))
        return shift, (total - shift) / 2  # half, by simulation

    def drop(self, kept: NDArray[np.bool_]) -> float:
        """From the kept [decisions]."""
        prices, _ = self._prices(kept)
        of_both = prices[self._contests.chosen] + prices[self._contests.rival]
        shift, _ = self._shift(prices, kept)
        return float(self._lost @ (kept * of_both)) + _SHIFT_COST * shift

    def slack(self, unseen: float) -> float:
        """What the bound adds for a hidden shift, and if a class of the usual size loses `unseen` more."""
        prices, scores = self._prices(self._everything)
        usual_price = np.average(prices, weights=scores) if scores.any() else prices.max()
        _, hidden = self._shift(prices, self._everything)
        return float(unseen * usual_price) + _SHIFT_COST * hidden

    def details(self) -> dict[str, float]:
        """The plain count, with the float model's decisions as the truth."""
        contests = self._contests
        changed = contests.after < 0
        areas = self._sums(contests.chosen, contests.weights, self._everything)
        shared = self._sums(contests.chosen, contests.weights, ~changed)
        union = areas + self._sums(contests.rival, contests.weights, changed)
        present = areas > 0
        details = {"rare_classes": float(present.sum()), "rare_share": areas.sum() / contests.weights.sum()}
        if present.any():
            details["counted_drop"] = 100 * (1 - np.mean(shared[present] / union[present]))
        return details
