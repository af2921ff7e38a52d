"""Ties the table of costs to plans that were really run."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bitwright.recipes.catalog import IN_FLOAT, Choices, Recipe
from bitwright.recipes.costs import Builder, Costs, LayerCosts, Trial, Verdict
from bitwright.records import AnalysisConfig, Settings
from bitwright.stages.search.guard_rails import classify_layer
from bitwright.stages.search.prefer import Preference
from bitwright.stages.search.program import Point, Program
from bitwright.support.events import fall_back

_WRECKED = 30  # percent; set by hand, as past it a drop no longer follows the loss


@dataclass(frozen=True)
class Rate:
    """The share of the metric that a loss costs is `factor * loss ** exponent`."""

    factor: float
    exponent: float

    def drop(self, loss: float) -> float:
        return float(self.factor * loss**self.exponent) if math.isfinite(loss) else math.inf

    def loss(self, drop: float) -> float:
        return float((drop / self.factor) ** (1 / self.exponent))


@dataclass(frozen=True, eq=False)
class Estimates:
    program: Program
    rate: Rate
    config: AnalysisConfig
    verdicts: dict[str, Verdict]
    trials: tuple[Trial, ...]
    spends: bool

    def preference(self, prefer: str) -> Preference:
        return Preference(self.program, self.config, prefer, self.rate.drop, self.spends)

    def knowing_size(self, choices: Choices, nbytes: int) -> "Estimates":
        other = self.program.other_bytes + (nbytes - self.program.point(choices).nbytes)
        return replace(self, program=replace(self.program, other_bytes=other))

    def after_trying(self, choices: Choices, builder: Builder) -> tuple["Estimates", Trial]:
        known = next((trial for trial in self.trials if trial.choices == choices), None)
        trial = known or builder.run(choices)
        updated = self if known else replace(self, trials=(*self.trials, trial))
        return updated.knowing_size(choices, trial.nbytes), trial

    def drop(self, point: Point) -> float:
        """A plan's drop in percent, scaled from the plan that was run whose estimated loss is nearest."""
        run = [(self.program.point(trial.choices).loss, trial.score.drop) for trial in self.trials]
        run = [(loss, drop) for loss, drop in run if loss > 0 and 0 < drop < math.inf]
        if not run or point.loss <= 0:
            return 100 * self.rate.drop(point.loss)
        loss, drop = min(run, key=lambda pair: abs(math.log(pair[0] / point.loss)))
        return float(drop * (point.loss / loss) ** self.rate.exponent)


def estimate(costs: Costs, builder: Builder, config: AnalysisConfig, settings: Settings) -> Estimates:
    """One plan's run turns losses into drops, and so into each layer's sensitivity."""
    trials = _eight_bit_trials(costs, builder)
    last, exponent = trials[-1], costs.power / 2
    usable = 0 < last.loss < math.inf and 0 < last.score.drop < math.inf
    rate = Rate(float(last.score.drop / 100 / last.loss**exponent) if usable else 1.0, exponent)
    costs = _with_activations_of(last, costs)
    verdicts = {name: classify_layer(layer, rate.drop, config) for name, layer in costs.layers.items()}
    program = Program(
        costs,
        {name: verdict.allowed for name, verdict in verdicts.items()},
        0,
        settings.max_memory or math.inf,
    )
    return Estimates(program, rate, config, verdicts, tuple(trials), not settings.configured).knowing_size(
        last.choices, last.nbytes
    )


def _eight_bit_trials(costs: Costs, builder: Builder) -> list[Trial]:
    """All layers at 8 bits; if that wrecks the model, the milder half of them, and so on."""
    layers, trials = costs.layers, list[Trial]()
    mild = sorted(layers, key=lambda name: layers[name].loss)
    while True:
        choices = {
            n: x.unchanged if x.unchanged in x.costs else next(iter(x.costs)) for n, x in layers.items()
        }
        choices |= {name: layers[name].probed for name in mild if layers[name].probed in layers[name].costs}
        if not trials or choices != trials[-1].choices:
            trials.append(builder.run(choices))
        if trials[-1].score.drop < _WRECKED or len(mild) == 1:
            return trials
        fall_back(
            __name__, "8 bits throughout wreck the model, so sensitivity is scaled from its milder layers."
        )
        mild = mild[: len(mild) // 2]


def _with_activations_of(trial: Trial, costs: Costs) -> Costs:
    """Scale what quantized activations cost so that the estimates add up to an 8-bit trial's real loss.

    A small probe set seldom holds the samples that clip. That leaves the correction loop the weights.
    """

    def stored(layer: LayerCosts, recipe: Recipe) -> float:
        alike = layer.costs.get(IN_FLOAT[recipe.bits], layer.costs[recipe])
        return min(alike.loss, layer.costs[recipe].loss)

    used = [(costs.layers[name], recipe) for name, recipe in trial.choices.items()]
    by_weights = sum(stored(layer, recipe) for layer, recipe in used)
    by_activations = sum(layer.costs[recipe].loss for layer, recipe in used) - by_weights
    if by_activations <= 0 or not math.isfinite(trial.loss):
        return costs
    factor = float(np.clip((trial.loss - by_weights) / by_activations, 0.5, 100))

    def scaled(layer: LayerCosts) -> LayerCosts:
        parts = ((recipe, cost, stored(layer, recipe)) for recipe, cost in layer.costs.items())
        return replace(
            layer, costs={r: replace(c, loss=own + factor * (c.loss - own)) for r, c, own in parts}
        )

    return replace(costs, layers={name: scaled(layer) for name, layer in costs.layers.items()})
