"""Lists the plans to verify, from the most preferred to the safest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitwright import tuning
from bitwright.recipes.costs import Builder, Candidate, Costs
from bitwright.records import AnalysisConfig, Settings
from bitwright.stages.search.aiming import aim_at_budget, aim_without_bound, has_wide_bound
from bitwright.stages.search.estimates import Estimates, estimate
from bitwright.stages.search.program import Point, Totals
from bitwright.stages.search.sizing import aim_at_size
from bitwright.support.errors import BudgetError

_MEMORY_ONLY = Totals(loss=0, nbytes=0, seconds=0, memory=1)


@dataclass(frozen=True, eq=False)
class Search:
    """What a search ends with."""

    candidates: tuple[Candidate, ...]
    """In the order of preference."""
    estimates: Estimates


def choose(
    costs: Costs, builder: Builder, config: AnalysisConfig, settings: Settings, has_bound: bool = True
) -> Search:
    """Find the candidates: from one whose bound should just keep the budget, down to the safest.

    With a limit on the size, the only candidate is the most accurate plan that fits.

    Args:
        costs: Each recipe's price for each layer.
        builder: Runs and weighs plans.
        config: The budget and the guard rails.
        settings: What the user prefers, the limits, and the effort.
        has_bound: Whether there are enough held-out samples for a bound. Without one no plan can be
            confirmed, so only the safest are offered.

    Raises:
        BudgetError: If the guard rails, or a limit on size or memory, leave no quantized plan.
    """
    estimates = estimate(costs, builder, config, settings)
    least_loss = _least_loss(estimates)
    if settings.max_size is not None:
        estimates, point = aim_at_size(estimates, builder, settings.max_size, settings.prefer)
        return Search((Candidate(point.choices, point.seconds, is_safest=True),), estimates)

    budget = config.max_accuracy_drop_percent
    aimed = None
    if has_bound:
        estimates, aimed = aim_at_budget(estimates, builder, budget, least_loss, settings)
    wide, prefer = _at_eight_bits(estimates, settings.prefer)
    safe_drop = tuning.SAFEST_SHARE * budget
    safest = wide.preference(prefer).best(estimates.rate.loss(safe_drop / 100)) or least_loss
    may_be_confirmed = has_bound and any(trial.forecast <= budget for trial in estimates.trials)
    is_settled = estimates.drop(safest) <= budget and _is_best_of(wide, prefer, safest)
    if not may_be_confirmed and not is_settled:  # it is likely to ship, so aim it too
        wide, tried = aim_without_bound(wide, builder, safe_drop, replace(settings, prefer=prefer))
        safest = tried or least_loss
        estimates = replace(wide, program=estimates.program)
    last_resorts = [*_safer_than(safest, wide, prefer), least_loss]
    candidates = _in_order_of_preference(aimed, safest, last_resorts, estimates, settings.prefer)
    return Search(tuple(candidates), estimates)


def _is_best_of(estimates: Estimates, prefer: str, point: Point) -> bool:
    """Whether no budget would buy a better plan."""
    best = estimates.preference(prefer).best(estimates.rate.loss(1))
    return best is None or best.choices == point.choices


def _safer_than(point: Point, estimates: Estimates, prefer: str) -> list[Point]:
    if not point.loss:
        return []
    limits = [point.loss * estimates.rate.loss_ratio(share) for share in tuning.SAFER_SHARES]
    return list(filter(None, map(estimates.preference(prefer).best, limits)))


def _in_order_of_preference(
    aimed: Point | None, safest: Point, last_resorts: Sequence[Point], estimates: Estimates, prefer: str
) -> Sequence[Candidate]:
    """The plans that beat the safest; the safest; a few with more in float; and the last resorts."""

    def relative_drop(point: Point) -> float | None:
        if aimed is None or not aimed.loss:
            return None
        return float((point.loss / aimed.loss) ** estimates.rate.exponent)

    preferred = []
    wider = []
    neighbours = _around(aimed, estimates, prefer) if aimed else []
    for point in neighbours:
        if any(point.choices == other.choices for other in (safest, *last_resorts)):
            continue
        if _is_preferred_to_safest(point, safest, prefer):
            preferred.append(Candidate(point.choices, point.seconds, relative_drop=relative_drop(point)))
        else:
            wider.append(Candidate(point.choices, point.seconds))

    fallback = Candidate(
        safest.choices, safest.seconds, is_safest=True, relative_drop=relative_drop(safest), share_of_safest=1
    )
    candidates = [*preferred, fallback, *wider[: tuning.MOST_WIDER]]
    for point in last_resorts:
        if all(point.choices != other.choices for other in candidates):
            is_last = point is last_resorts[-1]
            share = 0.0 if is_last else (point.loss / safest.loss) ** estimates.rate.exponent
            candidates.append(Candidate(point.choices, point.seconds, is_safest=True, share_of_safest=share))
    return candidates


def _around(aimed: Point, estimates: Estimates, prefer: str) -> list[Point]:
    """The aimed plan and safer ones, each once. More aggressive ones lead, if the aim is unsure."""
    shares = tuning.CANDIDATE_SHARES
    if not has_wide_bound(estimates.trials[-1]):
        shares = tuple(share for share in tuning.CANDIDATE_SHARES if share <= 1)
    preference = estimates.preference(prefer)
    points: list[Point] = []
    for share in shares:
        point = aimed if share == 1 else preference.best(aimed.loss * estimates.rate.loss_ratio(share))
        if point and all(point.choices != other.choices for other in points):
            points.append(point)
    return points


def _is_preferred_to_safest(point: Point, safest: Point, prefer: str) -> bool:
    """A plan that only has more layers in float is not."""
    is_narrow = any(recipe.bits < 8 for recipe in point.choices.values())
    is_smaller = prefer != "speed" and point.nbytes < tuning.CLEARLY_SMALLER * safest.nbytes
    return is_narrow or is_smaller or point.loss > safest.loss


def _at_eight_bits(estimates: Estimates, prefer: str) -> tuple[Estimates, str]:
    """Narrow the choice to the safest plans, of 8 bits or float, and say what to prefer among them."""
    allowed = {}
    for name, recipes in estimates.program.allowed.items():
        wide_recipes = [recipe for recipe in recipes if recipe.bits >= 8]
        allowed[name] = wide_recipes or recipes
    program = replace(estimates.program, allowed=allowed)
    if prefer == "size":  # all of its layers have one size, so it is their speed that is left to prefer
        prefer = "balanced"
        program = replace(program, costs=replace(program.costs, is_held_to_float=False))
    return replace(estimates, program=program), prefer


def _least_loss(estimates: Estimates) -> Point:
    """The quantized plan that loses least.

    Raises:
        BudgetError: If there is no quantized plan.
    """
    program = estimates.program
    if program.can_shrink:
        point = program.safest()
        if point is not None:
            return point
        if program.most_memory < math.inf:
            raise _over_memory_limit(estimates)
    raise _all_in_float(estimates)


def _over_memory_limit(estimates: Estimates) -> BudgetError:
    limit = estimates.program.most_memory
    lightest = replace(estimates.program, most_memory=math.inf).solve(_MEMORY_ONLY)
    assert lightest is not None
    return BudgetError(
        f"No plan peaks under {limit:,.0f} bytes: the lightest is estimated at {lightest.memory:,.0f}. "
        "Raise the limit, or give a smaller batch size.",
        lightest.memory,
    )


def _all_in_float(estimates: Estimates) -> BudgetError:
    critical = [verdict for verdict in estimates.verdicts.values() if verdict.level == "critical"]
    if not critical:
        return BudgetError("Every layer has to stay in float, so there is no quantized plan.")
    closest = 100 * min(verdict.sensitivity or 0 for verdict in critical)
    return BudgetError(
        "No quantized plan is allowed: each layer is over the float threshold. The closest loses "
        f"{closest:.3g}% alone at 8 bits. Loosen the thresholds or choose another metric.",
        closest,
    )
