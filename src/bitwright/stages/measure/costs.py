"""The table of costs: each recipe's loss, bytes and time, for each layer."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bitwright.calibration.activations import MAX_HESSIAN_WIDTH
from bitwright.cluster import world
from bitwright.data.decoding import first_sample, first_tokens
from bitwright.events import fall_back
from bitwright.graph.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import Choices, Recipe, unchanged
from bitwright.recipes.costs import Cost, Costs, LayerCosts, Link
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Batch, Layer, Settings
from bitwright.runtime.driver import record_feeds
from bitwright.runtime.memory import release_memory
from bitwright.runtime.session import RunError, Session
from bitwright.runtime.timing import latencies
from bitwright.stages.measure.latency import Timing, find_links, time_layers
from bitwright.stages.measure.sensitivity import Losses, measure_losses

# Unpacking at load holds several float copies of all the weights at once, which larger models cannot afford.
_MOST_UNPACKED_WEIGHTS = 300_000_000
_QUICK_TOKENS = 32
_SLOWER, _NOTICEABLE_SECONDS = 1.25, 1e-4  # set by hand, to be past what a noisy clock shows by chance


def measure(encoder: Encoder, batches: Sequence[Batch], task: Task, settings: Settings) -> Costs | None:
    """Every rank probes some layers. The root alone goes on to time them, and gets the result."""
    prepared = encoder.smoothed.prepared
    menus = _menus(encoder, task, settings)
    losses = measure_losses(encoder, task.metric, _probes(prepared, batches, task, settings), menus)
    if not world().is_root:
        return None
    timings = time_layers(encoder, menus, task, settings.threads)
    layers = {
        x.name: _price(x, menus[x.name], losses.get(x.name), timings[x.name], prepared)
        for x in prepared.layers
    }
    eight = {name: found.probed for name, found in layers.items() if found.probed in found.costs}
    in_float, integer = _time_whole(encoder, eight, task, settings.threads)
    if integer > _SLOWER * in_float + _NOTICEABLE_SECONDS:
        fall_back(
            __name__, "The whole model is slower on integer kernels, so the search counts them as slower."
        )
        layers = {name: _without_credit(found, integer / in_float) for name, found in layers.items()}
    bound = (
        Link(layer.name, other.name, math.inf)
        for layer in prepared.layers
        for kernel in dict.fromkeys(recipe.kernel for recipe in menus[layer.name])
        for other in kernel.partners(layer, encoder.smoothed)
    )
    return Costs(
        layers,
        (*find_links(prepared, timings), *bound),
        prepared.original.nbytes,
        in_float,
        task.metric.power,
    )


def _menus(encoder: Encoder, task: Task, settings: Settings) -> dict[str, list[Recipe]]:
    """The recipes worth measuring."""
    smoothed, prepared = encoder.smoothed, encoder.smoothed.prepared
    large = sum(layer.size for layer in prepared.layers if layer.kind != "table") > _MOST_UNPACKED_WEIGHTS
    fastest = settings.prefer == "speed" and settings.max_size is None
    by_token = task.decoding or large or task.metric.name == "perplexity"
    if large and not fastest:
        fall_back(
            __name__, "The model is too large to unpack at load, so matrices keep 8 bits or stay packed."
        )

    def menu(layer: Layer) -> list[Recipe]:
        if layer.name in prepared.pinned:
            return [unchanged(prepared)]
        if layer.sites and not smoothed.observed(layer):
            fall_back(
                __name__, f"The data gave layer {layer.name!r} no finite input, so it computes in float."
            )
        elif layer.sites and layer.rows > MAX_HESSIAN_WIDTH:
            fall_back(__name__, f"Layer {layer.name!r} is too wide for a Hessian, so GPTQ is left out there.")
        recipes = encoder.target.menu(layer, smoothed).values()
        at_eight = {recipe.kernel: recipe.nbytes(layer) for recipe in recipes if recipe.bits == 8}
        return [
            recipe
            for recipe in recipes
            if not (recipe.storage.unpacks and (fastest or (large and layer.kind != "table")))
            and (
                recipe.kernel.batch_invariant or task.metric.name != "embedding"
            )  # a vector is stored for later
            and (by_token or not recipe.kernel.for_decoding)
            and (
                recipe.bits >= 8
                or (not layer.conditional and recipe.nbytes(layer) < at_eight.get(recipe.kernel, layer.size))
            )
        ]

    return {layer.name: menu(layer) for layer in prepared.layers}


def _probes(prepared: Prepared, batches: Sequence[Batch], task: Task, settings: Settings) -> Sequence[Batch]:
    """A layer has a run on these and one on half of them, each through half of the model on average."""
    work, signature = settings.work, prepared.original.signature
    load = partial(Session.of, prepared.reference, prepared.scratch)
    allowance = work.probes / (0.85 * len(prepared.layers))
    probes = task.affordable(batches, allowance, least=1)
    if allowance >= task.work / 3 or task.state:
        return record_feeds(load, probes[: max(work.probe_samples // task.batch.size, 1)], task.state)
    probe = first_sample(signature, probes[0])
    if settings.effort == "quick" and task.metric.name == "perplexity":  # each token is a sample
        try:
            load()((short := first_tokens(signature, probe, _QUICK_TOKENS)).inputs)
        except RunError as error:  # its axes claim more freedom than its operators have
            logging.getLogger(__name__).info("Probing on a whole text, since a short one fails: %s", error)
        else:
            return [short]
    return [probe]


def _price(
    layer: Layer, menu: list[Recipe], losses: Losses | None, timing: Timing, prepared: Prepared
) -> LayerCosts:
    """A layer that was not probed has only the first recipe of its menu."""
    losses = losses or Losses(menu[0], 0.0, {menu[0]: 0.0})
    costs = {
        recipe: Cost(loss, recipe.nbytes(layer), timing.seconds[recipe.loaded], timing.planned(recipe))
        for recipe, loss in losses.by_recipe.items()
        if recipe.loaded in timing.seconds
    }
    for why, recipes in (
        ("its probe failed or showed no effect", [r for r in menu if r not in losses.by_recipe]),
        ("the runtime could not time it", [r for r in losses.by_recipe if r not in costs]),
    ):
        if recipes:
            fall_back(__name__, f"Layer {layer.name!r} is not offered {', '.join(map(str, recipes))}: {why}.")
    return LayerCosts(
        losses.probed, losses.loss, costs, unchanged(prepared), prepared.pinned.get(layer.name, "")
    )


def _time_whole(encoder: Encoder, choices: Choices, task: Task, threads: int) -> list[float]:
    """The float model's latency, and the plan's."""
    prepared, scratch = encoder.smoothed.prepared, encoder.smoothed.prepared.scratch
    release_memory(scratch)
    models = prepared.reference, freeze(rewrite(prepared.proto, choices, encoder), scratch)
    return latencies([partial(Session.of(model, scratch, threads), task.timed) for model in models], 1)


def _without_credit(layer: LayerCosts, slower: float) -> LayerCosts:
    """For a model that proved this many times slower on integer kernels, whatever each did alone."""
    in_float = max((cost.seconds for recipe, cost in layer.costs.items() if not recipe.integer), default=0)
    costs = {
        r: replace(c, planned=max(c.seconds, r.on_grid * slower * in_float)) for r, c in layer.costs.items()
    }
    return replace(layer, costs=costs)
