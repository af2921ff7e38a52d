"""Ties the table of costs to plans that were really run."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitwright import tuning
from bitwright.recipes.catalog import Choices, Recipe
from bitwright.recipes.costs import Builder, Costs, LayerCosts, Trial, Verdict
from bitwright.recipes.storage.base import Form
from bitwright.records import AnalysisConfig, Settings
from bitwright.stages.search.guard_rails import classify_layer
from bitwright.stages.search.prefer import Preference
from bitwright.stages.search.program import Point, Program
from bitwright.support.events import fall_back


@dataclass(frozen=True)
class Rate:
    """The share of the metric that a loss costs is `factor * loss ** exponent`."""

    factor: float
    exponent: float

    def drop(self, loss: float) -> float:
        """Return the share of the metric that a loss costs."""
        if not math.isfinite(loss):
            return math.inf
        return float(self.factor * loss**self.exponent)

    def loss(self, drop: float) -> float:
        """Return the loss that costs this share of the metric."""
        return float((drop / self.factor) ** (1 / self.exponent))

    def loss_ratio(self, drop_ratio: float) -> float:
        """Return the factor on a loss that multiplies its drop by `drop_ratio`."""
        return float(drop_ratio ** (1 / self.exponent))


@dataclass(frozen=True, eq=False)
class Estimates:
    """What the search knows so far. Each plan that it builds makes this more exact.

    Attributes:
        program: The plans to choose from, with their estimated costs.
        rate: Turns a loss into a drop.
        config: The guard rails and the budget.
        verdicts: What each layer's sensitivity allows, by its name.
        trials: The plans that were run, in order.
        spends: Whether all of the budget buys size and speed. Otherwise the config's efficiency ranks plans.
        rated_by: The place among the trials of the one that gave the rate.
    """

    program: Program
    rate: Rate
    config: AnalysisConfig
    verdicts: dict[str, Verdict]
    trials: tuple[Trial, ...]
    spends: bool
    rated_by: int = 0

    @property
    def eight_bit_trial(self) -> Trial:
        return self.trials[self.rated_by]

    def preference(self, prefer: str) -> Preference:
        """Return what picks the best plan for a value of `--prefer`."""
        return Preference(self.program, self.config, prefer, self.rate.drop, self.spends)

    def knowing_size(self, choices: Choices, nbytes: int) -> "Estimates":
        """Return the estimates under which this plan has the size that it was found to have."""
        missed_bytes = nbytes - self.program.point(choices).nbytes
        program = replace(self.program, other_bytes=self.program.other_bytes + missed_bytes)
        return replace(self, program=program)

    def after_trying(self, choices: Choices, builder: Builder) -> tuple["Estimates", Trial]:
        """Run a plan, unless it has been run, and return the estimates that know of it, and its trial."""
        for trial in self.trials:
            if trial.choices == choices:
                return self.knowing_size(choices, trial.nbytes), trial
        trial = builder.run(choices)
        updated = replace(self, trials=(*self.trials, trial))
        return updated.knowing_size(choices, trial.nbytes), trial

    def drop(self, point: Point) -> float:
        """Estimate a plan's drop in percent, scaled from the trial whose estimated loss is nearest."""
        losses_and_drops = []
        for trial in self.trials:
            loss = self.program.point(trial.choices).loss
            if loss > 0 and is_scalable(trial.score.drop):
                losses_and_drops.append((loss, trial.score.drop))
        if not losses_and_drops or point.loss <= 0:
            return 100 * self.rate.drop(point.loss)
        loss, drop = min(losses_and_drops, key=lambda pair: abs(math.log(pair[0] / point.loss)))
        return float(drop * (point.loss / loss) ** self.rate.exponent)


def is_scalable(figure: float) -> bool:
    """Whether other figures can be scaled from a loss, a drop or a bound."""
    return 0 < figure < math.inf


def estimate(costs: Costs, builder: Builder, config: AnalysisConfig, settings: Settings) -> Estimates:
    """Run one plan, which turns losses into drops, and so into each layer's sensitivity.

    Args:
        costs: Each recipe's price for each layer.
        builder: Runs plans.
        config: The guard rails, which limit each layer's recipes by its sensitivity.
        settings: With the limit on memory.
    """
    trials = _eight_bit_trials(costs, builder, config.max_accuracy_drop_percent)
    last = trials[-1]
    rate = _rate_of(last, costs.power / 2)
    costs = _with_activations_of(last, costs)
    verdicts = {name: classify_layer(layer, rate.drop, config) for name, layer in costs.layers.items()}
    allowed = {name: verdict.allowed for name, verdict in verdicts.items()}
    program = Program(costs, allowed, most_memory=settings.max_memory or math.inf)
    spends = not settings.configured
    estimates = Estimates(program, rate, config, verdicts, tuple(trials), spends, rated_by=len(trials) - 1)
    return estimates.knowing_size(last.choices, last.nbytes)


