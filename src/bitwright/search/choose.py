"""The correction loop: losses add up only roughly, so real plans are run and the limit is moved."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bitwright.errors import BudgetError
from bitwright.recipes.plan import Recipe
from bitwright.records.config import AnalysisConfig
from bitwright.records.findings import Choices, Finding, Measured, Point, Trial, Verdict
from bitwright.records.settings import Settings
from bitwright.search import rails
from bitwright.search.prefer import Preference
from bitwright.search.program import Program, Totals

_AIM = 0.9
"""The share of the budget that a plan's drop, plus its standard error, may reach on the search samples."""
_CLOSE_ENOUGH = 0.85
_RUNGS = (0.2, 0.65)
"""The safer plans' drops, as shares of the boldest one's."""
_RETREATS = 5


@dataclass(frozen=True)
class Bench:
    """How the search reaches the model, which it knows nothing else about."""

    run: Callable[[Choices], Trial]
    weigh: Callable[[Choices], int]
    power: int
    """The metric's drop grows as the loss to half this power."""
    plain: Recipe
    pinned: Mapping[str, str]


def _with_activations_of(trial: Trial, measured: Measured) -> Measured:
    """Scale what quantized activations cost so that the estimates add up to an 8-bit trial's real loss.

    A small probe set seldom holds the samples that clip. That leaves the correction loop the weights.
    """

    def stored(finding: Finding, recipe: Recipe) -> float:
        alike = finding.costs.get(Recipe(recipe.bits), finding.costs[recipe])
        return min(alike.loss, finding.costs[recipe].loss)

    used = [(measured.findings[name], recipe) for name, recipe in trial.choices.items()]
    by_weights = sum(stored(finding, recipe) for finding, recipe in used)
    by_activations = sum(finding.costs[recipe].loss for finding, recipe in used) - by_weights
    if by_activations <= 0 or not math.isfinite(trial.loss):
        return measured
    factor = float(np.clip((trial.loss - by_weights) / by_activations, 0.5, 100))

    def scaled(finding: Finding) -> Finding:
        parts = ((recipe, cost, stored(finding, recipe)) for recipe, cost in finding.costs.items())
        return replace(
            finding, costs={r: replace(c, loss=own + factor * (c.loss - own)) for r, c, own in parts}
        )

    return replace(measured, findings={name: scaled(finding) for name, finding in measured.findings.items()})


def _next_limit(seen: list[tuple[float, float]], aim: float, exponent: float, limit: float) -> float:
    """From the trials' estimated losses and real drops: interpolate if they bracket the aim, else scale."""
    target = (1 + _CLOSE_ENOUGH) / 2 * aim
    low = max(((loss, drop) for loss, drop in seen if drop <= aim), default=None)
    high = min(((loss, drop) for loss, drop in seen if drop > aim), default=None)
    if low and high and min(low) > 0 and low[0] < high[0]:
        share = math.log(target / low[1]) / math.log(high[1] / low[1])
        return float(low[0] * (high[0] / low[0]) ** np.clip(share, 0.2, 0.8))
    loss, drop = seen[-1]
    step = float(np.clip(target / max(drop, 1e-12), 0.05, 8) ** exponent)
    return max(loss, limit / 4) * step if drop <= aim else loss * min(step, 0.9)


