"""The table of costs: each recipe's loss, bytes and time, for each layer."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bitwright.backends.cost_model import processor_class
from bitwright.backends.onnx_runtime.memory import activation_bytes
from bitwright.backends.onnx_runtime.profile import profile
from bitwright.backends.onnx_runtime.session import RunError, Session, brief
from bitwright.calibration.activations import MAX_HESSIAN_WIDTH
from bitwright.data.batches import first_tokens, some_samples
from bitwright.data.stress.batches import takes_one_sample
from bitwright.graph.passes.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.metrics.checks import STRESS_FACTOR
from bitwright.metrics.retrieval.vectors import VectorMetric
from bitwright.metrics.task import Task
from bitwright.model.running import record_feeds
from bitwright.recipes.catalog import FLOAT, Recipe, unchanged
from bitwright.recipes.costs import Cost, Costs, LayerCosts
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.rewrite import rewrite
from bitwright.recipes.storage.graded import LEAST_ROWS, Graded
from bitwright.records import Batch, Layer, Settings
from bitwright.records.generation import DECODER, TOKENS
from bitwright.stages.measure.latency import Latency
from bitwright.stages.measure.sensitivity import Losses, measure_losses
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.events import fall_back

_SHORT_TOKENS = 32
_STEADY_ROWS = 96  # set by hand: enough tokens or pixels to tell the size of an error in the hidden state
# Set by hand, as shares of the layers' time and weights. A table is worth its memory in float only if it is
# slow to read, or small.
_SLOW_LOOKUP, _SMALL_TABLE = 0.1, 0.02
_WIDE_OUTPUT = 256  # classes or features; by hand: the loss of a sample is then a steady mean of many terms
_COSTLY = 1  # billions of multiply-adds a sample, from which fewer probes are worth having
_WHOLE_RUNS = 0.02  # the share of the allowance for probes under which each may run on to the model's end


def measure(
    encoder: Encoder, batches: Sequence[Batch], task: Task, settings: Settings, cache: Cache
) -> Costs | None:
    """Every rank probes some layers. The root alone gets the result."""
    prepared, menus = encoder.smoothed.prepared, _menus(encoder, task, settings)

    def probe() -> dict[str, Losses]:
        probes = _probes(prepared, batches, task, settings)
        whole = len(probes) * task.work * len(prepared.layers) < _WHOLE_RUNS * settings.work.probes
        return measure_losses(encoder, task.metric, probes, menus, whole)

    losses = cache.kept(
        ("losses", {name: list(map(str, menu)) for name, menu in menus.items()}), probe, world()
    )
    if not world().is_root:
        return None
    for layer in prepared.layers:
        if layer.product and layer.name in losses:
            losses[layer.name] = _for_long_inputs(losses[layer.name], task.coverage.lengthening)
    nodes = profile(
        freeze(rewrite(prepared.proto, {}, encoder), prepared.scratch),
        task.traced or task.timed,
        prepared.scratch,
    )
    latency = Latency(
        encoder.smoothed, task.shapes, nodes, processor_class(settings.tune_for), settings.threads
    )
    if writing := task.writing:
        step = profile(prepared.original.graphs[DECODER].proto, writing.step, prepared.scratch)
        latency = replace(latency, steps=writing.steps, step=step, batch_size=len(task.timed[TOKENS]))
    if settings.prefer == "speed" and settings.max_size is None:
        menus = {name: [x for x in menu if not x.storage.unpacks] for name, menu in menus.items()}
    float_seconds = sum(latency.seconds(layer, FLOAT) for layer in prepared.layers)
    price = partial(_price, latency, float_seconds, sum(layer.size for layer in prepared.layers))
    layers = {x.name: price(x, menus[x.name], losses.get(x.name)) for x in prepared.layers}
    float_memory = sum(FLOAT.memory(layer) for layer in prepared.layers)
    other = Cost(0, 0, latency.other_seconds(), activation_bytes(nodes))
    float_seconds += other.seconds + latency.spared_seconds()
    in_float = Cost(0, prepared.original.nbytes, float_seconds, other.memory + float_memory)
    return Costs(layers, tuple(latency.links(menus)), in_float, other, task.metric.power)


def _menus(encoder: Encoder, task: Task, settings: Settings) -> dict[str, list[Recipe]]:
    """The recipes worth measuring."""
    smoothed, prepared = encoder.smoothed, encoder.smoothed.prepared
    by_token = (
        task.decoding
        or task.writing
        or task.metric.name == "perplexity"
        or settings.max_memory != encoder.target.most_memory
    )

    independent = _must_be_independent(prepared, task, settings)
    weights = sum(layer.size for layer in prepared.layers)

    def holds_positions(layer: Layer) -> bool:
        """The probes read only the first rows of such a table, and narrowing it would save little."""
        small = layer.kind == "table" and layer.rows < LEAST_ROWS and layer.size < _SMALL_TABLE * weights
        return small and task.coverage.lengthening > 1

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
            if (recipe.kernel.batch_invariant or not independent)
            and (recipe.bits >= 8 or not holds_positions(layer))
            and not (settings.stress and isinstance(recipe.storage, Graded))  # it starves the unread rows
            and (by_token or not recipe.kernel.for_decoding)
            and (
                recipe.bits >= 8
                or (not layer.conditional and recipe.nbytes(layer) < at_eight.get(recipe.kernel, layer.size))
            )
        ]

    return {layer.name: menu(layer) for layer in prepared.layers}


def _must_be_independent(prepared: Prepared, task: Task, settings: Settings) -> bool:
    """Whether a sample's result may not depend on the others in its batch, where one may be of any size."""
    if takes_one_sample(prepared.original.signature):
        return False
    is_stored = any(isinstance(criterion.metric, VectorMetric) for criterion in task.metric.criteria)
    return settings.stress or is_stored


