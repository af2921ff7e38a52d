"""Which kernels ONNX Runtime really runs, read from the graph that it holds after optimizing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from bitwright.backends.base import Mode, RunError
from bitwright.backends.onnx_runtime.session import OrtSession, session_options
from bitwright.backends.onnx_runtime.versions import NBITS_INT8_COMPUTE
from bitwright.graph import parts, serialized, walk
from bitwright.graph.analysis.weight_readers import LOOKUPS, WeightReader, multiplies
from bitwright.graph.analysis.weighted import Weighted
from bitwright.graph.editor import attribute
from bitwright.support.scratch import Scratch

_TAG = re.compile(r"<[nt]\d+>")
_INTEGER = re.compile(r"QLinear|Integer|DynamicQuantize(MatMul|LSTM)|^Q(Gemm|Attention|Ordered)")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
_LAYOUT = ("Transpose", "Reshape", "ReorderInput", "ReorderOutput")
# How far after a layer its fused kernel's tags are sought. Set by hand.
_MOST_HOPS = 16


@dataclass(frozen=True, order=True)
class Kernel:
    """One kind of node in the optimized graph."""

    op: str
    domain: str
    compute: str
    """`integer`, `float` (for products only), `lookup`, `conversion` or `other`."""


def _kernel(node: ir.Node) -> Kernel:
    return Kernel(node.op_type, node.domain or "ai.onnx", _compute(node))


def _compute(node: ir.Node) -> str:
    op = node.op_type
    if _INTEGER.search(op):
        return "integer"
    if op == "MatMulNBits" and attribute(node, "accuracy_level", 0) == NBITS_INT8_COMPUTE:
        return "integer"
    if multiplies(op):
        return "float"
    if op in LOOKUPS:
        return "lookup"
    if op in _CONVERSIONS:
        return "conversion"
    return "other"


def _optimized(model: ir.Model, scratch: Scratch) -> ir.Graph:
    """The graph, without its weights, that the runtime makes of a model on this processor by default."""
    path = scratch.new_path(".onnx")
    options = session_options(Mode.BRIEF, threads=1)
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{path.name}.data"
    )
    try:
        OrtSession.of(serialized.serialize(model), scratch, options)
        return serialized.view(onnx.load(path, load_external_data=False)).graph
    except serialized.UnreadableError as error:
        raise RunError("The model's graph is malformed. Check it with onnx.checker.") from error


class Kernels:
    """The kernels of one model, and which of them computes each of its layers.

    Attributes:
        totals: How many nodes of the optimized graph each kernel runs.
    """

    def __init__(self, model: onnx.ModelProto, scratch: Scratch) -> None:
        """Let the runtime optimize a model whose large tensors are in `scratch`.

        Raises:
            RunError: If the runtime cannot load it.
        """
        tagged = serialized.editable(model)
        self._tagged_nodes = {_identity(node): node for node in walk.nodes_below(tagged.graph)}
        self._tags = parts.tag_names(tagged.graph)

        self.totals: Counter[Kernel] = Counter()
        self._by_tag: dict[str, list[Kernel]] = defaultdict(list)
        for node in walk.nodes_below(_optimized(tagged, scratch)):
            kernel = _kernel(node)
            self.totals[kernel] += 1
            weights = [value for value in walk.present(node.inputs) if value.is_initializer()]
            names = [*_own_names(node), *walk.names(weights)]
            for tag in _TAG.findall(" ".join(names)):
                self._by_tag[tag].append(kernel)

    def of(self, layer: WeightReader | Weighted) -> Kernel | None:
        """Return the kernel that computes a layer of the model, or None if no trace of the layer is left."""
        if isinstance(layer, Weighted):
            layer = layer.layer
        for tag in self._traces(layer):
            for kernel in self._by_tag.get(tag, ()):
                if _could_compute(kernel, layer.node.op_type):
                    return kernel
        return None

    def _traces(self, layer: WeightReader) -> Iterator[str]:
        """Tags that the layer's kernel may bear, the surest first. A fused one may bear only later ones."""
        node = self._tagged_nodes[_identity(layer.node)]
        yield from _own_names(node)
        yield from (self._tags[name] for name, tensor in layer.tensors.items() if tensor is layer.main)
        for _ in range(_MOST_HOPS):
            readers = _readers_of_values(node)
            if any(multiplies(reader.op_type) for reader in readers):
                return
            for reader in readers:
                yield from _own_names(reader)
            if len(readers) != 1:  # past a fork, a kernel may be another layer's
                return
            node = readers[0]


def _identity(node: ir.Node) -> tuple[str, ...]:
    """What a node has in common with the same node in another copy of its model."""
    return tuple(walk.names(node.outputs))


def _own_names(node: ir.Node) -> list[str]:
    return [node.name or "", *walk.names(node.outputs)]


def _readers_of_values(node: ir.Node) -> list[ir.Node]:
    """The nodes that read more of its results than their shapes, each as often as it does."""
    readers: list[ir.Node] = []
    for value in node.outputs:
        readers += [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return readers


def _could_compute(kernel: Kernel, op: str) -> bool:
    if multiplies(op):
        return multiplies(kernel.op)
    if op in LOOKUPS:
        return kernel.op in LOOKUPS
    return kernel.op == op or kernel.op not in (*_CONVERSIONS, *_LAYOUT)