def _eight_bit_trials(costs: Costs, builder: Builder, budget: float) -> list[Trial]:
    """Run all layers at 8 bits. If that is far over the budget, try again without the worst of them.

    A few layers that no plan will have at 8 bits would otherwise set the scale for all the others.
    """
    mildest_first = sorted(costs.layers, key=lambda name: costs.layers[name].loss)
    trials = [builder.run(_at_eight_bits(costs, mildest_first))]

    def try_only(names: Sequence[str]) -> None:
        choices = _at_eight_bits(costs, set(names))
        if choices != trials[-1].choices:
            trials.append(builder.run(choices))

    if trials[-1].score.drop > min(tuning.FAR_OVER_BUDGET * budget, tuning.WRECKED_DROP):
        mildest_first = _without_outliers(costs, mildest_first)
        try_only(mildest_first)
    while trials[-1].score.drop >= tuning.WRECKED_DROP and len(mildest_first) > 1:
        fall_back(
            __name__, "8 bits throughout wreck the model, so sensitivity is scaled from its milder layers."
        )
        mildest_first = mildest_first[: len(mildest_first) // 2]
        try_only(mildest_first)
    return trials


def _without_outliers(costs: Costs, mildest_first: list[str]) -> list[str]:
    """Leave out the worst few layers, if nearly all of the loss is theirs."""
    ordinary = mildest_first[: math.ceil((1 - tuning.FEW_LAYERS) * len(mildest_first))]
    ordinary_loss = sum(costs.layers[name].loss for name in ordinary)
    whole_loss = sum(layer.loss for layer in costs.layers.values())
    return ordinary if ordinary_loss < tuning.FEW_LAYERS * whole_loss else mildest_first


def _at_eight_bits(costs: Costs, names: Collection[str]) -> Choices:
    """The plan in which these layers have the recipes that they were probed with, and no other changes."""
    choices = {}
    for name, layer in costs.layers.items():
        if name in names and layer.probed in layer.costs:
            choices[name] = layer.probed
        elif layer.unchanged in layer.costs:
            choices[name] = layer.unchanged
        else:
            choices[name] = next(iter(layer.costs))
    return choices


def _rate_of(trial: Trial, exponent: float) -> Rate:
    if not is_scalable(trial.loss) or not is_scalable(trial.score.drop):
        return Rate(1.0, exponent)
    return Rate(float(trial.score.drop / 100 / trial.loss**exponent), exponent)


def _with_activations_of(trial: Trial, costs: Costs) -> Costs:
    """Scale what quantized activations cost so that the estimates add up to an 8-bit trial's real loss.

    A small probe set seldom holds the samples that clip. That leaves the correction loop the weights.
    """
    chosen = [(costs.layers[name], recipe) for name, recipe in trial.choices.items()]
    by_weights = sum(_loss_of_weights(layer, recipe) for layer, recipe in chosen)
    by_activations = sum(layer.costs[recipe].loss for layer, recipe in chosen) - by_weights
    if by_activations <= 0 or not math.isfinite(trial.loss):
        return costs
    factor = (trial.loss - by_weights) / by_activations
    factor = float(np.clip(factor, tuning.LEAST_ACTIVATION_FACTOR, tuning.MOST_ACTIVATION_FACTOR))
    layers = {name: _with_activations_scaled(layer, factor) for name, layer in costs.layers.items()}
    return replace(costs, layers=layers)


def _with_activations_scaled(layer: LayerCosts, factor: float) -> LayerCosts:
    costs = {}
    for recipe, cost in layer.costs.items():
        of_weights = _loss_of_weights(layer, recipe)
        of_activations = cost.loss - of_weights
        costs[recipe] = replace(cost, loss=of_weights + factor * of_activations)
    return replace(layer, costs=costs)


def _loss_of_weights(layer: LayerCosts, recipe: Recipe) -> float:
    """The part of a recipe's loss that it would have with float compute too; or all, if nothing can clip."""
    cost = layer.costs[recipe]
    if recipe.kernel.reads is Form.BLOCKS:
        return cost.loss
    with_float_compute = layer.of_weights_alone(recipe.bits) or cost
    return min(with_float_compute.loss, cost.loss)
