"""Each recipe's time, by the cost model: counted from shapes, so that no two runs differ."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bitwright.backends.cost_model import Processor, Work, total
from bitwright.backends.timing import Node
from bitwright.graph.analysis.weighted import multiplies
from bitwright.graph.editor import Editor, is_op
from bitwright.recipes.catalog import FLOAT, Recipe
from bitwright.recipes.costs import Link
from bitwright.recipes.kernels.attention import product_work
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer

_CACHE_BYTES = 32 << 20  # a common size for the last level of a processor's cache
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape")
_KINDS = {"Softmax": "softmax", "Norm": "norm", "Transpose": "move"} | dict.fromkeys(
    ("Gelu", "Erf", "Tanh", "Sigmoid"), "exp"
)


def node_work(node: Node) -> Work:
    """A product counts only if it is of two activations: the others are layers."""
    if multiplies(node.op):
        batched = "MatMul" in node.op and len(node.inputs) == 2 and len(node.inputs[1]) > 2
        if not batched:
            return {}
        return {
            "batched product": node.values * node.inputs[0][-1],
            "byte": 4 * math.prod(node.inputs[1]),
            "call": 1,
        }
    kind = next((kind for word, kind in _KINDS.items() if word in node.op), "pass")
    return {kind: 0 if node.op in _VIEWS else node.values, "call": 1}


@dataclass(frozen=True, eq=False)
class Latency:
    smoothed: Smoothed
    shapes: Mapping[str, tuple[int, ...]]
    """Of the layers' inputs and outputs."""
    nodes: Sequence[Node]
    """What the runtime runs for the float model."""
    processor: Processor
    threads: int
    steps: int = 1
    """Of a decoder that follows an encoder: each runs the nodes of `step`, for one token of each sample."""
    step: Sequence[Node] = ()
    batch_size: int = 1

    @cached_property
    def _readers(self) -> Counter[str]:
        return Counter(layer.source for layer in self.smoothed.prepared.layers)

    @cached_property
    def _in_cache(self) -> bool:
        return (
            4 * sum(layer.size for layer in self.smoothed.prepared.layers if layer.kind != "table")
            < _CACHE_BYTES
        )

    def _seconds(self, work: Work) -> float:
        return self.processor.seconds({**work, "byte": 0} if self._in_cache else work, self.threads)

    def _values(self, *names: str) -> int:
        return sum(math.prod(self.shapes.get(name, (0,))) for name in names)

    def _positions(self, layer: Layer) -> float:
        if layer.repeats:
            return self.batch_size
        if layer.kind == "constant":  # its input was not seen, so go by what operators of its kind gave
            made = [node.values for node in self.nodes if node.op == layer.op and multiplies(node.op)]
            return max(sum(made) / max(len(made), 1) / layer.columns, 1) if made else 0
        if layer.kind == "table":
            return self._values(*(site.input for site in layer.lookups))
        return (
            self._values(layer.sites[0].end) / layer.columns
            if layer.window
            else self._values(*layer.inputs) / layer.rows
        )

    def _input_seconds(self, layer: Layer, recipe: Recipe) -> float:
        values = (
            self.batch_size * layer.rows * bool(layer.sites) if layer.repeats else self._values(*layer.inputs)
        )
        return self._runs(layer) * self._seconds(recipe.kernel.input_work(layer, self.smoothed, values))

    def _runs(self, layer: Layer) -> int:
        return self.steps if layer.repeats else 1

    def seconds(self, layer: Layer, recipe: Recipe) -> float:
        if layer.product:
            return self._seconds(product_work(layer.product, self.shapes, recipe.integer))
        own = self._runs(layer) * self._seconds(
            recipe.kernel.work(layer, recipe.storage, self._positions(layer))
        )
        return own + self._input_seconds(layer, recipe) / self._readers[layer.source]

    def spared_seconds(self) -> float:
        """What the user's own model spends on rows that no output needs."""
        prepared = self.smoothed.prepared
        rows = max((self._positions(x) for x in prepared.layers if x.kind == "matmul"), default=0)
        spared = (layer for layer in prepared.layers if layer.weight in prepared.spared)
        return sum(
            self._seconds(FLOAT.kernel.work(x, FLOAT.storage, rows)) - self.seconds(x, FLOAT) for x in spared
        )

    def other_seconds(self) -> float:
        """Outside the layers. A float product's bias is a node of its own, and is priced with the layer."""
        layers = [
            layer for layer in self.smoothed.prepared.layers if layer.kind == "matmul" and layer.sites[0].bias
        ]
        biases = sum(self._positions(layer) * layer.columns for layer in layers)
        work = total(map(node_work, self.nodes))
        priced = sum(self.seconds(layer, FLOAT) for layer in self.smoothed.prepared.layers if layer.product)
        once = max(self._seconds({**work, "pass": max(work.get("pass", 0) - biases, 0)}) - priced, 0)
        return once + self.steps * sum(self._seconds(node_work(node)) for node in self.step)

    def links(self, menus: Mapping[str, Sequence[Recipe]]) -> Iterator[Link]:
        """Layers that pay for having different kernels."""
        prepared, last = self.smoothed.prepared, dict[str, Layer]()
        for layer in prepared.layers:
            kernels = {recipe.kernel: recipe for recipe in menus[layer.name]}
            for other in (other for kernel in kernels for other in kernel.partners(layer, self.smoothed)):
                yield Link(layer.name, other.name, math.inf)
            if layer.kind == "matmul" and layer.source in last:  # their input would be quantized twice
                twice = max(self._input_seconds(layer, recipe) for recipe in kernels.values())
                yield Link(last[layer.source].name, layer.name, twice / 2)
            last[layer.source] = layer
        for before, layer in self._neighbouring_convolutions():
            values = self._values(layer.inputs[0])
            yield Link(
                before.name, layer.name, self._seconds({"quantize": values, "move": values, "call": 2})
            )

    def _neighbouring_convolutions(self) -> Iterator[tuple[Layer, Layer]]:
        """Pairs with only pools, sums and Relus between them."""
        prepared = self.smoothed.prepared
        editor, convs = (
            Editor(prepared.proto, prepared.scratch),
            [x for x in prepared.layers if x.kind == "conv"],
        )
        ends = {layer.sites[0].end: layer for layer in convs}
        for layer in convs:
            near = [editor.values[layer.inputs[0]]]
            for _ in range(4):
                yield from (
                    (ends[name], layer) for name in dict.fromkeys(x.name for x in near) if name in ends
                )
                nodes = [value.producer() for value in near if value.name not in ends]
                passing = [node for node in nodes if node and is_op(node, "Relu", "Add", "MaxPool", "Concat")]
                near = [value for node in passing for value in node.inputs if value is not None]
