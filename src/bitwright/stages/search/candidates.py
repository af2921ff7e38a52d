"""The plans to verify. Losses add up only roughly, so real plans are run and the limit on them is moved."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bitwright.recipes.costs import Builder, Candidate, Costs, Trial
from bitwright.records import AnalysisConfig, Settings
from bitwright.stages.search.estimates import Estimates, estimate
from bitwright.stages.search.program import Point, Totals
from bitwright.support.errors import BudgetError

_SHARES = tuple(0.75**step for step in range(-4, 7))
"""The candidates' drops, as shares of that of the plan whose bound is expected to meet the budget."""
_AIM = 0.9  # of the budget, so that the correction loop ends under it
_SAFEST_SHARE = 0.5  # of the budget: what a plan that ships without a bound is expected to lose, at most
_CLEARLY_SMALLER = 0.9
_RETREATS = 5
_MOST_WIDER = 3  # plans with more in float than the safest has, that are worth a check
_LONGEST_STEP = 1.3  # without a trial: past the last one, a drop may rise far faster than estimated
_WIDEST_BOUND = 4  # in drops. A bound on next to no drop says nothing of a larger one's
_USUAL_BOUND = 2  # in drops. By hand, as are the next three
_NARROW_BOUND = 1.3
_WIDE_TRUST = 2  # a trial with a wide bound is too unsure to correct one that came within this factor
_FARTHEST_LINE = 2  # in losses of the last trial


@dataclass(frozen=True, eq=False)
class Search:
    candidates: tuple[Candidate, ...]
    """In the order of preference."""
    estimates: Estimates


def choose(
    costs: Costs, builder: Builder, config: AnalysisConfig, settings: Settings, has_bound: bool = True
) -> Search:
    """Plans from one whose bound should just keep the budget down to the safest; or the one for a size.

    Without enough held-out samples for a bound, no plan can be confirmed, and only the safest are offered.
    """
    estimates = estimate(costs, builder, config, settings)
    floor = _least_loss(estimates)
    if settings.max_size is not None:
        return _within(estimates, builder, settings.max_size, settings.prefer)
    budget = config.max_accuracy_drop_percent
    aimed = None
    if has_bound:
        estimates, aimed = _aimed(estimates, builder, budget, floor, settings)
    eight_bits = _at_eight_bits(estimates, budget, settings.prefer) or floor

    def relative_drop(point: Point) -> float | None:
        return (point.loss / aimed.loss) ** estimates.rate.exponent if aimed and aimed.loss else None

    candidates = []
    wider = []
    for point in _around(aimed, estimates, settings.prefer) if aimed else ():
        if point.choices in (eight_bits.choices, floor.choices):
            continue
        if _is_preferred(point, eight_bits, settings.prefer):
            candidates.append(Candidate(point.choices, point.seconds, relative_drop=relative_drop(point)))
        else:
            wider.append(Candidate(point.choices, point.seconds))
    safest = Candidate(eight_bits.choices, eight_bits.seconds, True, relative_drop=relative_drop(eight_bits))
    candidates += [safest, *wider[:_MOST_WIDER]]
    if floor.choices != eight_bits.choices:
        candidates.append(Candidate(floor.choices, floor.seconds, is_safest=True, is_last_resort=True))
    return Search(tuple(candidates), estimates)


def _around(aimed: Point, estimates: Estimates, prefer: str) -> list[Point]:
    """With safer plans after it, each once; and bolder ones before it, if the trials left the aim unsure."""
    boldest = math.inf if _has_wide_bound(estimates.trials[-1]) else 1
    preference = estimates.preference(prefer)
    points: list[Point] = []
    for share in (each for each in _SHARES if each <= boldest):
        point = aimed if share == 1 else preference.best(aimed.loss * share ** (1 / estimates.rate.exponent))
        if point and all(point.choices != other.choices for other in points):
            points.append(point)
    return points


