"""How each candidate fared, how sure the result is, and which check limited its size."""

import math
from collections.abc import Sequence
from dataclasses import replace

from bitwright.data.stress.vocabulary import UnreadRows
from bitwright.metrics import MetricSet
from bitwright.metrics.checks import SAMPLES, Check, checks_of
from bitwright.recipes.costs import Trial, Verified
from bitwright.records import Score
from bitwright.records.findings import CandidateOutcome, Certainty, CheckOutcome, Settlement

# A check that uses this share of the noise power that its budget allows is said to limit the size. Set by
# hand: one bit fewer throughout would quadruple that power.
_NEAR_BUDGET = 0.4


def candidate_outcomes(
    metrics: MetricSet, trials: Sequence[Trial], chosen: Trial | None = None
) -> tuple[CandidateOutcome, ...]:
    """Say how each verified plan fared.

    Args:
        metrics: What they were scored by.
        trials: The plans.
        chosen: The one that is shipped, if any. It has passed, even if it is not confirmed.
    """
    outcomes = []
    for trial in trials:
        checks = _checks(metrics, trial)
        is_chosen = trial is chosen
        outcome = CandidateOutcome(
            checks=tuple(map(_outcome, checks)),
            on_unread_tokens=_on_unread_tokens(metrics, trial),
            nbytes=trial.nbytes,
            estimated_seconds=trial.seconds,
            passed=is_chosen or all(check.is_confirmed for check in checks),
            is_chosen=is_chosen,
        )
        outcomes.append(outcome)
    return tuple(outcomes)


def certainty(metrics: MetricSet, verified: Verified, effort: str) -> Certainty:
    """Say whether the result is confirmed, and if not, what would confirm it at which `effort`."""
    chosen = verified.chosen
    unconfirmed = [check.inputs for check in _checks(metrics, chosen) if not check.is_confirmed]
    if not unconfirmed:
        return Certainty(True, metrics.samples_needed(chosen.score), None, ())

    # More samples help only where the user's own fall short, and only as far as an effort would score them.
    settlement = None
    if SAMPLES in unconfirmed:
        settlement = _settlement(metrics.samples_needed(chosen.score), verified)
    samples_needed = None
    if settlement and settlement.effort == effort:
        samples_needed = settlement.samples
    stress = dict.fromkeys(inputs for inputs in unconfirmed if inputs != SAMPLES)
    return Certainty(False, samples_needed, settlement, tuple(stress))


def limiting_check(metrics: MetricSet, verified: Verified) -> CheckOutcome | None:
    """Find the check that the next smaller plan failed, or else the one that the result nearly fails."""
    next_smaller = min(verified.trials.index(verified.chosen) + 1, len(verified.trials) - 1)
    tightest = max(_checks(metrics, verified.trials[next_smaller]), key=_share_of_budget)
    if _share_of_budget(tightest) < _NEAR_BUDGET:
        return None
    return _outcome(tightest)


def _checks(metrics: MetricSet, trial: Trial) -> list[Check]:
    return checks_of(metrics, trial.score, trial.stress)


def _outcome(check: Check) -> CheckOutcome:
    metric = check.criterion.metric
    is_stress = check.inputs != SAMPLES
    return CheckOutcome(
        check.inputs, is_stress, metric.name, tuple(metric.subjects), check.budget, check.score
    )


def _on_unread_tokens(metrics: MetricSet, trial: Trial) -> Score | None:
    joint_score = trial.stress.get(UnreadRows.name)
    if joint_score is None:
        return None
    _, leading_score = metrics.verdicts(joint_score)[0]
    return replace(leading_score, samples=joint_score.samples)


def _settlement(samples: int | None, verified: Verified) -> Settlement | None:
    for effort, most_scored in verified.reach.items():
        if samples and samples <= most_scored:
            return Settlement(samples, effort)
    return None


def _share_of_budget(check: Check) -> float:
    """In noise power."""
    if check.score.failure:
        return math.inf
    return check.used(check.score.upper, power=2)
