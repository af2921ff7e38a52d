"""Each recipe's time, by the cost model: counted from shapes, so that no two runs differ."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bitwright.backends import Node
from bitwright.backends.cost_model import Processor, Work, total
from bitwright.backends.measured import processor_of
from bitwright.graph.analysis.weighted import multiplies
from bitwright.graph.editor import Editor, Value, is_op, name_of
from bitwright.graph.passes.noise import freeze
from bitwright.model.drivers.base import Loop
from bitwright.model.scenario import Scenario
from bitwright.recipes.catalog import FLOAT, Recipe
from bitwright.recipes.costs import Link
from bitwright.recipes.kernels.attention import product_work
from bitwright.recipes.rewrite import Encode, rewrite
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.targets import Target
from bitwright.records import Layer, Settings

_CACHE_BYTES = 32 << 20  # a common size for the last level of a processor's cache
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape")
# From a word in an operator's name to its kind of work. Any other makes one pass over its values.
_KINDS = {
    "Softmax": "softmax",
    "Norm": "norm",
    "Transpose": "move",
    "Gelu": "exp",
    "Erf": "exp",
    "Tanh": "exp",
    "Sigmoid": "exp",
}
_BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool", "Concat")
_MOST_BETWEEN = 3  # such operators in a row


def node_work(node: Node) -> Work:
    """Count a node's work. A product counts only if it is of two activations: the others are layers."""
    if multiplies(node.op):
        is_batched = "MatMul" in node.op and len(node.inputs) == 2 and len(node.inputs[1]) > 2
        if not is_batched:
            return {}
        left, right = node.inputs
        return {"batched product": node.values * left[-1], "byte": 4 * math.prod(right), "call": 1}
    kind = next((kind for word, kind in _KINDS.items() if word in node.op), "pass")
    return {kind: 0 if node.op in _VIEWS else node.values, "call": 1}


class _Runs(NamedTuple):
    """A layer's runs on inputs of one size."""

    times: int
    positions: float
    """The rows of input in each."""
    input_values: float