def _is_preferred(point: Point, eight_bits: Point, prefer: str) -> bool:
    """To the safest plan. One that only has more layers in float is not."""
    is_narrow = any(recipe.bits < 8 for recipe in point.choices.values())
    is_smaller = prefer != "speed" and point.nbytes < _CLEARLY_SMALLER * eight_bits.nbytes
    return is_narrow or is_smaller or point.loss > eight_bits.loss


def _at_eight_bits(estimates: Estimates, budget: float, prefer: str) -> Point | None:
    """The safest plan: 8 bits, and float where that is needed to stay well within the budget."""
    allowed = {
        name: [recipe for recipe in recipes if recipe.bits >= 8] or recipes
        for name, recipes in estimates.program.allowed.items()
    }
    wide = replace(estimates, program=replace(estimates.program, allowed=allowed))
    # All of its layers have one size, so it is their speed that is left to prefer.
    preference = wide.preference("balanced" if prefer == "size" else prefer)
    return preference.best(estimates.rate.loss(_SAFEST_SHARE * budget / 100))


def _least_loss(estimates: Estimates) -> Point:
    if estimates.program.can_shrink and (point := estimates.program.safest()):
        return point
    if estimates.program.can_shrink and (most := estimates.program.most_memory) < math.inf:
        least = replace(estimates.program, most_memory=math.inf).solve(Totals(0, 0, 0, 1))
        assert least is not None
        raise BudgetError(
            f"No plan peaks under {most:,.0f} bytes: the lightest is estimated at {least.memory:,.0f}. "
            "Raise the limit, or give a smaller batch size.",
            least.memory,
        )
    critical = [v.sensitivity or 0 for v in estimates.verdicts.values() if v.level == "critical"]
    if not critical:
        raise BudgetError("Every layer has to stay in float, so there is no quantized plan.")
    raise BudgetError(
        f"No quantized plan is allowed: each layer is over the float threshold. The closest loses "
        f"{100 * min(critical):.3g}% alone at 8 bits. Loosen the thresholds or choose another metric.",
        100 * min(critical),
    )


def _aimed(
    estimates: Estimates, builder: Builder, budget: float, floor: Point, settings: Settings
) -> tuple[Estimates, Point]:
    """The preferred plan among those whose bounds on held-out data are expected to keep the budget."""
    first = estimates.trials[-1]
    at_eight_bits = estimates.program.point(first.choices).loss, first.forecast
    limit = estimates.rate.loss(_first_aim(first, budget) / 100)
    passed = None
    seen = []
    for turn in range(1, settings.work.corrections + _RETREATS):
        estimates, best = _best(estimates, builder, limit, settings.prefer)
        point = best or floor
        if passed and point.choices == passed.choices:
            break
        estimates, trial = estimates.after_trying(point.choices, builder)
        bound = _pooled_forecast(trial, estimates)
        seen.append((point.loss, bound))
        if bound <= budget:
            passed = point
        trust = max(settings.work.trust, _WIDE_TRUST if _has_wide_bound(trial) else 1)
        if best and budget / trust < bound < budget * trust:
            step = min(_AIM * budget / bound, _LONGEST_STEP) ** (1 / estimates.rate.exponent)
            estimates, last = _best(estimates, builder, point.loss * step, settings.prefer)
            return estimates, last or passed or floor
        if point is passed and point.loss < 0.5 * limit and turn > 1:
            break  # something other than the budget stops it
        if (passed and turn >= settings.work.corrections) or (point is floor and not passed):
            break
        limit = _next_limit(seen, budget, 1 / estimates.rate.exponent, limit)
        if all(each <= budget for _, each in seen):
            limit = max(limit, _extrapolated(at_eight_bits, seen[-1], _AIM * budget))
    return estimates, passed or floor


