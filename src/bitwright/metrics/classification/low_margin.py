"""Smoothed counts of changed decisions.

Few decisions change, so counting them is noisy. Instead each one's measured noise is applied to many
jittered copies of its own logits. That is a kernel estimate of the density of low-margin decisions; it keeps
a systematic shift, heavy tails, and noise that is larger where the model is unsure.

The widths and the slack were fitted by simulation, on the logits of quantized networks and on the noises in
the tests, for the least spread at which the bound holds nine times in ten.
"""

import math

import numpy as np
from scipy.special import softmax

from bitwright.metrics.arrays import Floats
from bitwright.metrics.bounds import Estimate, jackknife_ratio
from bitwright.metrics.classification.probabilities import LEAST_LOGIT
from bitwright.records import Array

_DRAWS = 400_000  # of jitter, for all decisions together. By hand: it bounds the time
_LEAST_DRAWS = 16  # for each decision. By hand
_MOST_DRAWS = 4096  # for each decision. By hand
_DRAWS_AT_ONCE = 50_000  # by hand: it bounds the memory
_WIDEST_JITTER = 1.5  # in logits. By simulation
_JITTER_REACH = 1.5  # the jitter spans this many times the square root of the decisions. By simulation
_DENSITY_REACH = 4  # the same, for the kernel that measures how common low margins are. By simulation
FAR_JITTERS = 5  # a decision whose margin is more jitters than this never changes, so it is skipped. By hand
# Once other samples show how common low margins are, the jitter is only there to pool the noise, and a
# low-margin decision that was not scored is less of a surprise.
_WIDER = 1.4  # multiplies the jitter then. By simulation
_LESS_SLACK = 0.85  # multiplies the slack then. By simulation
_LEAST_GROWTH = 0.5  # of all margins together, that is put down to a change of temperature. By hand
_MOST_GROWTH = 2  # the same. By hand
_MEDIAN_SQUARE = 0.455  # of a standard normal variable


