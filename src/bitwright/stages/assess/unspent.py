"""Finds what stopped a search that left nearly all of its budget unspent."""

import math
from collections.abc import Sequence

from bitwright import tuning
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import checks_of
from bitwright.recipes.costs import Explanation, Trial, Verified
from bitwright.records import Settings
from bitwright.records.findings import Stop

_BOUND_IN_THE_WAY = 0.5  # of a budget, past which a bound leaves no room for a plan of twice the noise


def what_stopped(
    metrics: MetricSet, explained: Explanation, verified: Verified, settings: Settings
) -> Stop | None:
    """Name the cause, or give None if the budget was put to use or was not what the search went by."""
    if not explained.front or settings.max_size is not None or not 0 < metrics.budget < math.inf:
        return None
    chosen = verified.chosen
    checks = checks_of(metrics, chosen.score, chosen.stress)
    if any(check.score.drop >= tuning.NEARLY_UNSPENT * check.budget for check in checks):
        return None

    if explained.restraint:
        return explained.restraint
    if _smaller_plan_failed(verified.trials, chosen, metrics):
        return "cliff"
    if any(check.score.upper > _BOUND_IN_THE_WAY * check.budget for check in checks):
        return "bound"
    if _smaller_plan_failed(explained.trials, chosen, metrics):
        return "cliff"
    return "effort"


def _smaller_plan_failed(trials: Sequence[Trial], chosen: Trial, metrics: MetricSet) -> bool:
    smaller = [trial for trial in trials if trial.nbytes < chosen.nbytes]
    return any(
        not check.is_kept for trial in smaller for check in checks_of(metrics, trial.score, trial.stress)
    )
