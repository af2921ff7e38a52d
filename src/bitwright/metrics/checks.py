"""A check is one metric on one set of inputs, with its budget. A plan must pass them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scipy.special import ndtri

from bitwright.metrics.metric_set import Criterion, MetricSet
from bitwright.records import Score

SAMPLES = "held-out samples"
STRESS_FACTOR = 1.5  # stress samples may lose this many budgets
_RISK = 0.1  # that a metric's own bound is too low


@dataclass(frozen=True)
class Check:
    inputs: str
    """`SAMPLES`, or a kind of stress samples."""
    criterion: Criterion
    score: Score

    @property
    def factor(self) -> float:
        return 1.0 if self.inputs == SAMPLES else STRESS_FACTOR

    @property
    def budget(self) -> float:
        return self.factor * self.criterion.budget

    @property
    def is_kept(self) -> bool:
        return self.score.keeps(self.budget)

    @property
    def is_confirmed(self) -> bool:
        return self.score.keeps(self.budget, strict=True)

    def used(self, drop: float, power: int) -> float:
        """The share of the budget that this drop takes, made to grow as the noise does to this power."""
        share = drop / (self.factor * self.criterion.scale)
        return float(share ** (power / self.criterion.metric.power))


def checks_of(metric: MetricSet, score: Score, stress: Mapping[str, Score]) -> list[Check]:
    """From the panel's score on the user's samples, and on each kind of stress samples."""
    scores = {SAMPLES: score, **stress}
    return [Check(inputs, *each) for inputs, whole in scores.items() for each in metric.verdicts(whole)]


def widening(plans: int) -> float:
    """The standard errors that are added to each bound, when the first of so many plans to pass is shipped.

    A plan is likelier to be shipped when its bound came out low, so each takes only half of the risk. That is
    enough because their drops are far apart: those well over the budget hardly ever pass, and those far under
    it are hardly ever reached by luck.
    """
    return float(ndtri(1 - _RISK / min(plans, 2)) - ndtri(1 - _RISK))


def widened(score: Score, errors: float) -> Score:
    """With so many standard errors added to its bound, and to each part's."""
    if not errors or not math.isfinite(score.upper):
        return score
    parts = tuple(widened(part, errors) for part in score.parts)
    return replace(score, upper=score.upper + errors * score.standard_error, parts=parts)


def forecast(checks: Sequence[Check], held_out: Mapping[str, int], errors: float) -> float:
    """The highest bound to expect on held-out data, in the first check's units.

    Args:
        checks: A plan's, on the search's samples.
        held_out: How many samples of each kind of inputs will be scored.
        errors: The `widening` of the bounds.
    """
    lead = checks[0].criterion
    shares = []
    for check in checks:
        score = check.score
        # Too few samples for a bound still show roughly how the drop varies.
        margin = score.upper - score.drop if math.isfinite(score.upper) else 2 * score.standard_error
        margin += errors * score.standard_error if errors else 0
        margin *= math.sqrt(score.samples / held_out.get(check.inputs, score.samples))
        if check.inputs != SAMPLES and check.criterion.metric.counts_decisions:
            margin = 0  # on the search's few stress samples it is mostly chance
        shares.append(check.used(score.drop + margin, lead.metric.power))
    return lead.scale * max(shares)


def complaint(checks: Sequence[Check], strict: bool) -> tuple[Check, str]:
    """The first check that is not passed, and what is wrong with it, to follow "The model"."""
    check = next(x for x in sorted(checks, key=lambda x: x.is_kept) if not x.score.keeps(x.budget, strict))
    score = check.score
    where = "" if check.inputs == SAMPLES else f" on {check.inputs}"
    if score.failure:
        return (
            check,
            f"{'fails' if math.isfinite(score.drop) else 'cannot be scored'}{where}. {score.failure}",
        )
    loses = f"loses {score.drop:.3g}% by the {check.criterion.metric.name} metric"
    if len({id(each.criterion) for each in checks}) > 1:
        loses += f" on {', '.join(map(repr, check.criterion.metric.subjects[:3]))}"
    budget = f"the budget of {check.criterion.budget:g}% ({check.criterion.flag})"
    if where:
        loses += f",{where}"
        budget = f"{STRESS_FACTOR:g} times {budget}"
    if not check.is_kept:
        return check, f"{loses}, which is over {budget}."
    if not math.isfinite(score.upper):
        return check, f"{loses}, but there are too few samples for the upper bound that --strict needs."
    return check, f"{loses}, and its upper bound of {score.upper:.3g}% is over {budget}."
