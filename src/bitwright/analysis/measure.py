"""Prices every recipe for every layer: its loss, its bytes and its time."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from bitwright.analysis.latency import Timing
from bitwright.analysis.sensitivity import Losses
from bitwright.errors import InputError
from bitwright.recipes import catalog
from bitwright.recipes.context import Context
from bitwright.recipes.plan import INTEGER_KERNELS, Recipe
from bitwright.records.findings import Cost, Finding
from bitwright.records.layer import Layer

# Unpacking at load holds several float copies of all the weights at once, which larger models cannot afford.
_MOST_UNPACKED_WEIGHTS = 300_000_000


def pin_reasons(layers: tuple[Layer, ...], patterns: tuple[str, ...]) -> dict[str, str]:
    """Why layers must stay in float. A pattern is a glob, or a part of a layer's or its weight's name."""
    reasons = {layer.name: layer.pinned for layer in layers if layer.pinned}
    for pattern in patterns:
        wild = any(char in pattern for char in "*?[")
        exact = [layer for layer in layers if pattern in (layer.name, layer.weight)]
        matched = exact or [
            layer
            for layer in layers
            if any(
                fnmatchcase(name, pattern) if wild else pattern in name for name in (layer.name, layer.weight)
            )
        ]
        if not matched:
            names = ", ".join(repr(layer.name) for layer in layers[:4])
            raise InputError(
                f"No layer matches the keep-float pattern {pattern!r}. Layers have names such as {names}; "
                "`bitwright inspect` lists them all."
            )
        reasons |= {layer.name: f"it matches the keep-float pattern {pattern!r}" for layer in matched}
    return reasons


def menus(
    context: Context, pinned: Mapping[str, str], metric: str, decoding: bool
) -> dict[str, list[Recipe]]:
    """The recipes worth measuring."""
    prepared, settings = context.prepared, context.settings
    large = sum(layer.size for layer in prepared.layers if layer.kind != "table") > _MOST_UNPACKED_WEIGHTS
    fastest = settings.prefer == "speed" and settings.max_size is None

    def offered(layer: Layer, recipe: Recipe) -> bool:
        if recipe.bits < 8 and recipe.kernel != "nbits" and (fastest or (large and layer.kind != "table")):
            return False
        if recipe.bits < 8 and layer.conditional:
            return False
        if recipe.kernel == "dynamic" and metric == "embedding":  # its batch neighbours would change a vector
            return False
        if recipe.kernel == "nbits" and not (decoding or large or metric == "perplexity"):
            return False  # no faster on batches, and it asks for a newer runtime
        return recipe.bits >= 8 or catalog.nbytes(layer, recipe) < catalog.nbytes(
            layer, Recipe(8, recipe.kernel)
        )

    return {
        layer.name: [prepared.unchanged]
        if layer.name in pinned
        else [recipe for recipe in catalog.menu(layer, context) if offered(layer, recipe)]
        for layer in prepared.layers
    }


def price(layer: Layer, menu: list[Recipe], losses: Losses | None, timing: Timing) -> Finding:
    """A layer that was not probed has only the first recipe of its menu."""
    known = losses.by_recipe if losses else {menu[0]: 0.0}
    costs = {
        recipe: Cost(loss, catalog.nbytes(layer, recipe), seconds, timing.planned(recipe))
        for recipe, loss in known.items()
        if (seconds := timing.measured(recipe)) is not None
    }
    return Finding(layer.name, losses.probed if losses else menu[0], losses.loss if losses else 0.0, costs)


def without_credit(finding: Finding, slower: float) -> Finding:
    """For a model that proved this many times slower on integer kernels, whatever each did alone."""
    plain = max((cost.seconds for recipe, cost in finding.costs.items() if not recipe.integer), default=0)
    costs = {
        recipe: replace(cost, planned=max(cost.seconds, slower * plain))
        if recipe.kernel in INTEGER_KERNELS
        else replace(cost, planned=cost.seconds)
        for recipe, cost in finding.costs.items()
    }
    return replace(finding, costs=costs)
