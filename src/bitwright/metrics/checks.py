"""A check is one metric on one set of inputs, with its budget. A plan must pass them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.special import ndtri

from bitwright.metrics.metric_set import Criterion, MetricSet
from bitwright.records import Score

SAMPLES = "held-out samples"
STRESS_FACTOR = 1.5  # how many budgets the stress samples may lose. By hand
_RISK = 0.1  # that a metric's own bound is too low, since it is a 90% bound
_ERRORS_WITHOUT_BOUND = 2  # standard errors that stand for the margin of a score without a bound. By hand
_MOST_SUBJECTS = 3  # outputs that a message names. By hand


@dataclass(frozen=True)
class Check:
    """One criterion's score on one set of inputs."""

    inputs: str
    """`SAMPLES`, or the name of a kind of stress samples."""
    criterion: Criterion
    score: Score

    @property
    def factor(self) -> float:
        """How many of the criterion's budgets these inputs may lose."""
        return 1.0 if self.inputs == SAMPLES else STRESS_FACTOR

    @property
    def budget(self) -> float:
        """The most that these inputs may lose, in percent."""
        return self.factor * self.criterion.budget

    @property
    def is_kept(self) -> bool:
        """Whether the drop is within the budget."""
        return self.score.keeps(self.budget)

    @property
    def is_confirmed(self) -> bool:
        """Whether the upper bound is within the budget too."""
        return self.score.keeps(self.budget, strict=True)

    def used(self, drop: float, power: int) -> float:
        """Compute the share of the budget that a drop takes, in a form that can be compared across checks.

        Args:
            drop: In percent, by this check's metric.
            power: The share is made to grow as the noise's amplitude does to this power.
        """
        share = drop / (self.factor * self.criterion.scale)
        return float(share ** (power / self.criterion.metric.power))


def checks_of(metric: MetricSet, score: Score, stress: Mapping[str, Score]) -> list[Check]:
    """List a plan's checks: each criterion on the user's samples, and then on each kind of stress samples.

    Args:
        metric: The criteria.
        score: Their score on the user's samples.
        stress: Their score on each kind of stress samples, by its name.
    """
    checks = []
    for inputs, joint_score in {SAMPLES: score, **stress}.items():
        for criterion, part in metric.verdicts(joint_score):
            checks.append(Check(inputs, criterion, part))
    return checks


def widening(plans: int) -> float:
    """Compute how many standard errors to add to each bound, when the first plan to pass is shipped.

    A plan is likelier to be shipped when its bound came out low, so each takes only half of the risk. That is
    enough because their drops are far apart: those well over the budget hardly ever pass, and those far under
    it are hardly ever reached by luck.

    Args:
        plans: How many plans may be tried.
    """
    return float(ndtri(1 - _RISK / min(plans, 2)) - ndtri(1 - _RISK))


def widened(score: Score, errors: float) -> Score:
    """Add standard errors to a score's upper bound, and to that of each of its parts.

    Args:
        score: The score. One without a bound is returned as it is.
        errors: How many standard errors to add, as `widening` gives them.
    """
    if not errors or not math.isfinite(score.upper):
        return score
    parts = tuple(widened(part, errors) for part in score.parts)
    return replace(score, upper=score.upper + errors * score.standard_error, parts=parts)


def forecast(checks: Sequence[Check], held_out: Mapping[str, int], errors: float) -> float:
    """Predict the highest upper bound that a plan will get on the held-out data.

    Args:
        checks: The plan's checks on the search's samples.
        held_out: How many samples of each kind of inputs will be scored.
        errors: The `widening` of the bounds.

    Returns:
        The bound in percent, in the units of the first check.
    """
    lead = checks[0].criterion
    shares = []
    for check in checks:
        bound = check.score.drop + _forecast_margin(check, held_out, errors)
        shares.append(check.used(bound, lead.metric.power))
    return lead.scale * max(shares)


def _forecast_margin(check: Check, held_out: Mapping[str, int], errors: float) -> float:
    if check.inputs != SAMPLES and check.criterion.metric.counts_decisions:
        return 0  # on the search's few stress samples, the margin is mostly chance
    score = check.score
    if math.isfinite(score.upper):
        margin = score.upper - score.drop
    else:  # too few samples for a bound still show roughly how the drop varies
        margin = _ERRORS_WITHOUT_BOUND * score.standard_error
    if errors:
        margin += errors * score.standard_error
    return margin * math.sqrt(score.samples / held_out.get(check.inputs, score.samples))


def complaint(checks: Sequence[Check], strict: bool) -> tuple[Check, str]:
    """Say why a plan does not pass.

    Args:
        checks: The plan's checks, of which at least one is not passed.
        strict: Whether the upper bounds must be within their budgets too.

    Returns:
        The first check that is not passed, with drops over the budget coming before bounds over it; and what
        is wrong with it, in words that follow "The model".
    """
    over_budget_first = sorted(checks, key=lambda check: check.is_kept)
    culprit = next(check for check in over_budget_first if not check.score.keeps(check.budget, strict))
    has_several_criteria = len({id(check.criterion) for check in checks}) > 1
    return culprit, _what_is_wrong(culprit, name_outputs=has_several_criteria)


def _what_is_wrong(check: Check, name_outputs: bool) -> str:
    score = check.score
    criterion = check.criterion
    where = "" if check.inputs == SAMPLES else f" on {check.inputs}"
    if score.failure:
        verb = "fails" if math.isfinite(score.drop) else "cannot be scored"
        return f"{verb}{where}. {score.failure}"

    loses = f"loses {score.drop:.3g}% by the {criterion.metric.name} metric"
    if name_outputs:
        subjects = criterion.metric.subjects[:_MOST_SUBJECTS]
        loses += f" on {', '.join(map(repr, subjects))}"
    budget = f"the budget of {criterion.budget:g}% ({criterion.flag})"
    if where:
        loses += f",{where}"
        budget = f"{STRESS_FACTOR:g} times {budget}"

    if not check.is_kept:
        return f"{loses}, which is over {budget}."
    if not math.isfinite(score.upper):
        return f"{loses}, but there are too few samples for the upper bound that --strict needs."
    return f"{loses}, and its upper bound of {score.upper:.3g}% is over {budget}."
