"""The correction loop, which finds the plan whose bound on held-out data should just keep the budget.

Losses add up only roughly. So the best plan under a limit on the summed loss is run, and the limit is moved.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright import tuning
from bitwright.metrics.checks import STRESS_FACTOR
from bitwright.recipes.costs import Builder, Trial
from bitwright.records import Settings
from bitwright.stages.search.estimates import Estimates, Rate, is_scalable
from bitwright.stages.search.program import Point

_TINY_BOUND = 1e-12  # keeps a bound of 0 from a division by zero

# A plan whose estimated size is over this share of the size that earns full efficiency was aimed at it.
_AT_SIZE_CAP = 0.98


class _Tried(NamedTuple):
    """A plan's estimated loss, and the bound that its trial forecasts."""

    loss: float
    bound: float


def aim_at_budget(
    estimates: Estimates, builder: Builder, budget: float, least_loss: Point, settings: Settings
) -> tuple[Estimates, Point]:
    """Find the preferred plan among those whose bounds on held-out data are expected to keep the budget.

    Args:
        estimates: Their `eight_bit_trial` gives the first aim.
        builder: Runs and weighs plans.
        budget: In percent.
        least_loss: The quantized plan that loses least, which is the answer if no other passes.
        settings: What the user prefers, and the effort.

    Returns:
        The estimates with the new trials, and the plan.
    """
    effort = settings.work
    rate = estimates.rate
    first_trial = estimates.eight_bit_trial
    at_eight_bits = _Tried(estimates.program.point(first_trial.choices).loss, first_trial.forecast)
    limit = rate.loss(_first_aim(first_trial, budget) / 100)
    passed = None
    tried = []
    for turn in range(1, effort.corrections + tuning.RETREATS):
        estimates, best = _best_under(limit, estimates, builder, settings.prefer)
        point = best or least_loss
        if passed and point.choices == passed.choices:
            break
        estimates, trial = estimates.after_trying(point.choices, builder)
        bound = _pooled_forecast(trial, estimates)
        tried.append(_Tried(point.loss, bound))
        if bound <= budget:
            passed = point

        if passed is None and _bound_has_no_room(trial, bound, budget):
            break
        if best and _is_near(bound, budget, trial, effort.trust):  # the last step is taken without a trial
            step = rate.loss_ratio(min(tuning.AIM * budget / bound, tuning.LONGEST_STEP))
            estimates, last = _best_under(point.loss * step, estimates, builder, settings.prefer)
            return estimates, last or passed or least_loss
        is_effort_spent = passed is not None and turn >= effort.corrections and not _has_room(tried, budget)
        is_hopeless = passed is None and point is least_loss
        if is_effort_spent or is_hopeless:
            break

        limit = _next_limit(tried, budget, rate)
        if all(attempt.bound <= budget for attempt in tried):
            limit = max(limit, _extrapolated(at_eight_bits, tried[-1], tuning.AIM * budget))
    return estimates, passed or least_loss


def aim_without_bound(
    estimates: Estimates, builder: Builder, drop: float, settings: Settings
) -> tuple[Estimates, Point | None]:
    """Find the preferred plan that is expected to lose `drop` percent, where no bound will keep the budget.

    Returns:
        The estimates with the new trials, and the plan if there is one.
    """
    point = estimates.preference(settings.prefer).best(_loss_that_costs(drop, estimates))
    for _ in range(settings.work.corrections):
        if point is None or any(trial.choices == point.choices for trial in estimates.trials):
            break
        estimates, _ = estimates.after_trying(point.choices, builder)
        point = estimates.preference(settings.prefer).best(_loss_that_costs(drop, estimates))
    return estimates, point


def _loss_that_costs(drop: float, estimates: Estimates) -> float:
    """Scale from the last trial. If that counted only a few changes, pool it with all the others."""
    trials = [trial for trial in estimates.trials[estimates.rated_by :] if _worst_drop(trial) < math.inf]
    if trials and not has_wide_bound(trials[-1]):
        trials = trials[-1:]
    losses = np.array([estimates.program.point(trial.choices).loss for trial in trials])
    if not losses.any():
        return estimates.rate.loss(drop / 100)
    exponent = estimates.rate.exponent
    factor = sum(map(_worst_drop, trials)) / 100 / np.sum(losses**exponent)
    farthest = losses.max() * estimates.rate.loss_ratio(tuning.MOST_DROP_RATIO)
    return float(min(Rate(factor, exponent).loss(drop / 100), farthest) if factor else farthest)


def _bound_has_no_room(trial: Trial, bound: float, budget: float) -> bool:
    """Whether a plan that loses next to nothing has a bound over the budget, so that none will do better."""
    return bound > budget and _worst_drop(trial) < tuning.NEARLY_UNSPENT * budget