def _first_aim(first: Trial, budget: float) -> float:
    """The drop to try for, from the 8-bit trial. Much of its bound may not grow as the weights narrow."""
    if not 0 < first.score.drop < math.inf:
        return _AIM * budget
    bound_in_drops = min(max(first.forecast / first.score.drop, 1), _WIDEST_BOUND)
    room = _AIM * budget - first.forecast
    return max(_AIM * budget / bound_in_drops, first.score.drop + room / min(bound_in_drops, _USUAL_BOUND))


def _extrapolated(first: tuple[float, float], last: tuple[float, float], aim: float) -> float:
    """The loss at which a line through two trials' losses and forecasts reaches the aim. 0 if it cannot."""
    (first_loss, first_bound), (loss, bound) = first, last
    if not (first_loss < loss and first_bound < bound < aim):
        return 0.0
    return min(loss + (aim - bound) * (loss - first_loss) / (bound - first_bound), _FARTHEST_LINE * loss)


def _best(
    estimates: Estimates, builder: Builder, limit: float, prefer: str
) -> tuple[Estimates, Point | None]:
    """Weighing a plan is cheap beside running it, and a plan aimed at a size should land on it."""
    point = estimates.preference(prefer).best(limit)
    aimed = (
        estimates.program.costs.in_float.nbytes / estimates.config.normalization_factors.max_size_reduction
    )
    if (
        point
        and prefer == "balanced"
        and not estimates.spends
        and 0.98 * aimed < point.nbytes <= aimed < (actual := builder.weigh(point.choices))
    ):
        estimates = estimates.knowing_size(point.choices, actual)
        point = estimates.preference(prefer).best(limit)
    return estimates, point


def _has_wide_bound(trial: Trial) -> bool:
    return trial.score.upper >= _NARROW_BOUND * trial.score.drop


def _pooled_forecast(trial: Trial, estimates: Estimates) -> float:
    """The smooth loss is steadier than a wide bound, so their ratio is pooled over trials of a like loss."""

    def is_usable(each: Trial) -> bool:
        return 0 < each.loss < math.inf and 0 < each.forecast < math.inf

    if not is_usable(trial) or not _has_wide_bound(trial):
        return trial.forecast
    near = [x for x in estimates.trials if is_usable(x) and trial.loss / 3 < x.loss < 3 * trial.loss]
    return float(np.mean([x.forecast * (trial.loss / x.loss) ** estimates.rate.exponent for x in near]))


def _next_limit(seen: list[tuple[float, float]], aim: float, exponent: float, limit: float) -> float:
    """From the trials' estimated losses and forecasts: interpolate if they bracket the aim, else scale."""
    target = _AIM * aim
    low = max(((loss, drop) for loss, drop in seen if drop <= aim), default=None)
    high = min(((loss, drop) for loss, drop in seen if drop > aim), default=None)
    if low and high and min(low) > 0 and low[0] < high[0]:
        share = math.log(target / low[1]) / math.log(high[1] / low[1])
        return float(low[0] * (high[0] / low[0]) ** np.clip(share, 0.2, 0.8))
    loss, drop = seen[-1]
    step = float(np.clip(target / max(drop, 1e-12), 0.05, 8) ** exponent)
    return max(loss, limit / 4) * step if drop <= aim else loss * min(step, 0.9)


def _within(estimates: Estimates, builder: Builder, most: int, prefer: str) -> Search:
    margin = 0.0
    for _ in range(8):
        point = estimates.preference(prefer).within(most - margin) or estimates.program.solve(Totals(0, 1, 0))
        assert point is not None
        estimates = estimates.knowing_size(point.choices, actual := builder.weigh(point.choices))
        if actual <= most and (margin or actual > 0.99 * most or point.nbytes <= actual):
            return Search((Candidate(point.choices, point.seconds, is_safest=True),), estimates)
        margin = 2 * margin + 1e-4 * most + 16
    raise BudgetError(
        f"No plan fits in {most:,} bytes: the smallest allowed takes {actual:,}. Raise the limit, "
        "or loosen the thresholds with the aggressive preset.",
        actual,
    )
