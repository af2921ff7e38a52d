"""Which kernels ONNX Runtime really runs, read from the graph that it holds after optimizing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from bitwright.backends.base import Mode
from bitwright.backends.onnx_runtime.session import OrtSession, session_options
from bitwright.backends.onnx_runtime.versions import NBITS_INT8_COMPUTE
from bitwright.graph import protos
from bitwright.graph.analysis.weighted import LOOKUPS, Weighted, multiplies
from bitwright.support.scratch import Scratch

_TAG = re.compile(r"<[nt]\d+>")
_INTEGER = re.compile(r"QLinear|Integer|DynamicQuantize(MatMul|LSTM)|^Q(Gemm|Attention|Ordered)")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
_LAYOUT = ("Transpose", "Reshape", "ReorderInput", "ReorderOutput")
_MOST_HOPS = 16


@dataclass(frozen=True, order=True)
class Kernel:
    op: str
    domain: str
    compute: str
    """`integer`, `float` (for products only), `lookup`, `conversion` or `other`."""


def _kernel(node: onnx.NodeProto) -> Kernel:
    op = node.op_type
    level = next((attr.i for attr in node.attribute if attr.name == "accuracy_level"), 0)
    if _INTEGER.search(op) or (op == "MatMulNBits" and level == NBITS_INT8_COMPUTE):
        compute = "integer"
    elif multiplies(op):
        compute = "float"
    else:
        compute = "lookup" if op in LOOKUPS else "conversion" if op in _CONVERSIONS else "other"
    return Kernel(op, node.domain or "ai.onnx", compute)


def optimized(model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
    """The graph, without its weights, that the runtime makes of a model on this processor by default."""
    path, chosen = scratch.new_path(".onnx"), session_options(Mode.BRIEF, threads=1)
    chosen.optimized_model_filepath = str(path)
    chosen.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{path.name}.data"
    )
    OrtSession.of(model, scratch, chosen)
    return onnx.load(path, load_external_data=False)


class Kernels:
    """Raises RunError if the runtime cannot load the model."""

    def __init__(self, model: onnx.ModelProto, scratch: Scratch) -> None:
        tagged, self._tags = protos.tagged(model)
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._names: dict[tuple[str, ...], str] = {}
        for number, node in enumerate(protos.nodes_below(model.graph.node)):
            self._names[tuple(node.output)] = f"<n{number}>"
            for name in node.input:
                self._readers[name].append(node)
        final = optimized(tagged, scratch)
        weights = {tensor.name for graph in protos.all_graphs(final) for tensor in graph.initializer}
        nodes = list(protos.nodes_below(final.graph.node))
        self.totals = Counter(map(_kernel, nodes))
        self._heirs: dict[str, list[Kernel]] = defaultdict(list)
        for node in nodes:
            names = (node.name, *node.output, *weights.intersection(node.input))
            for tag in _TAG.findall(" ".join(names)):
                self._heirs[tag].append(_kernel(node))

    def _traces(self, layer: Weighted) -> Iterator[str]:
        """Tags that the layer's kernel may bear, the surest first. A fused one may bear only later ones."""
        yield self._names[tuple(layer.node.output)]
        yield from (self._tags[name] for name in layer.node.output)
        yield from (self._tags[name] for name in layer.tensors if layer.tensors[name] is layer.main)
        near = [layer.node]
        for _ in range(_MOST_HOPS):
            if len(near) != 1:  # past a fork, a kernel may be another layer's
                return
            readers = [node for name in near[0].output if name for node in self._readers[name]]
            near = [node for node in readers if node.op_type != "Shape"]
            if any(multiplies(node.op_type) for node in near):
                return
            for node in near:
                yield self._names[tuple(node.output)]
                yield from (self._tags[name] for name in node.output)

    def of(self, layer: Weighted) -> Kernel | None:
        """None if no trace of the layer is left."""
        op = layer.node.op_type
        for tag in self._traces(layer):
            for kernel in self._heirs.get(tag, ()):
                if multiplies(op) or op in LOOKUPS:
                    if multiplies(kernel.op) if multiplies(op) else kernel.op in LOOKUPS:
                        return kernel
                elif kernel.op == op or kernel.op not in (*_CONVERSIONS, *_LAYOUT):
                    return kernel
        return None
