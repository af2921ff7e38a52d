"""Says why each layer got its recipe, and which other plans there were, from the costs that were weighed."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.recipes.catalog import IN_FLOAT, Choices, Recipe
from bitwright.recipes.costs import Cost, Explanation, FrontPoint
from bitwright.records import Layer
from bitwright.stages.search.estimates import Estimates
from bitwright.support.threads import in_parallel

_FRONT = (0.03, 0.1, 0.3, 0.6, 1, 2, 5)  # in budgets


def explain(
    estimates: Estimates, layers: Sequence[Layer], chosen: Choices | None, prefer: str
) -> Explanation:
    reasons = {x.name: _reason(estimates, x, chosen[x.name], prefer) for x in layers} if chosen else {}
    by_width = {
        name: {
            r.bits: estimates.rate.drop(x.costs[r].loss)
            for r in IN_FLOAT.values()
            if r in x.costs and r.bits <= 8
        }
        for name, x in estimates.program.costs.layers.items()
    }
    return Explanation(estimates.verdicts, reasons, _front(estimates, chosen), estimates.trials, by_width)


def _front(estimates: Estimates, chosen: Choices | None) -> tuple[FrontPoint, ...]:
    """Plans that trade accuracy for size and for speed, from far under the budget to far over it."""
    program, budget = estimates.program, estimates.config.max_accuracy_drop_percent or 1
    limits = [estimates.rate.loss(share * budget / 100) for share in _FRONT if program.can_shrink]
    rough = replace(estimates, program=replace(program, gap=0.01))
    asked = itertools.product(limits, map(rough.preference, ("size", "speed")))
    best = in_parallel(lambda question: question[1].best(question[0]), asked)
    others = {tuple(point.choices.values()): point for point in best if point and point.choices != chosen}
    front = (
        FrontPoint(
            x.choices,
            estimates.drop(x),
            program.costs.in_float.nbytes / x.nbytes,
            program.costs.in_float.seconds / x.seconds,
        )
        for x in (*others.values(), *([program.point(chosen)] if chosen else []))
    )
    return tuple(sorted(front, key=lambda point: point.drop))


def _times(more: float, less: float) -> str:
    return f"{more / less:.2g} times" if 0 < less < more < 100 * less else "far" if more > less else "no"


def _alone(estimates: Estimates, cost: Cost) -> str:
    percent = np.format_float_positional(100 * estimates.rate.drop(cost.loss), 2, fractional=False, trim="-")
    return f"lose an estimated {percent}%"


def _storage(estimates: Estimates, layer: Layer, recipe: Recipe, prefer: str) -> str:
    costs, verdict = estimates.program.costs.layers[layer.name].costs, estimates.verdicts[layer.name]
    if narrower := [r for r in verdict.allowed if r.kernel == recipe.kernel and r.bits < recipe.bits]:
        below = max(narrower, key=lambda recipe: recipe.bits)
        saved, alone = costs[recipe].nbytes - costs[below].nbytes, _alone(estimates, costs[below])
        return f"at {below.bits} it would save {saved / 1000:,.0f} kB but alone {alone}"
    if verdict.level == "moderate":
        return "too sensitive to go under 8 bits"
    if layer.conditional:
        return "the data may seldom reach its branch, or vary its optional input, so it goes no lower"
    return "fewer would be no faster" if prefer == "speed" else "the fewest on offer"


def _compute(estimates: Estimates, layer: Layer, recipe: Recipe) -> str:
    costs = estimates.program.costs.layers[layer.name].costs
    bits = recipe.bits if recipe.integer else 8
    first = next((cost for each, cost in costs.items() if each.on_grid and each.bits == bits), None)
    if recipe.integer:
        gain = _times(first.loss, costs[recipe].loss) if first else "far"
        return f"Integer compute: {recipe.kernel.reason.format(gain=gain)}."
    if layer.kind == "table":
        return "Rows are unpacked as they are looked up."
    if first is None:
        return f"Float compute: this {layer.op} cannot run on an integer kernel."
    if estimates.verdicts[layer.name].level == "high":
        return "Float compute: it is over the sensitivity threshold."
    if first.seconds >= costs[recipe].seconds:
        return "Float compute: the integer kernel is no faster for this shape."
    return f"Float compute: 8-bit activations would {_alone(estimates, first)}, for too little time."


def _reason(estimates: Estimates, layer: Layer, recipe: Recipe, prefer: str) -> str:
    if estimates.verdicts[layer.name].level == "critical":
        return f"Kept in float: its sensitivity is over the threshold of {estimates.config.fp32_threshold:g}."
    if recipe.bits >= estimates.program.costs.layers[layer.name].unchanged.bits:
        return "Kept in float: the budget buys more elsewhere."
    storage, compute = _storage(estimates, layer, recipe, prefer), _compute(estimates, layer, recipe)
    return f"{recipe.bits} bits: {storage}. {compute}"
