"""Smoothed counts of changed decisions.

Few decisions change, so counting them is noisy. Instead each one's measured noise is applied to many
jittered copies of its own logits. That is a kernel estimate of how dense close calls are; it keeps a
systematic shift, heavy tails, and noise that is larger where the model is unsure.

The widths and the slack were fitted by simulation, on the logits of quantized networks and on the noises in
the tests, for the least spread at which the bound holds nine times in ten.
"""

import math

import numpy as np
from scipy.special import softmax

from bitwright.metrics.base import Floats, ratio
from bitwright.records import Array

LEAST_LOGIT = -1e4  # a floor that keeps logarithms finite
_DRAWS = 400_000  # in all. By hand: it bounds the time
_WIDEST_JITTER = 1.5  # in logits
# Once other samples show how common close calls are, the jitter is only there to pool the noise, and a close
# call that was not scored is less of a surprise.
_WIDER, _LESS_SLACK = 1.4, 0.85


def jitter_for(margins: Array, reach: float = 1.5) -> float:
    """Half of the margin that `reach * sqrt(count)` decisions are under."""
    place = min(round(reach * math.sqrt(margins.size)), margins.size // 2)
    return max(0.5 * float(np.partition(margins, place, axis=None)[place]), 1e-9)


def temperature(before: Array, after: Array) -> float:
    """How much the margins grew as a whole. That moves no decision, so it must not count as noise."""
    power = float((before**2).sum())
    return float(np.clip((before * after).sum() / power, 0.5, 2)) if power else 1.0


def _noise(wanted: Floats, found: Floats) -> tuple[Floats, Floats]:
    """Each rival's gap to the float model's choice, and how far it moved."""
    gaps, moved, real = wanted - wanted[:, :1], found - found[:, :1], wanted > LEAST_LOGIT / 2
    usable = real[:, 1] & (moved[:, 1] > LEAST_LOGIT / 2)
    return gaps, np.where(real, moved / temperature(gaps[usable, 1], moved[usable, 1]) - gaps, 0)


def _losses(gaps: Floats, noise: Floats, jitter: float, whole: bool = False) -> Floats:
    """[decisions], from [decisions, rivals]: the probability lost, or if `whole` the chance of a change."""
    close = np.flatnonzero(np.maximum(gaps, gaps + noise)[:, 1:].max(-1) > -5 * jitter)
    draws, lost = int(np.clip(_DRAWS // max(len(close), 1), 16, 4096)), np.zeros(len(gaps))
    width, rng = max(int((gaps > LEAST_LOGIT / 2).sum(-1).max()), 2), np.random.default_rng(0)
    for rows in np.array_split(close, len(close) * draws // 50_000 + 1):
        shaken = gaps[rows, None, :width] + rng.normal(0, jitter / math.sqrt(2), (len(rows), draws, width))
        chosen = (shaken + noise[rows, None, :width]).argmax(-1)
        row, draw = np.nonzero(chosen != shaken.argmax(-1))
        shares = softmax(shaken[row, draw], axis=-1)
        losses = shares.max(-1) - shares[np.arange(len(row)), chosen[row, draw]]
        lost[rows] = np.bincount(row, None if whole else losses, len(rows)) / draws
    return lost


def expected_changes(wanted: Floats, found: Floats) -> tuple[Floats, float]:
    """Each decision's chance to change, and what one more close call could add. Takes as `expected_loss`."""
    gaps, noise = _noise(wanted, found)
    jitter = min(jitter_for(-gaps[:, 1]), _WIDEST_JITTER)
    return _losses(gaps, noise, jitter, whole=True), min(float(np.abs(noise[:, 1]).max()) / (2 * jitter), 1.0)


def expected_loss(
    wanted: Floats, found: Floats, owner: Array, others: Floats
) -> tuple[float, float, int, float]:
    """The share of probability lost, its standard error and groups, and what one more close call could add.

    `wanted` and `found` are log probabilities, [decisions, rivals], with the float model's choice first, and
    `owner` is each decision's sample. `others` are the float model's best two on other samples, [count, 2].
    The drop is what a close call loses, which only the scored samples show, times how common close calls
    are, which every sample shows.
    """
    gaps, noise = _noise(wanted, found)
    wider, share = (_WIDER, _LESS_SLACK) if len(others) else (1.0, 1.0)
    jitter = wider * min(jitter_for(-gaps[:, 1]), _WIDEST_JITTER)
    lost, confidence = _losses(gaps, noise, jitter) * np.exp(wanted).sum(-1), np.exp(wanted[:, 0])
    worst = float(np.abs(noise[:, 1]).max())
    slack = share * 0.5 * math.tanh(worst / 4) * min(worst / (2 * jitter), 1.0) / confidence.sum()
    blur = float(np.median(noise[:, 1] ** 2)) / 0.455  # the noise's variance, if it is normal

    def closeness(margins: Floats, width: float) -> Floats:
        return np.exp(-(margins**2) / (2 * (width**2 + blur))) / math.sqrt(width**2 + blur)

    near = closeness(gaps[:, 1], jitter)
    drop, error, groups = ratio(np.bincount(owner, lost), np.bincount(owner, confidence))
    if not len(others) or not drop or near.sum() < closeness(np.zeros(1), jitter)[0]:
        return drop, error, groups, slack
    everyone = np.concatenate([wanted[:, :2], others])
    margins, sure = everyone[:, 0] - everyone[:, 1], np.exp(everyone[:, 0])
    dense = closeness(margins, min(jitter_for(margins, 4), jitter))
    density = dense.sum() / sure.sum()
    each, error, groups = ratio(np.bincount(owner, lost), np.bincount(owner, near))
    # A mean of so many squares of normal noise is at least this unsure, however alike they came out.
    error = max(error, each * math.sqrt(2 * near @ near) / near.sum())
    unsure = float(np.linalg.norm(dense - density * sure) / sure.sum())
    # Samples that were picked as close calls stand for more than their own number.
    slack *= min(confidence.sum() * density / near.sum(), 1.0)
    return each * density, math.hypot(error * density, unsure * each), groups, slack
