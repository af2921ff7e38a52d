"""Says why a layer got its recipe, from the costs that the search weighed."""

import numpy as np

from bitwright.recipes.plan import Recipe
from bitwright.records.layer import Layer
from bitwright.search.choose import Search

_ACTIVATIONS = {
    "static": "a fixed 8-bit range for activations is the fastest",
    "dynamic": "a range for each batch loses less than a fixed one",
    "token": "a range for each token loses {gain} less than a fixed one",
    "nbits": "MatMulNBits suits it better than the int8 kernel",
}


def _times(more: float, less: float) -> str:
    return f"{more / less:.2g} times" if 0 < less < more < 100 * less else "far" if more > less else "no"


def _percent(value: float) -> str:
    return f"{np.format_float_positional(value, 2, fractional=False, trim='-')}%"


def _storage(search: Search, layer: Layer, recipe: Recipe) -> str:
    costs, verdict = search.program.measured.findings[layer.name].costs, search.verdicts[layer.name]
    narrower = [r for r in verdict.allowed if r.kernel == recipe.kernel and r.bits < recipe.bits]
    if not narrower:
        if verdict.level == "moderate":
            return "too sensitive to go under 8 bits"
        if layer.conditional:
            return "the data may seldom reach its branch, so it goes no lower"
        return "fewer would be no faster" if search.settings.prefer == "speed" else "the fewest on offer"
    below = max(narrower)
    saved, alone = costs[recipe].nbytes - costs[below].nbytes, 100 * search.drop(costs[below].loss)
    return (
        f"at {below.bits} it would save {saved / 1000:,.0f} kB but alone lose an estimated {_percent(alone)}"
    )


def _compute(search: Search, layer: Layer, recipe: Recipe) -> str:
    costs, verdict = search.program.measured.findings[layer.name].costs, search.verdicts[layer.name]
    static = costs.get(Recipe(8, "static"))
    if recipe.integer:
        same = costs.get(Recipe(recipe.bits, "static"))
        gain = _times(same.loss, costs[recipe].loss) if same else "far"
        return f"Integer compute: {_ACTIVATIONS[recipe.kernel].format(gain=gain)}."
    if layer.kind == "table":
        return "Rows are unpacked as they are looked up."
    if static is None:
        return f"Float compute: this {layer.op} cannot run on an integer kernel."
    if verdict.level == "high":
        return "Float compute: it is over the sensitivity threshold."
    if static.planned >= costs[recipe].planned:
        return "Float compute: the integer kernel is no faster for this shape."
    alone = 100 * search.drop(static.loss)
    return f"Float compute: 8-bit activations would lose an estimated {_percent(alone)}, for too little time."


def reason(search: Search, layer: Layer, recipe: Recipe) -> str:
    verdict = search.verdicts[layer.name]
    if verdict.level == "critical":
        return f"Kept in float: its sensitivity is over the threshold of {search.config.fp32_threshold:g}."
    if recipe.bits == 32 or recipe == search.bench.plain:
        return "Kept in float: the budget buys more elsewhere."
    return f"{recipe.bits} bits: {_storage(search, layer, recipe)}. {_compute(search, layer, recipe)}"
