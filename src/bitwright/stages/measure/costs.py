"""The table of costs: each recipe's loss, bytes and time, for each layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bitwright import tuning
from bitwright.backends import Node
from bitwright.metrics.checks import STRESS_FACTOR
from bitwright.model.prepared import Prepared
from bitwright.recipes.catalog import FLOAT, Recipe, unchanged
from bitwright.recipes.costs import Cost, Costs, LayerCosts
from bitwright.records import Layer
from bitwright.stages.measure.latency import Latency
from bitwright.stages.measure.offers import Offers
from bitwright.stages.measure.scaling import Losses
from bitwright.support.events import fall_back

_WIDTHS_IN_A_PLAN = 3  # about so many, whose layers share what each width stores once


def tabulate_costs(
    prepared: Prepared,
    offers: Offers,
    losses: Mapping[str, Losses],
    latency: Latency,
    lengthening: float,
    power: int,
    is_on_cpu: bool,
) -> Costs:
    """Put a price on each recipe that is offered.

    Args:
        prepared: The model.
        offers: Each layer's recipes.
        losses: Of the layers that were probed.
        latency: Estimates times.
        lengthening: How many times as long as the probes the longest input is.
        power: The metric's drop grows as the loss to half of this.
        is_on_cpu: Whether the result will run on a CPU, the only place whose time and memory are estimated.
    """
    float_seconds = sum(latency.seconds(layer, FLOAT) for layer in prepared.layers)
    weights = sum(layer.size for layer in prepared.layers)

    layers = {}
    for layer in prepared.layers:
        recipes = offers[layer.name]
        probed = losses.get(layer.name)
        if probed is None:  # it has only its first recipe
            probed = Losses(recipes[0], 0.0, {recipes[0]: 0.0})
        elif layer.product:
            probed = _for_long_inputs(probed, lengthening)
        costs = _price(layer, recipes, probed, latency, len(prepared.layers))
        is_small = layer.size < tuning.SMALL_TABLE_SHARE * weights
        is_slow = max(cost.seconds for cost in costs.values()) >= tuning.SLOW_LOOKUP_SHARE * float_seconds
        has_lookups = any(recipe.storage.quantized and not recipe.kernel.unfolds_tables for recipe in costs)
        if has_lookups and not is_small and not is_slow:
            costs = {recipe: cost for recipe, cost in costs.items() if not recipe.kernel.unfolds_tables}
        pinned = prepared.pinned.get(layer.name, "")
        layers[layer.name] = LayerCosts(probed.probed, probed.loss, costs, unchanged(prepared), pinned)

    other = Cost(0, 0, latency.other_seconds(), _activation_bytes(latency.nodes))
    float_seconds += other.seconds + latency.spared_seconds()
    float_memory = other.memory + sum(FLOAT.memory(layer) for layer in prepared.layers)
    in_float = Cost(0, prepared.model.nbytes, float_seconds, float_memory)
    is_held_to_float = is_on_cpu and in_float.nbytes > tuning.HELD_TO_FLOAT_BYTES
    return Costs(layers, tuple(latency.links(offers)), in_float, other, power, is_held_to_float)


def _for_long_inputs(losses: Losses, lengthening: float) -> Losses:
    """Attention's probabilities have one fixed step, so its squared error grows about as the length does."""
    factor = max(lengthening / STRESS_FACTOR, 1)
    return replace(losses, by_recipe={recipe: factor * loss for recipe, loss in losses.by_recipe.items()})


def _price(
    layer: Layer, recipes: Sequence[Recipe], losses: Losses, latency: Latency, layer_count: int
) -> dict[Recipe, Cost]:
    unmeasured = [str(recipe) for recipe in recipes if recipe not in losses.by_recipe]
    if unmeasured:
        why = "its probe failed or showed no effect"
        fall_back(__name__, f"Layer {layer.name!r} is not offered {', '.join(unmeasured)}: {why}.")

    sharers = math.ceil(layer_count / _WIDTHS_IN_A_PLAN)
    costs = {}
    for recipe, loss in losses.by_recipe.items():
        if recipe == FLOAT or recipe in recipes:
            nbytes = recipe.nbytes(layer) + recipe.storage.shared_bytes // sharers
            costs[recipe] = Cost(loss, nbytes, latency.seconds(layer, recipe), recipe.memory(layer))
    return costs


def _activation_bytes(nodes: Sequence[Node]) -> int:
    """About what a session needs beside its weights."""
    largest = max((node.values for node in nodes), default=0)
    return tuning.SESSION_BYTES + tuning.LIVE_TENSORS * 4 * largest
