"""Says in words why a layer got its recipe."""

import numpy as np

from bitwright.recipes.catalog import Recipe
from bitwright.recipes.costs import Cost, LayerCosts
from bitwright.records import Layer
from bitwright.stages.search.estimates import Estimates

_LARGEST_QUOTED_GAIN = 100  # from here on, the text says "far less" and gives no figure


def reason_for(estimates: Estimates, layer: Layer, recipe: Recipe, prefer: str) -> str:
    """Give the reason for a layer's width and for its kernel, in a sentence each.

    Args:
        estimates: What the search knew.
        layer: The layer.
        recipe: The one that it got.
        prefer: The value of `--prefer`.
    """
    if estimates.verdicts[layer.name].level == "critical":
        return f"Kept in float: its sensitivity is over the threshold of {estimates.config.fp32_threshold:g}."
    if recipe.bits >= estimates.program.costs.layers[layer.name].unchanged.bits:
        return "Kept in float: the budget buys more elsewhere."
    width = _why_no_narrower(estimates, layer, recipe, prefer)
    if recipe.integer:
        compute = _why_this_kernel(estimates, layer, recipe)
    else:
        compute = f"{_why_float_compute(estimates, layer, recipe)} {recipe.kernel.reason}".rstrip()
    return f"{recipe.bits} bits: {width}. {compute}"


def _why_no_narrower(estimates: Estimates, layer: Layer, recipe: Recipe, prefer: str) -> str:
    costs = estimates.program.costs.layers[layer.name].costs
    verdict = estimates.verdicts[layer.name]
    same_kernel = [other for other in verdict.allowed if other.kernel == recipe.kernel]
    smaller = [other for other in same_kernel if costs[other].nbytes < costs[recipe].nbytes]
    narrower = [other for other in smaller if other.bits < recipe.bits]
    if narrower:
        next_below = max(narrower, key=lambda other: other.bits)
        saved_bytes = costs[recipe].nbytes - costs[next_below].nbytes
        lose = _lose(estimates, costs[next_below])
        return f"at {next_below.bits} it would save {saved_bytes / 1000:,.0f} kB but alone {lose}"
    if verdict.level == "moderate":
        return "too sensitive to go under 8 bits"
    if layer.conditional:
        return "the data may seldom reach its branch or rows, or vary its optional input, so it stays wide"
    if prefer == "speed":
        return "fewer would be no faster"
    return "the fewest on offer"


def _why_this_kernel(estimates: Estimates, layer: Layer, recipe: Recipe) -> str:
    layer_costs = estimates.program.costs.layers[layer.name]
    fastest = _on_fastest_integer_kernel(layer_costs, recipe.bits)
    gain = "far"
    if fastest is not None:
        gain = _how_much_less(layer_costs.costs[recipe].loss, fastest.loss)
    return f"Integer compute: {recipe.kernel.reason.format(gain=gain)}."


def _why_float_compute(estimates: Estimates, layer: Layer, recipe: Recipe) -> str:
    if layer.kind == "table":
        return "Rows are unpacked as they are looked up."
    layer_costs = estimates.program.costs.layers[layer.name]
    in_integers = _on_fastest_integer_kernel(layer_costs, 8)
    if in_integers is None:
        return f"Float compute: this {layer.op} cannot run on an integer kernel."
    if estimates.verdicts[layer.name].level == "high":
        return "Float compute: it is over the sensitivity threshold."
    if in_integers.seconds >= layer_costs.costs[recipe].seconds:
        return "Float compute: the integer kernel is no faster for this shape."
    return f"Float compute: 8-bit activations would {_lose(estimates, in_integers)}, for too little time."


def _on_fastest_integer_kernel(layer: LayerCosts, bits: float) -> Cost | None:
    """A layer's recipes are in the catalog's order, which has the fastest integer kernel first."""
    for recipe, cost in layer.costs.items():
        if recipe.integer and recipe.bits == bits:
            return cost
    return None


def _how_much_less(loss: float, other_loss: float) -> str:
    """The words that go before "less than"."""
    if 0 < loss < other_loss < _LARGEST_QUOTED_GAIN * loss:
        return f"{other_loss / loss:.2g} times"
    return "far" if loss < other_loss else "no"


def _lose(estimates: Estimates, cost: Cost) -> str:
    drop = 100 * estimates.rate.drop(cost.loss)
    two_digits = np.format_float_positional(drop, 2, fractional=False, trim="-")
    return f"lose an estimated {two_digits}%"