class Search:
    """Made by running one plan, which turns losses into drops and so into each layer's sensitivity."""

    def __init__(self, measured: Measured, bench: Bench, config: AnalysisConfig, settings: Settings) -> None:
        self.bench, self.config, self.settings = bench, config, settings
        self.trials: list[Trial] = []
        self._rate = self._exchange_rate(measured)
        measured = _with_activations_of(self.trials[-1], measured)
        self.verdicts: dict[str, Verdict] = {
            name: rails.judge(found, self.drop, config, bench.pinned.get(name, ""), bench.plain)
            for name, found in measured.findings.items()
        }
        self.program = Program(measured, {name: verdict.allowed for name, verdict in self.verdicts.items()})
        self._preference = Preference(self.program, config, settings.prefer, self.drop)
        self._learn_bytes(self.trials[-1].choices, self.trials[-1].nbytes)

    def drop(self, loss: float) -> float:
        """The share of the metric that a loss is estimated to cost."""
        return float(self._rate * loss ** (self.bench.power / 2)) if math.isfinite(loss) else math.inf

    def _run(self, choices: Choices) -> Trial:
        known = next((trial for trial in self.trials if trial.choices == choices), None)
        if known is None:
            self.trials.append(known := self.bench.run(choices))
        return known

    def _exchange_rate(self, measured: Measured) -> float:
        """From all layers at 8 bits; if that wrecks the model, from the milder half of them, and so on."""
        findings = sorted(measured.findings.values(), key=lambda finding: finding.loss)
        count = len(findings)
        while True:
            mild = {f.name for f in findings[:count] if f.probed in f.costs}
            plain = {
                f.name: self.bench.plain if self.bench.plain in f.costs else next(iter(f.costs))
                for f in findings
            }
            trial = self._run({n: f.probed if n in mild else plain[n] for n, f in measured.findings.items()})
            if trial.score.drop < 30 or count == 1:
                break
            count //= 2
        if not (0 < trial.loss < math.inf and 0 < trial.score.drop < math.inf):
            return 1.0
        return float(trial.score.drop / 100 / trial.loss ** (self.bench.power / 2))

    def _learn_bytes(self, choices: Choices, nbytes: int) -> None:
        self.program.other_bytes += nbytes - self.program.point(choices).nbytes

    def _try(self, point: Point) -> Trial:
        trial = self._run(point.choices)
        self._learn_bytes(trial.choices, trial.nbytes)
        return trial

    def _cautious(self, trial: Trial) -> float:
        """A trial's drop plus its standard error. The smooth loss is far steadier than the drop, so the
        ratio between the two is pooled over the trials of about the same loss."""
        score, exponent = trial.score, self.bench.power / 2
        if not (0 < trial.loss < math.inf and 0 < score.drop < math.inf):
            return score.drop
        near = [
            t for t in self.trials if trial.loss / 8 < t.loss < 8 * trial.loss and 0 < t.score.drop < math.inf
        ]
        drop = np.mean([t.score.drop * (trial.loss / t.loss) ** exponent for t in near])
        spread = float(np.mean([t.score.standard_error / t.score.drop for t in near]))
        return float(drop) * (1 + min(spread, 0.5))

    def _best(self, limit: float) -> Point | None:
        """Weighing a plan is cheap beside running it, and a plan aimed at a size should land on it."""
        point = self._preference.best(limit)
        if point and self.settings.prefer == "balanced":
            aimed = self.program.measured.float_bytes / self.config.normalization_factors.max_size_reduction
            if 0.98 * aimed < point.nbytes <= aimed < (actual := self.bench.weigh(point.choices)):
                self._learn_bytes(point.choices, actual)
                return self._preference.best(limit)
        return point

    def _safest(self) -> Point:
        if not self.program.can_shrink or (point := self.program.safest()) is None:
            worst = min(
                (v.sensitivity for v in self.verdicts.values() if v.level == "critical"), default=None
            )
            if worst is None:
                raise BudgetError("Every layer has to stay in float, so there is no quantized plan.")
            raise BudgetError(
                f"No quantized plan is allowed: each layer is over the float threshold. The closest loses "
                f"{100 * worst:.3g}% alone at 8 bits. Loosen the thresholds or choose another metric.",
                100 * worst,
            )
        return point

    def ladder(self, budget: float) -> list[Choices]:
        """A few plans from safe to bold, the last of them aimed just under the budget."""
        if self.settings.max_size is not None:
            return [self._within(self.settings.max_size).choices]
        floor, aim = self._safest(), _AIM * budget
        limit = (aim / 100 / 1.2 / self._rate) ** (2 / self.bench.power)
        passed: Point | None = None
        seen: list[tuple[float, float]] = []
        for turn in range(1, self.settings.work.corrections + _RETREATS):
            point = self._best(limit) or floor
            if passed and point.choices == passed.choices:
                break
            found = self._cautious(self._try(point))
            seen.append((point.loss, found))
            if found <= aim:
                passed = point
                slack = point.loss < 0.5 * limit and turn > 1  # something other than the budget stops it
                if found > _CLOSE_ENOUGH * aim or slack:
                    break
            if (passed and turn >= self.settings.work.corrections) or (point is floor and not passed):
                break
            limit = _next_limit(seen, aim, 2 / self.bench.power, limit)
        return self._rungs(passed or floor, floor)

    def _rungs(self, bold: Point, floor: Point) -> list[Choices]:
        shares = _RUNGS[:1] if self.settings.effort == "quick" else _RUNGS
        safer = [
            self._preference.best(bold.loss * share ** (2 / self.bench.power)) or floor for share in shares
        ]
        rungs = [point.choices for point in (*safer, bold)]
        return [choices for index, choices in enumerate(rungs) if choices not in rungs[index + 1 :]]

    def _within(self, most: int) -> Point:
        self._safest()
        margin = 0.0
        for _ in range(8):
            point = self._preference.within(most - margin) or self.program.solve(Totals(0, 1, 0))
            assert point is not None
            actual = self.bench.weigh(point.choices)
            self._learn_bytes(point.choices, actual)
            if actual <= most and (margin or actual > 0.99 * most or point.nbytes <= actual):
                return point
            margin = 2 * margin + 1e-4 * most + 16
        raise BudgetError(
            f"No plan fits in {most:,} bytes: the smallest allowed takes {actual:,}. Raise the limit, "
            "or loosen the thresholds with the aggressive preset.",
            actual,
        )

    def front(self, budget: float) -> list[Point]:
        """Plans that trade accuracy for size and for speed, from far under the budget to far over it."""
        if not self.program.can_shrink:
            return []
        limits = [
            (share * budget / 100 / self._rate) ** (2 / self.bench.power)
            for share in (0.03, 0.1, 0.3, 0.6, 1, 2, 5)
        ]
        preferences = [replace(self._preference, prefer=prefer) for prefer in ("size", "speed")]
        points = [preference.best(limit) for limit in limits for preference in preferences]
        return list({tuple(point.choices.values()): point for point in points if point}.values())

    def estimate(self, point: Point) -> float:
        """A plan's drop in percent, scaled from the plan that was run whose estimated loss is nearest."""
        run = [
            (self.program.point(t.choices).loss, t.score.drop)
            for t in self.trials
            if 0 < t.score.drop < math.inf
        ]
        run = [(loss, drop) for loss, drop in run if loss > 0]
        if not run or point.loss <= 0:
            return 100 * self.drop(point.loss)
        loss, drop = min(run, key=lambda pair: abs(math.log(pair[0] / point.loss)))
        return float(drop * (point.loss / loss) ** (self.bench.power / 2))