def _worst_drop(trial: Trial) -> float:
    """On the user's samples or on any stress samples, for the budget that each has."""
    return max([trial.score.drop, *(score.drop / STRESS_FACTOR for score in trial.stress.values())])


def has_wide_bound(trial: Trial) -> bool:
    """Whether a trial's bound lies so far over its drop that neither is to be relied on."""
    return trial.score.upper >= tuning.NARROW_BOUND * trial.score.drop


def _is_near(bound: float, budget: float, trial: Trial, trust: float) -> bool:
    """Whether a bound is within the factor `trust` of the budget, or within more if its trial is unsure."""
    least_trust = tuning.WIDE_TRUST if has_wide_bound(trial) else 1
    trust = max(trust, least_trust)
    return budget / trust < bound < budget * trust


def _has_room(tried: Sequence[_Tried], budget: float) -> bool:
    """Whether a better plan must lie between one that failed and those that left much of the budget."""
    bounds = [attempt.bound for attempt in tried]
    best_pass = max((bound for bound in bounds if bound <= budget), default=0)
    return max(bounds) > budget and best_pass < tuning.WELL_SPENT * budget


def _first_aim(trial: Trial, budget: float) -> float:
    """The drop to try for, from the 8-bit trial. Much of its bound may not grow as the weights narrow."""
    aim = tuning.AIM * budget
    drop = trial.score.drop
    if not is_scalable(drop):
        return aim
    bound_in_drops = min(max(trial.forecast / drop, 1), tuning.WIDEST_BOUND)
    if_all_of_it_grows = aim / bound_in_drops
    room = aim - trial.forecast
    if_it_grows_as_usual = drop + room / min(bound_in_drops, tuning.USUAL_BOUND)
    return max(if_all_of_it_grows, if_it_grows_as_usual)


def _best_under(
    limit: float, estimates: Estimates, builder: Builder, prefer: str
) -> tuple[Estimates, Point | None]:
    """The preferred plan under a limit on the loss.

    A config's efficiency has a cap on the gain in size, and a plan that is aimed at that cap should land on
    it. So such a plan is weighed, which is cheap beside running it, and sought again if it is too large.
    """
    point = estimates.preference(prefer).best(limit)
    if point is None or prefer != "balanced" or estimates.spends:
        return estimates, point
    float_bytes = estimates.program.costs.in_float.nbytes
    cap_bytes = float_bytes / estimates.config.normalization_factors.max_size_reduction
    if not _AT_SIZE_CAP * cap_bytes < point.nbytes <= cap_bytes:
        return estimates, point
    nbytes = builder.weigh(point.choices)
    if nbytes <= cap_bytes:
        return estimates, point
    estimates = estimates.knowing_size(point.choices, nbytes)
    return estimates, estimates.preference(prefer).best(limit)


def _pooled_forecast(trial: Trial, estimates: Estimates) -> float:
    """The smooth loss is steadier than a wide bound, so their ratio is pooled over trials of a like loss."""
    if not _can_pool(trial) or not has_wide_bound(trial):
        return trial.forecast
    forecasts = []
    for other in estimates.trials:
        if (
            _can_pool(other)
            and trial.loss / tuning.POOLED_LOSSES < other.loss < tuning.POOLED_LOSSES * trial.loss
        ):
            forecasts.append(other.forecast * (trial.loss / other.loss) ** estimates.rate.exponent)
    return float(np.mean(forecasts))


def _can_pool(trial: Trial) -> bool:
    return is_scalable(trial.loss) and is_scalable(trial.forecast)


def _next_limit(tried: Sequence[_Tried], budget: float, rate: Rate) -> float:
    """Interpolate between a pass and a failure, if there are both. Otherwise scale from the last trial."""
    aim = tuning.AIM * budget
    under = max((attempt for attempt in tried if attempt.bound <= budget), default=None)
    over = min((attempt for attempt in tried if attempt.bound > budget), default=None)
    if under and over and under.bound > 0 and 0 < under.loss < over.loss:
        share = math.log(aim / under.bound) / math.log(over.bound / under.bound)
        return float(under.loss * (over.loss / under.loss) ** max(share, 0))

    last = tried[-1]
    drop_ratio = np.clip(aim / max(last.bound, _TINY_BOUND), tuning.LEAST_DROP_RATIO, tuning.MOST_DROP_RATIO)
    return last.loss * rate.loss_ratio(drop_ratio)


def _extrapolated(first: _Tried, last: _Tried, aim: float) -> float:
    """The loss at which a line through two trials reaches the bound `aim`, or 0 if it does not."""
    if not (first.loss < last.loss and first.bound < last.bound < aim):
        return 0.0
    more_loss = (aim - last.bound) * (last.loss - first.loss) / (last.bound - first.bound)
    return min(last.loss + more_loss, tuning.FARTHEST_LINE * last.loss)
