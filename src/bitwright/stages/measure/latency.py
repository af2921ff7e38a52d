"""Times each kernel once for each distinct shape.

A file outlives the machine that made it. Where integer kernels are merely level with float ones, as on
processors without dot-product instructions, the search still counts them as about twice as fast, which is
what they are on most. Every speed that is reported as measured is free of that credit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bitwright.events import track
from bitwright.graph.editor import Editor, is_op
from bitwright.graph.prepare import Prepared
from bitwright.metrics.task import Task
from bitwright.recipes.catalog import FLOAT, Recipe
from bitwright.recipes.costs import Link
from bitwright.recipes.encoder import Encoder
from bitwright.recipes.rewrite import rewrite
from bitwright.records import Layer
from bitwright.runtime.timing import LEAST_SECONDS, profile, seconds_per_byte

# Set by hand: an integer kernel within _LEVEL of float's time, and the clock's jitter, counts as _CREDITED.
_CREDITED, _LEVEL, _JITTER = 0.45, 1.6, 25e-6
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput")


@dataclass(frozen=True)
class Timing:
    seconds: Mapping[Recipe, float]
    """For each `Recipe.loaded` that the runtime can run."""
    conversion: float = 0.0
    """Entering and leaving a run of integer convolutions."""

    def planned(self, recipe: Recipe) -> float:
        seconds, in_float, least = self.seconds[recipe.loaded], self.seconds[FLOAT], recipe.kernel.overhead
        first = next((seconds for each, seconds in self.seconds.items() if each.on_grid), None)
        if first is None or not recipe.integer:
            return seconds
        usual = min(first, _CREDITED * in_float) if first <= _LEVEL * in_float + _JITTER else first
        if not recipe.on_grid:
            return seconds if seconds < first else max(seconds, 1.25 * usual)
        return float(usual * np.clip(seconds / max(first, LEAST_SECONDS), least, 1.5 * least - 0.3))


def _alone(layer: Layer, model: onnx.ModelProto, rank: int) -> onnx.ModelProto:
    site, nodes = layer.sites[0], []
    wanted = {site.end}
    for node in reversed(model.graph.node):
        if wanted.intersection(node.output) and site.input not in node.output:
            nodes.append(node)
            wanted.update(node.input)
    source = onnx.helper.make_tensor_value_info(site.input, onnx.TensorProto.FLOAT, [None] * rank)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in wanted]
    graph = onnx.helper.make_graph(
        nodes[::-1], "layer", [source], [onnx.ValueInfoProto(name=site.end)], weights
    )
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _time_layer(
    layer: Layer,
    recipes: Sequence[Recipe],
    shape: tuple[int, ...],
    encoder: Encoder,
    threads: int,
    per_byte: float,
) -> Timing:
    """Run alone, a layer finds its weights in the cache. In the model, it must at least wait for them."""
    prepared = encoder.smoothed.prepared
    model = _alone(layer, prepared.proto, len(shape))
    models = {recipe: rewrite(model, {layer.name: recipe}, encoder) for recipe in recipes}
    x = np.random.default_rng(0).standard_normal([max(length, 1) for length in shape], np.float32)
    seconds, conversion = {}, 0.0
    for recipe, nodes in profile(models, {layer.inputs[0]: x}, prepared.scratch, threads).items():
        around = sum(time for op, time in nodes if op in _CONVERSIONS and layer.kind == "conv")
        waiting = per_byte * (layer.size * recipe.storage.bytes_read)
        seconds[recipe] = max(sum(time for _, time in nodes) - around, waiting, LEAST_SECONDS) * len(
            layer.sites
        )
        conversion = max(conversion, around)
    return Timing(seconds, conversion)


def _time_in_place(
    layer: Layer, recipes: Sequence[Recipe], encoder: Encoder, task: Task, threads: int
) -> Timing:
    """For a layer that cannot be cut out: what its operator takes in the whole model, for each kernel."""
    prepared = encoder.smoothed.prepared
    models = {recipe: rewrite(prepared.proto, {layer.name: recipe}, encoder) for recipe in recipes}
    nodes, seconds = profile(models, task.timed, prepared.scratch, threads), {FLOAT: 0.0}

    def spent(recipe: Recipe, operator: str) -> float:
        return sum(time for op, time in nodes[recipe] if op == operator)

    for recipe in nodes.keys() - {FLOAT}:
        sharers = 1 + len(recipe.kernel.partners(layer, encoder.smoothed))
        seconds[FLOAT] = max(spent(FLOAT, layer.op) - spent(recipe, layer.op), 0) / sharers
        seconds[recipe] = spent(recipe, recipe.kernel.operator) / sharers
    return Timing(seconds)


def time_layers(
    encoder: Encoder, menus: Mapping[str, Sequence[Recipe]], task: Task, threads: int
) -> dict[str, Timing]:
    layers, timings, known = encoder.smoothed.prepared.layers, dict[str, Timing](), dict[object, Timing]()
    per_byte = seconds_per_byte(4 * sum(layer.size for layer in layers if layer.sites)) / threads
    for layer in track(layers, "time kernels"):
        recipes = list(dict.fromkeys(recipe.loaded for recipe in menus[layer.name]))
        shape = task.shapes.get(layer.inputs[0]) if layer.sites else None
        if shape is None or len(recipes) == 1:
            in_place = recipes[1:] and _time_in_place(layer, recipes, encoder, task, threads)
            timings[layer.name] = in_place or Timing({FLOAT: 0.0})
            continue
        if (key := (layer.shape, layer.order, layer.window, len(layer.sites), shape, *recipes)) not in known:
            known[key] = _time_layer(layer, recipes, shape, encoder, threads, per_byte)
        timings[layer.name] = known[key]
    return timings


def find_links(prepared: Prepared, timings: Mapping[str, Timing]) -> tuple[Link, ...]:
    """Pairs of convolutions with only pools, sums and Relus between them."""
    editor = Editor(prepared.proto, prepared.scratch)
    convs = [layer for layer in prepared.layers if layer.kind == "conv"]
    ends, links = {layer.sites[0].end: layer for layer in convs}, []
    for layer in convs:
        near = [editor.values[layer.inputs[0]]]
        for _ in range(4):
            for before in dict.fromkeys(ends[value.name] for value in near if value.name in ends):
                links.append(Link(before.name, layer.name, timings[layer.name].conversion / 2))
            nodes = [value.producer() for value in near if value.name not in ends]
            passing = [node for node in nodes if node and is_op(node, "Relu", "Add", "MaxPool", "Concat")]
            near = [value for node in passing for value in node.inputs if value is not None]
    return tuple(links)
