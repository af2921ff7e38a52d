"""The one rule by which a plan is shipped.

A plan is confirmed if its upper bound keeps every budget, and the most preferred confirmed plan ships. If
there is none, the safest plan ships, if its drop keeps the budgets; or else a still safer one that does.

A check takes a build and a run. So checks start at the plan that the search aimed for, and each result says
which plan is worth the next: a more aggressive one after a pass, and a safer one after a failure.
"""

import math
from collections.abc import Callable, Collection, Sequence

from bitwright import tuning
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import Check, checks_of
from bitwright.recipes.costs import Candidate, Trial


def choose_plan(
    candidates: Sequence[Candidate], verify: Callable[[int], Trial], metrics: MetricSet, strict: bool
) -> tuple[dict[int, Trial], int | None]:
    """Apply the rule.

    Args:
        candidates: In the order of preference.
        verify: Builds the candidate at a place in that order, and scores it on held-out data.
        metrics: With their budgets.
        strict: Whether only a confirmed plan may ship.

    Returns:
        The scores of the candidates that were checked, by their places and in their order, and the place of
        the one to ship, if there is one.
    """
    trials: dict[int, Trial] = {}
    confirmed = None
    fallback = None  # the first of the safest plans whose drop keeps the budgets
    place: int | None = first_to_check(candidates)
    while place is not None:
        candidate = candidates[place]
        trial = verify(place)
        trials[place] = trial
        checks = checks_of(metrics, trial.score, trial.stress)
        may_fall_back = candidate.is_safest and not strict and fallback is None
        if all(check.is_confirmed for check in checks):
            confirmed = place
        elif may_fall_back and all(check.is_kept for check in checks):
            fallback = place

        budgets_used = _budgets_used(checks, metrics, by_bound=True)
        unsettled = _unsettled(candidates, trials.keys(), confirmed)
        if fallback is not None:  # any other plan that is only there to fall back on is not needed
            unsettled = [other for other in unsettled if not candidates[other].is_safest]
        if candidate.is_safest and not strict:
            drops_used = _budgets_used(checks, metrics, by_bound=False)
            unsettled = [other for other in unsettled if _may_keep(candidates[other], candidate, drops_used)]
        promising = [other for other in unsettled if _may_pass(candidates[other], candidate, budgets_used)]
        place = min(promising, default=None)

    shipped = fallback if confirmed is None else confirmed
    return dict(sorted(trials.items())), shipped


def first_to_check(candidates: Sequence[Candidate]) -> int:
    """Return the place of the plan that the search aimed for, or of the safest if that is preferred to it."""
    for place, candidate in enumerate(candidates):
        if candidate.is_safest or candidate.relative_drop is None or candidate.relative_drop <= 1:
            return place
    raise AssertionError("the candidates include a safest plan")


def _unsettled(
    candidates: Sequence[Candidate], checked: Collection[int], confirmed: int | None
) -> Sequence[int]:
    """The places after the last plan that failed, and before the one that is confirmed."""
    end = len(candidates) if confirmed is None else confirmed
    failed = [place for place in checked if place < end]
    return range(max(failed, default=-1) + 1, end)


def _budgets_used(checks: Sequence[Check], metrics: MetricSet, by_bound: bool) -> float:
    """By the bound, or the drop, that is nearest to its budget, or farthest over it."""
    if any(check.score.failure for check in checks):
        return 0.0  # a failure says nothing of the next plan's drop
    return max(
        check.used(check.score.upper if by_bound else check.score.drop, metrics.power) for check in checks
    )


def _may_keep(candidate: Candidate, checked: Candidate, drops_used: float) -> bool:
    """Whether a plan to fall back on is expected to keep the budget, going by another that took so many.

    One that is not might keep it by luck.
    """
    if not candidate.share_of_safest:
        return True
    return drops_used * candidate.share_of_safest <= checked.share_of_safest


def _may_pass(candidate: Candidate, checked: Candidate, budgets_used: float) -> bool:
    """Whether a plan is worth a check, going by another whose bound took so many budgets."""
    if candidate.is_safest or candidate.relative_drop is None:
        return True
    if checked.relative_drop is None or not math.isfinite(budgets_used):
        return False
    expected = budgets_used * candidate.relative_drop / checked.relative_drop
    return expected <= tuning.WORTH_A_CHECK