def _for_long_inputs(losses: Losses, lengthening: float) -> Losses:
    """Attention's probabilities have one fixed step, so its squared error grows about as the length does."""
    factor = max(lengthening / STRESS_FACTOR, 1)
    return replace(losses, by_recipe={recipe: factor * loss for recipe, loss in losses.by_recipe.items()})


def _probes(prepared: Prepared, batches: Sequence[Batch], task: Task, settings: Settings) -> Sequence[Batch]:
    """A layer's error is measured on the first, which is small, and the metric's loss on all of them."""
    work, signature = settings.work, prepared.original.signature
    load = partial(Session.of, prepared.reference, prepared.scratch, chosen=brief())
    allowance = work.probes / 16
    probes = task.sufficient(batches, allowance, work.probe_tokens, least=1)
    if allowance >= task.work / 3 or task.state:
        values = sum(task.outputs[name].size for name in task.metric.outputs) / task.batch.size
        wide = values >= _WIDE_OUTPUT and task.metric.name in ("class", "embedding", "search", "similarity")
        wide &= task.work / task.batch.size > _COSTLY
        wanted = work.probe_samples // (2 if wide else 1) // task.batch.size
        first, *rest = record_feeds(load, probes[: max(wanted, 1)], task.state)
        weights = sum(layer.size for layer in prepared.layers if layer.kind != "table")
        mask = first.source_mask if task.writing else first.mask
        rows = task.work * 1e9 / max(weights, 1) / first.size if mask is None else mask.sum(1).mean()
        count = math.ceil(_STEADY_ROWS / max(rows, 1))
        if count >= first.size or (head := some_samples(signature, first, slice(count))) is first:
            return [first, *rest]
        try:
            load()(head.inputs)
        except RunError:  # its axes claim more freedom than its operators have
            return [first, *rest]
        return [head, some_samples(signature, first, slice(count, None)), *rest]
    probe = some_samples(signature, probes[0], slice(1))
    if settings.effort == "quick" and task.metric.name == "perplexity":  # each token is a sample
        try:
            load()((short := first_tokens(signature, probe, _SHORT_TOKENS)).inputs)
        except RunError as error:  # its axes claim more freedom than its operators have
            logging.getLogger(__name__).info("Probing on a whole text, since a short one fails: %s", error)
        else:
            return [short]
    return [probe]


def _price(
    latency: Latency,
    float_seconds: float,
    weights: int,
    layer: Layer,
    menu: list[Recipe],
    losses: Losses | None,
) -> LayerCosts:
    """A layer that was not probed has only the first recipe of its menu."""
    losses, prepared = losses or Losses(menu[0], 0.0, {menu[0]: 0.0}), latency.smoothed.prepared
    if dropped := [str(recipe) for recipe in menu if recipe not in losses.by_recipe]:
        why = "its probe failed or showed no effect"
        fall_back(__name__, f"Layer {layer.name!r} is not offered {', '.join(dropped)}: {why}.")
    costs, sharers = {}, -(-len(prepared.layers) // 3)  # a plan mixes about three widths
    for recipe, loss in losses.by_recipe.items():
        if recipe != FLOAT and recipe not in menu:
            continue
        nbytes = recipe.nbytes(layer) + recipe.storage.shared_bytes // sharers
        costs[recipe] = Cost(loss, nbytes, latency.seconds(layer, recipe), recipe.memory(layer))
    small = layer.size < _SMALL_TABLE * weights
    if not small and max(cost.seconds for cost in costs.values()) < _SLOW_LOOKUP * float_seconds:
        costs = {recipe: cost for recipe, cost in costs.items() if not recipe.kernel.unfolds_tables}
    return LayerCosts(
        losses.probed, losses.loss, costs, unchanged(prepared), prepared.pinned.get(layer.name, "")
    )
