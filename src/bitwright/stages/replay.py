"""Turns a saved plan into a recipe for each layer."""

from bitwright.recipes.catalog import Choices, unchanged
from bitwright.recipes.plan import Plan, recipes_for
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.support.errors import InputError


def replay(plan: Plan, smoothed: Smoothed, target: Target) -> Choices:
    """Look up each layer's recipe. Layers that the plan leaves out stay in float, and so do pinned ones.

    Raises:
        InputError: If a layer cannot have its recipe on this target.
    """
    prepared = smoothed.prepared
    planned = recipes_for(plan, prepared.layers)
    choices = {}
    for layer in prepared.layers:
        name = str(unchanged(prepared))
        if layer.name in planned and layer.name not in prepared.pinned:
            name = planned[layer.name]
        possible = target.recipes_for(layer, smoothed)
        if name not in possible:
            raise InputError(
                f"Layer {layer.name!r} ({layer.op}) cannot have the recipe {name} for this target and "
                f"runtime. Use one of: {', '.join(possible)}."
            )
        choices[layer.name] = possible[name]

    for layer in prepared.layers:
        kernel = choices[layer.name].kernel
        for partner in kernel.partners(layer, smoothed):
            if choices[partner.name].kernel != kernel:
                raise InputError(
                    f"One node computes {layer.name!r} and {partner.name!r}. Give both one kernel."
                )
    return choices
