"""The correction loop: losses add up only roughly, so real plans are run and the limit is moved."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitwright.errors import BudgetError
from bitwright.recipes.catalog import Choices
from bitwright.recipes.costs import Builder, Costs, Rung, Trial
from bitwright.records import AnalysisConfig, Score, Settings
from bitwright.stages.choose.estimates import Estimates, estimate
from bitwright.stages.choose.program import Point, Totals

# Set by hand, to spend most of a budget and still pass on held-out data.
_TARGET = 0.95  # of the aim
_RUNGS = (0.2, 0.45, 0.7, 0.85)
"""The safer plans' drops, as shares of the boldest one's."""
_RETREATS = 5
_MOST_DOUBT, _FEW_SAMPLES = 0.35, 64  # with fewer samples, the cap on doubt rises as a standard error does
_BOLDEST_STEP = 1.3  # without a trial: past the last one, a drop may rise far faster than estimated
_WIDEST_MARGIN = 3.0
"""In drops. It stands in for the bound where the search has too few samples for one."""
Doubt = Callable[[Score], float]
"""What is added to a drop before it is held against the aim, as a share of it."""


@dataclass(frozen=True, eq=False)
class Ladder:
    rungs: tuple[Choices, ...]
    """From safe to bold."""
    estimates: Estimates

    @property
    def estimated(self) -> list[Rung]:
        points = map(self.estimates.program.point, self.rungs)
        return [Rung(x.choices, x.nbytes, x.seconds, self.estimates.rate.drop(x.loss)) for x in points]


def choose(
    costs: Costs, builder: Builder, config: AnalysisConfig, settings: Settings, held_out: int | None = None
) -> Ladder:
    """A few plans, from the safest of all to one aimed just under the budget; or the one for a size.

    A strict search aims the upper bound that so many `held_out` samples will give.
    """
    floor = _safest(estimates := estimate(costs, builder, config, settings))
    if settings.max_size is not None:
        return _within(estimates, builder, settings.max_size, settings.prefer)
    doubt = partial(_bound_margin, held_out) if settings.strict else _standard_error
    aim = settings.work.aim * config.max_accuracy_drop_percent
    estimates, bold = _boldest(estimates, builder, aim, doubt, floor, settings)
    preference, shares = (
        estimates.preference(settings.prefer),
        _RUNGS[: 2 if settings.effort == "quick" else None],
    )
    safer = [preference.best(bold.loss * share ** (1 / estimates.rate.exponent)) or floor for share in shares]
    rungs = [point.choices for point in (floor, *safer, bold)]
    return Ladder(tuple(rung for at, rung in enumerate(rungs) if rung not in rungs[at + 1 :]), estimates)


def _safest(estimates: Estimates) -> Point:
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


def _boldest(
    estimates: Estimates, builder: Builder, aim: float, doubt: Doubt, floor: Point, settings: Settings
) -> tuple[Estimates, Point]:
    limit, passed, seen = estimates.rate.loss(aim / 100 / 1.2), None, []
    for turn in range(1, settings.work.corrections + _RETREATS):
        estimates, best = _best(estimates, builder, limit, settings.prefer)
        point = best or floor
        if passed and point.choices == passed.choices:
            break
        estimates, trial = estimates.after_trying(point.choices, builder)
        seen.append((point.loss, found := _cautious(trial, estimates, doubt)))
        if found <= aim:
            passed = point
        if best and aim / settings.work.trust < found < aim * settings.work.trust:
            step = min(_TARGET * aim / found, _BOLDEST_STEP) ** (1 / estimates.rate.exponent)
            estimates, last = _best(estimates, builder, point.loss * step, settings.prefer)
            return estimates, last or passed or floor
        if (
            point is passed and point.loss < 0.5 * limit and turn > 1
        ):  # something other than the budget stops it
            break
        if (passed and turn >= settings.work.corrections) or (point is floor and not passed):
            break
        limit = _next_limit(seen, aim, 1 / estimates.rate.exponent, limit)
    return estimates, passed or floor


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


def _standard_error(score: Score) -> float:
    return min(
        score.standard_error / score.drop, _MOST_DOUBT * math.sqrt(max(_FEW_SAMPLES / score.samples, 1))
    )


def _bound_margin(held_out: int | None, score: Score) -> float:
    margin = score.upper / score.drop - 1
    return min(margin * math.sqrt(score.samples / (held_out or score.samples)), _WIDEST_MARGIN)


def _cautious(trial: Trial, estimates: Estimates, doubt: Doubt) -> float:
    """A trial's drop, raised for what is unsure about it.

    The smooth loss is far steadier than the drop, so their ratio is pooled over trials of about that loss.
    """
    if not (0 < trial.loss < math.inf and 0 < trial.score.drop < math.inf):
        return trial.score.drop
    near = [
        t
        for t in estimates.trials
        if trial.loss / 8 < t.loss < 8 * trial.loss and 0 < t.score.drop < math.inf
    ]
    drop = np.mean([t.score.drop * (trial.loss / t.loss) ** estimates.rate.exponent for t in near])
    return float(drop * (1 + np.mean([doubt(t.score) for t in near])))


def _next_limit(seen: list[tuple[float, float]], aim: float, exponent: float, limit: float) -> float:
    """From the trials' estimated losses and real drops: interpolate if they bracket the aim, else scale."""
    target = _TARGET * aim
    low = max(((loss, drop) for loss, drop in seen if drop <= aim), default=None)
    high = min(((loss, drop) for loss, drop in seen if drop > aim), default=None)
    if low and high and min(low) > 0 and low[0] < high[0]:
        share = math.log(target / low[1]) / math.log(high[1] / low[1])
        return float(low[0] * (high[0] / low[0]) ** np.clip(share, 0.2, 0.8))
    loss, drop = seen[-1]
    step = float(np.clip(target / max(drop, 1e-12), 0.05, 8) ** exponent)
    return max(loss, limit / 4) * step if drop <= aim else loss * min(step, 0.9)


def _within(estimates: Estimates, builder: Builder, most: int, prefer: str) -> Ladder:
    margin = 0.0
    for _ in range(8):
        point = estimates.preference(prefer).within(most - margin) or estimates.program.solve(Totals(0, 1, 0))
        assert point is not None
        estimates = estimates.knowing_size(point.choices, actual := builder.weigh(point.choices))
        if actual <= most and (margin or actual > 0.99 * most or point.nbytes <= actual):
            return Ladder((point.choices,), estimates)
        margin = 2 * margin + 1e-4 * most + 16
    raise BudgetError(
        f"No plan fits in {most:,} bytes: the smallest allowed takes {actual:,}. Raise the limit, "
        "or loosen the thresholds with the aggressive preset.",
        actual,
    )