@dataclass(frozen=True, eq=False)
class Latency:
    smoothed: Smoothed
    scenario: Scenario
    nodes: Sequence[Node]
    """What the back end runs for the float model's teacher-forced pass."""
    nodes_in_loops: Sequence[Sequence[Node]]
    """And in one step of each of the scenario's loops."""
    processor: Processor
    threads: int

    @property
    def _layers(self) -> Sequence[Layer]:
        return self.smoothed.prepared.layers

    @cached_property
    def _readers(self) -> Counter[str]:
        return Counter(layer.source for layer in self._layers)

    @cached_property
    def _fits_in_cache(self) -> bool:
        weights = sum(layer.size for layer in self._layers if layer.kind != "table")
        return 4 * weights < _CACHE_BYTES

    def _seconds(self, work: Work) -> float:
        if self._fits_in_cache:
            work = {**work, "byte": 0}
        return self.processor.seconds(work, self.threads)

    def _values(self, *names: str) -> int:
        return sum(math.prod(self.scenario.shapes.get(name, (0,))) for name in names)

    def _loop_of(self, layer: Layer) -> Loop | None:
        for loop in self.scenario.loops:
            if layer.repeats and layer.graph == loop.role.name:
                return loop
        return None

    def _positions(self, layer: Layer) -> float:
        """The rows of input that a layer gets in the teacher-forced pass."""
        if layer.kind == "constant":  # its input was not seen, so go by what operators of its kind gave
            made = [node.values for node in self.nodes if node.op == layer.op and multiplies(node.op)]
            return max(sum(made) / len(made) / layer.columns, 1) if made else 0
        if layer.kind == "table":
            return self._values(*(site.input for site in layer.lookups))
        if layer.window:
            return self._values(layer.sites[0].end) / layer.columns
        return self._values(*layer.inputs) / layer.rows

    def _runs(self, layer: Layer) -> list[_Runs]:
        """How a layer runs in one call: once on all of its input, or at each step of a loop, or both."""
        once = _Runs(1, self._positions(layer), self._values(*layer.inputs))
        loop = self._loop_of(layer)
        if loop is None:
            return [once]
        steps = _Runs(loop.steps, loop.rows, loop.rows * layer.rows if layer.sites else 0)
        return [once, steps] if loop.prompt_tokens else [steps]

    def _input_seconds(self, layer: Layer, recipe: Recipe) -> float:
        """The time to bring a layer's input into the form that its kernel reads."""
        seconds = 0.0
        for runs in self._runs(layer):
            work = recipe.kernel.input_work(layer, self.smoothed, runs.input_values)
            seconds += runs.times * self._seconds(work)
        return seconds

    def seconds(self, layer: Layer, recipe: Recipe) -> float:
        """A layer's time in one call, with its share of the work on an input that others read too."""
        if layer.product:
            return self._seconds(product_work(layer.product, self.scenario.shapes, recipe.integer))
        own = 0.0
        for runs in self._runs(layer):
            own += runs.times * self._seconds(recipe.kernel.work(layer, recipe.storage, runs.positions))
        return own + self._input_seconds(layer, recipe) / self._readers[layer.source]

    def _fewest_positions(self, layer: Layer) -> float:
        """Those of a step, if the layer runs in a loop."""
        return self._runs(layer)[-1].positions

    def spared_seconds(self) -> float:
        """What the user's own model spends on rows that no output needs."""
        all_rows = max(
            (self._fewest_positions(layer) for layer in self._layers if layer.kind == "matmul"), default=0
        )
        spared = 0.0
        for layer in self._layers:
            if layer.weight in self.smoothed.prepared.spared:
                on_all_rows = self._seconds(FLOAT.kernel.work(layer, FLOAT.storage, all_rows))
                spared += on_all_rows - self.seconds(layer, FLOAT)
        return spared

    def other_seconds(self) -> float:
        """The time outside the layers."""
        work = dict(total(map(node_work, self.nodes)))
        # A float product's bias is a node of its own, and is priced with the layer. So is attention.
        biased = [layer for layer in self._layers if layer.kind == "matmul" and layer.sites[0].bias]
        biases = sum(self._fewest_positions(layer) * layer.columns for layer in biased)
        work["pass"] = max(work.get("pass", 0) - biases, 0)
        attention = sum(self.seconds(layer, FLOAT) for layer in self._layers if layer.product)

        seconds = max(self._seconds(work) - attention, 0)
        for loop, nodes in zip(self.scenario.loops, self.nodes_in_loops, strict=True):
            seconds += loop.steps * sum(self._seconds(node_work(node)) for node in nodes)
        return seconds

    def links(self, offers: Mapping[str, Sequence[Recipe]]) -> Iterator[Link]:
        """The pairs of layers that pay for having different kernels."""
        last_reader: dict[str, Layer] = {}
        for layer in self._layers:
            by_kernel = {recipe.kernel: recipe for recipe in offers[layer.name]}
            for kernel in by_kernel:
                for partner in kernel.partners(layer, self.smoothed):
                    yield Link(layer.name, partner.name, math.inf)
            if layer.kind == "matmul" and layer.source in last_reader:  # their input would be quantized twice
                again = max(self._input_seconds(layer, recipe) for recipe in by_kernel.values())
                yield Link(last_reader[layer.source].name, layer.name, again / 2)
            last_reader[layer.source] = layer

        for before, layer in self._neighbouring_convolutions():
            values = self._values(layer.inputs[0])
            conversion = self._seconds({"quantize": values, "move": values, "call": 2})
            yield Link(before.name, layer.name, conversion)

    def _neighbouring_convolutions(self) -> Iterator[tuple[Layer, Layer]]:
        """Pairs with only pools, sums and Relus between them."""
        prepared = self.smoothed.prepared
        for graph in prepared.graphs:
            editor = Editor(graph.proto, prepared.scratch)
            convs = [layer for layer in prepared.layers_of(graph) if layer.kind == "conv"]
            by_output = {layer.sites[0].end: layer for layer in convs}
            for layer in convs:
                for before in _feeding(editor.values[layer.inputs[0]], by_output):
                    yield before, layer


def _feeding(value: Value, by_output: Mapping[str, Layer]) -> Iterator[Layer]:
    """The convolutions whose outputs reach a value through a few pools, sums and Relus."""
    frontier = [value]
    for _ in range(_MOST_BETWEEN + 1):
        for name in dict.fromkeys(map(name_of, frontier)):
            if name in by_output:
                yield by_output[name]
        makers = [each.producer() for each in frontier if each.name not in by_output]
        frontier = []
        for node in makers:
            if node and is_op(node, *_BETWEEN_CONVOLUTIONS):
                frontier += [each for each in node.inputs if each is not None]


def estimate_latency(
    encode: Encode, smoothed: Smoothed, target: Target, scenario: Scenario, settings: Settings
) -> Latency:
    """List the nodes that the back end runs for the float model, and price them by its cost model."""
    prepared = smoothed.prepared
    scratch = prepared.scratch
    backend = target.backend
    all_feeds = prepared.record_feeds(scenario.call.traced or scenario.call.inputs)
    nodes = []
    for graph, feeds in zip(prepared.graphs, all_feeds, strict=True):
        in_float = rewrite(graph.proto, {}, encode, smoothed, target)
        nodes += backend.profile(freeze(in_float, scratch), feeds, scratch)

    originals = {graph.role: graph.original for graph in prepared.graphs}
    in_loops = [backend.profile(originals[loop.role], loop.feeds, scratch) for loop in scenario.loops]
    return Latency(smoothed, scenario, nodes, in_loops, processor_of(backend, settings), settings.threads)