def jitter_for(margins: Array, reach: float = _JITTER_REACH) -> float:
    """Choose the jitter's width: half of the margin that `reach * sqrt(count)` of the margins are under."""
    rank = min(round(reach * math.sqrt(margins.size)), margins.size // 2)
    margin = float(np.partition(margins, rank, axis=None)[rank])
    return max(0.5 * margin, 1e-9)


def margin_growth(before: Array, after: Array) -> float:
    """Fit the factor by which margins grew as a whole. That moves no decision, so it is not noise.

    Args:
        before: The float model's margins, [decisions].
        after: The candidate's.
    """
    power = float((before**2).sum())
    if not power:
        return 1.0
    return float(np.clip((before * after).sum() / power, _LEAST_GROWTH, _MOST_GROWTH))


def chance_of_change(noise: float, jitter: float) -> float:
    """Estimate the chance that this noise changes a decision whose margin is about the jitter."""
    return min(noise / (2 * jitter), 1.0)


def counted_loss(baseline: Floats, candidate: Floats) -> float:
    """Count, without smoothing, the share of probability that `expected_loss` estimates from these arrays."""
    of_chosen = baseline[np.arange(len(candidate)), candidate.argmax(-1)]
    kept = np.exp(of_chosen).sum() / np.exp(baseline[:, 0]).sum()
    return float(1 - kept)


def expected_changes(baseline: Floats, candidate: Floats) -> tuple[Floats, float]:
    """Estimate each decision's chance to change.

    Args:
        baseline: The float model's log probabilities, [decisions, rivals], with its own choice first.
        candidate: The candidate's, of the same classes.

    Returns:
        The chances, [decisions], and what one more low-margin decision could add to their sum.
    """
    gaps, noise = _gaps_and_noise(baseline, candidate)
    jitter = min(jitter_for(-gaps[:, 1]), _WIDEST_JITTER)
    chances = _simulate(gaps, noise, jitter, count_changes=True)
    worst_noise = float(np.abs(noise[:, 1]).max())
    return chances, chance_of_change(worst_noise, jitter)


def expected_loss(
    baseline: Floats, candidate: Floats, owner: Array, others: Floats
) -> tuple[Estimate, float]:
    """Estimate the share of the float model's probability of the chosen class that the candidate loses.

    That is what a low-margin decision loses, which only the scored samples show, times how common such
    decisions are, which every sample shows.

    Args:
        baseline: The float model's log probabilities, [decisions, rivals], with its own choice first.
        candidate: The candidate's, of the same classes.
        owner: The sample that each decision belongs to, [decisions].
        others: The float model's best two log probabilities on samples that were not scored, [count, 2].

    Returns:
        The estimate, and the share that one more low-margin decision could add.
    """
    gaps, noise = _gaps_and_noise(baseline, candidate)
    jitter = min(jitter_for(-gaps[:, 1]), _WIDEST_JITTER)
    slack_share = 1.0
    if len(others):
        jitter *= _WIDER
        slack_share = _LESS_SLACK

    lost = _simulate(gaps, noise, jitter) * np.exp(baseline).sum(-1)
    lost_by_sample = np.bincount(owner, lost)
    confidence = np.exp(baseline[:, 0])
    estimate = jackknife_ratio(lost_by_sample, np.bincount(owner, confidence))
    worst_noise = float(np.abs(noise[:, 1]).max())
    cost_of_change = slack_share * 0.5 * math.tanh(worst_noise / 4)
    slack = cost_of_change * chance_of_change(worst_noise, jitter) / confidence.sum()

    noise_variance = float(np.median(noise[:, 1] ** 2)) / _MEDIAN_SQUARE  # if the noise is normal
    closeness = _closeness(gaps[:, 1], jitter, noise_variance)
    closeness_of_a_tie = _closeness(np.zeros(1), jitter, noise_variance)[0]
    if not len(others) or not estimate.value or closeness.sum() < closeness_of_a_tie:
        return estimate, slack

    cost = jackknife_ratio(lost_by_sample, np.bincount(owner, closeness))
    # A mean of so many squares of normal noise is at least this unsure, however alike they came out.
    least_error = cost.value * math.sqrt(2 * closeness @ closeness) / closeness.sum()
    cost_error = max(cost.error, least_error)
    best_two = np.concatenate([baseline[:, :2], others])
    density, density_error = _low_margin_density(best_two, jitter, noise_variance)
    error = math.hypot(cost_error * density, density_error * cost.value)
    # Samples that were picked for their low margins stand for more than their own number.
    slack *= min(confidence.sum() * density / closeness.sum(), 1.0)
    return Estimate(cost.value * density, error, cost.groups), slack


def _gaps_and_noise(baseline: Floats, candidate: Floats) -> tuple[Floats, Floats]:
    """Give each rival's gap to the float model's choice and how far it moved, both [decisions, rivals]."""
    gaps = baseline - baseline[:, :1]
    new_gaps = candidate - candidate[:, :1]
    is_possible = baseline > LEAST_LOGIT / 2
    has_runner_up = is_possible[:, 1] & (new_gaps[:, 1] > LEAST_LOGIT / 2)
    growth = margin_growth(gaps[has_runner_up, 1], new_gaps[has_runner_up, 1])
    return gaps, np.where(is_possible, new_gaps / growth - gaps, 0)


def _simulate(gaps: Floats, noise: Floats, jitter: float, count_changes: bool = False) -> Floats:
    """Apply each decision's noise to jittered copies of its gaps, both [decisions, rivals].

    Returns:
        [decisions]: the mean probability that is lost, or with `count_changes` the share that change.
    """
    nearest_gap = np.maximum(gaps, gaps + noise)[:, 1:].max(-1)
    low_margin = np.flatnonzero(nearest_gap > -FAR_JITTERS * jitter)
    draws = int(np.clip(_DRAWS // max(len(low_margin), 1), _LEAST_DRAWS, _MOST_DRAWS))
    rivals = max(int((gaps > LEAST_LOGIT / 2).sum(-1).max()), 2)
    chunks = len(low_margin) * draws // _DRAWS_AT_ONCE + 1
    deviation = jitter / math.sqrt(2)  # of each logit, so that a gap has `jitter`
    rng = np.random.default_rng(0)
    means = np.zeros(len(gaps))
    for rows in np.array_split(low_margin, chunks):
        jittered = gaps[rows, None, :rivals] + rng.normal(0, deviation, (len(rows), draws, rivals))
        chosen = (jittered + noise[rows, None, :rivals]).argmax(-1)
        row, draw = np.nonzero(chosen != jittered.argmax(-1))
        losses = None
        if not count_changes:
            probabilities = softmax(jittered[row, draw], axis=-1)
            losses = probabilities.max(-1) - probabilities[np.arange(len(row)), chosen[row, draw]]
        means[rows] = np.bincount(row, losses, len(rows)) / draws
    return means


def _closeness(margins: Floats, width: float, noise_variance: float) -> Floats:
    """Weigh margins by a Gaussian kernel about 0, which the noise widens."""
    variance = width**2 + noise_variance
    return np.exp(-(margins**2) / (2 * variance)) / math.sqrt(variance)


def _low_margin_density(best_two: Floats, jitter: float, noise_variance: float) -> tuple[float, float]:
    """Estimate the `_closeness` for each unit of probability, and its error, from [decisions, 2]."""
    margins = best_two[:, 0] - best_two[:, 1]
    confidence = np.exp(best_two[:, 0])
    width = min(jitter_for(margins, _DENSITY_REACH), jitter)
    closeness = _closeness(margins, width, noise_variance)
    density = closeness.sum() / confidence.sum()
    error = float(np.linalg.norm(closeness - density * confidence) / confidence.sum())
    return density, error
