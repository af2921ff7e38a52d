"""Times models, and each kernel once for each distinct shape.

A file outlives the machine that made it. Where integer kernels are merely level with float ones, as on
processors without dot-product instructions, the search still counts them as about twice as fast, which is
what they are on most. Every speed that is reported as measured is free of that credit.
"""

import json
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from bitwright.analysis.survey import Shapes
from bitwright.graph.editor import Editor, is_op
from bitwright.recipes.context import Context
from bitwright.recipes.plan import FLOAT, INTEGER_KERNELS, Recipe
from bitwright.recipes.rewrite import rewrite
from bitwright.records.batch import Tensors
from bitwright.records.findings import Link
from bitwright.records.layer import Layer
from bitwright.records.progress import Progress, track
from bitwright.runtime.session import RunError, Session, options
from bitwright.weights.blocks import BLOCK

_RUNS = 9
_CACHE_BYTES = 32 << 20
_CREDITED = 0.45
_LEVEL, _JITTER = 1.6, 25e-6
# Each of these does the static kernel's work and more, whatever a noisy clock says.
_AT_LEAST = {"static": 1.0, "dynamic": 1.06, "token": 1.15}
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput")


def race(
    sessions: Sequence[Callable[[Tensors], object]], inputs: Tensors, seconds: float = 3.0
) -> list[float]:
    """Each model's median time, from runs taken in turn so that a busy moment hits all alike."""
    times: list[list[float]] = []
    begun = time.perf_counter()
    while len(times) < 6 or (len(times) < 200 and time.perf_counter() - begun < seconds):
        times.append([])
        for session in sessions:
            start = time.perf_counter()
            session(inputs)
            times[-1].append(time.perf_counter() - start)
    return [float(median) for median in np.median(times[1:], axis=0)]


@dataclass(frozen=True)
class Timing:
    seconds: Mapping[Recipe, float]
    conversion: float = 0.0
    """Entering and leaving a run of integer convolutions."""

    def _alike(self, recipe: Recipe) -> Recipe:
        return (
            FLOAT if not recipe.integer else recipe if recipe.kernel == "nbits" else Recipe(8, recipe.kernel)
        )

    def measured(self, recipe: Recipe) -> float | None:
        """None if the runtime cannot run it. Narrow weights unfold at load, so only the kernel counts."""
        return self.seconds.get(self._alike(recipe))

    def planned(self, recipe: Recipe) -> float:
        seconds, plain, static = (
            self.seconds[self._alike(recipe)],
            self.seconds[FLOAT],
            self.seconds.get(Recipe(8, "static")),
        )
        if static is None or not recipe.integer:
            return seconds
        usual = min(static, _CREDITED * plain) if static <= _LEVEL * plain + _JITTER else static
        if recipe.kernel not in INTEGER_KERNELS:
            return seconds if seconds < static else max(seconds, 1.25 * usual)
        return float(
            usual * np.clip(seconds / static, _AT_LEAST[recipe.kernel], 1.5 * _AT_LEAST[recipe.kernel] - 0.3)
        )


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


def _profile(sessions: Sequence[Session], inputs: Tensors) -> list[dict[tuple[str, str], float]]:
    """For each model, its nodes' best times by name and operator, from the runtime's own profiler."""
    for _ in range(_RUNS):
        for session in sessions:
            session(inputs)
    found = []
    for session in sessions:
        runs = defaultdict(list)
        for event in json.loads(Path(session.inner.end_profiling()).read_bytes(), strict=False):
            if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                runs[event["name"], event["args"]["op_name"]].append(event["dur"] * 1e-6)
        found.append({node: max(min(times), 5e-7) for node, times in runs.items()})
    return found


def _seconds_per_byte(layers: Sequence[Layer]) -> float:
    """How long weights take to arrive from memory, in a model too large for the processor's cache."""
    nbytes = 4 * sum(layer.size for layer in layers if layer.sites)
    if nbytes < _CACHE_BYTES:
        return 0.0
    weights = np.ones(min(nbytes, 4 * _CACHE_BYTES) // 4, np.float32)
    return min(timeit.repeat(weights.max, number=1, repeat=3)) / weights.nbytes


def _bytes_read(layer: Layer, recipe: Recipe) -> float:
    if recipe.kernel == "nbits":
        return layer.size * (recipe.bits / 8 + 4 / BLOCK)
    return layer.size * (1 if recipe.integer else 4)


def _time_layer(
    layer: Layer, recipes: Sequence[Recipe], shape: tuple[int, ...], context: Context, per_byte: float
) -> Timing:
    """Run alone, a layer finds its weights in the cache. In the model, it must at least wait for them."""
    store, sessions = context.prepared.store, {}
    model = _alone(layer, context.prepared.proto, len(shape))
    for recipe in recipes:
        chosen = options(context.settings.threads)
        chosen.enable_profiling, chosen.profile_file_prefix = True, str(store.new_path(""))
        written = rewrite(model, {layer.name: recipe}, context)
        try:
            sessions[recipe] = Session.of(_renamed(written), store, chosen=chosen)
        except RunError:
            continue
    inputs = {"0": np.random.default_rng(0).standard_normal(shape, np.float32)}
    seconds, conversion = {}, 0.0
    for recipe, nodes in zip(sessions, _profile(list(sessions.values()), inputs), strict=True):
        around = sum(t for (_, op), t in nodes.items() if op in _CONVERSIONS and layer.kind == "conv")
        waiting = per_byte * _bytes_read(layer, recipe)
        seconds[recipe] = max(sum(nodes.values()) - around, waiting, 5e-7) * len(layer.sites)
        conversion = max(conversion, around)
    return Timing(seconds, conversion)


def _renamed(model: onnx.ModelProto) -> onnx.ModelProto:
    """Numbers for names, the input first: the profiler writes names into its JSON unescaped."""
    graph, numbers = model.graph, dict[str, str]()
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = numbers.setdefault(value.name, str(len(numbers)))
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        for names in (node.input, node.output):
            names[:] = [name and numbers.setdefault(name, str(len(numbers))) for name in names]
    return model


def time_layers(
    context: Context, menus: Mapping[str, Sequence[Recipe]], shapes: Shapes, progress: Progress
) -> dict[str, Timing]:
    timings: dict[str, Timing] = {}
    known: dict[object, Timing] = {}
    per_byte = _seconds_per_byte(context.prepared.layers) / context.settings.threads
    for layer in track(context.prepared.layers, "time kernels", progress):
        kernels = [
            r for r in menus[layer.name] if r == FLOAT or r.kernel == "nbits" or (r.bits == 8 and r.integer)
        ]
        shape = shapes.get(layer.inputs[0]) if layer.sites else None
        if shape is None or len(kernels) == 1:
            timings[layer.name] = Timing({FLOAT: 0.0})
            continue
        key = (layer.shape, layer.order, layer.window, len(layer.sites), shape, *kernels)
        if key not in known:
            shape = tuple(max(length, 1) for length in shape)
            known[key] = _time_layer(layer, kernels, shape, context, per_byte)
        timings[layer.name] = known[key]
    return timings


def find_links(context: Context, timings: Mapping[str, Timing]) -> tuple[Link, ...]:
    """Pairs of convolutions with only pools, sums and Relus between them."""
    editor = Editor(context.prepared.proto, context.prepared.store)
    convs = [layer for layer in context.prepared.layers if layer.kind == "conv"]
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
