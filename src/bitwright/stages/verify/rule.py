"""The one rule by which a plan is shipped.

A plan is confirmed if its upper bound keeps every budget, and the most preferred confirmed plan ships. If
there is none, the safest plan ships, if its drop keeps the budgets.

A check takes a build and a run. So checks start at the plan that the search aimed for, and each result says
which plan is worth the next: a bolder one after a pass, and a safer one after a failure.
"""

import math
from collections.abc import Callable, Sequence

from bitwright.metrics import MetricSet
from bitwright.metrics.checks import Check, checks_of
from bitwright.recipes.costs import Candidate, Trial

_WORTH_A_CHECK = 1.05  # budgets, that a plan's bound is expected at. By hand


def choose_plan(
    candidates: Sequence[Candidate], check: Callable[[int], Trial], metric: MetricSet, strict: bool
) -> tuple[dict[int, Trial], int | None]:
    """Apply the rule.

    Args:
        candidates: In the order of preference.
        check: Scores the candidate at a place.
        metric: With the budgets.
        strict: Whether only a confirmed plan may ship.

    Returns:
        The scores of the candidates that were checked, by their places and in their order, and the place of
        the one to ship, if there is one.
    """
    trials: dict[int, Trial] = {}
    confirmed = None
    safest = None
    place: int | None = first_to_check(candidates)
    while place is not None:
        trials[place] = check(place)
        checks = checks_of(metric, trials[place].score, trials[place].stress)
        if all(each.is_confirmed for each in checks):
            confirmed = place
        elif candidates[place].is_safest and not strict and all(each.is_kept for each in checks):
            safest = place if safest is None else safest
        failed = [at for at in trials if confirmed is None or at < confirmed]
        unsettled = range(max(failed, default=-1) + 1, len(candidates) if confirmed is None else confirmed)
        if safest is not None:
            unsettled = range(unsettled.start, min(unsettled.stop, _before_last_resort(candidates)))
        used = _budgets_used(checks, metric)
        place = next((at for at in unsettled if _may_pass(candidates[at], candidates[place], used)), None)
    return dict(sorted(trials.items())), safest if confirmed is None else confirmed


def first_to_check(candidates: Sequence[Candidate]) -> int:
    """The place of the plan that the search aimed for, or of the safest if that is preferred to it."""
    return next(at for at, each in enumerate(candidates) if each.is_safest or (each.relative_drop or 1) <= 1)


def _before_last_resort(candidates: Sequence[Candidate]) -> int:
    return len(candidates) - candidates[-1].is_last_resort


def _budgets_used(checks: Sequence[Check], metric: MetricSet) -> float:
    """By the bound that is nearest to its budget, or farthest over it."""
    if any(each.score.failure for each in checks):
        return 0.0  # which says nothing of the next plan's drop
    return max(each.used(each.score.upper, metric.power) for each in checks)


def _may_pass(candidate: Candidate, checked: Candidate, used: float) -> bool:
    """Going by another plan, whose bound took so many budgets."""
    if candidate.is_safest or candidate.relative_drop is None:
        return True
    if checked.relative_drop is None:
        return False
    return math.isfinite(used) and used * candidate.relative_drop / checked.relative_drop <= _WORTH_A_CHECK
