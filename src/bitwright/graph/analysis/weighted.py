"""Finds the operators that read weights, however those are stored: packed, scaled or as they are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from bitwright.graph import protos
from bitwright.graph.tensors import tensor_bytes

_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU", "RNN", "Einsum")
LOOKUPS = ("Gather", "GatherBlockQuantized", "EmbedLayerNormalization", "QEmbedLayerNormalization")
_LEAST = {"product": 32, "lookup": 1024, "matrix": 2048, "vector": 16384}


def multiplies(op: str) -> bool:
    return any(word in op for word in _PRODUCTS)


def type_name(tensor: onnx.TensorProto) -> str:
    name = ir.DataType(tensor.data_type).name.lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


@dataclass(frozen=True, eq=False)
class Weighted:
    node: onnx.NodeProto
    operands: tuple[str, ...]
    """The node's constant inputs."""
    tensors: dict[str, onnx.TensorProto]
    """The stored tensors that those are computed from."""
    rounded: bool = False
    """The file holds float weights, and quantizes them itself."""

    @property
    def main(self) -> onnx.TensorProto:
        """The tensor with the most values: the weights or their codes, rather than scales or a bias."""
        return max(self.tensors.values(), key=lambda tensor: (math.prod(tensor.dims), -tensor_bytes(tensor)))

    @property
    def quantized(self) -> bool:
        kind = self.main.data_type
        return self.rounded or ir.DataType(kind).bitwidth <= 8


def _flow(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in protos.in_flow_order(graph):
        yield node
        for inner in protos.subgraphs(node):
            yield from _flow(inner)


def _large(found: Weighted) -> bool:
    dims, op = found.main.dims, found.node.op_type
    size = math.prod(dims)
    if found.main.data_type in (onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING):
        return False
    shape = "matrix" if size > max(dims, default=0) else "vector"
    return size >= _LEAST["product" if multiplies(op) else "lookup" if op in LOOKUPS else shape]


def find_weighted(model: onnx.ModelProto) -> list[Weighted]:
    sources = {t.name: {t.name: t} for graph in protos.all_graphs(model) for t in graph.initializer}
    rounded: set[str] = set()
    found = []
    for node in _flow(model.graph):
        fixed = tuple(name for name in node.input if name in sources)
        tensors = {key: tensor for name in fixed for key, tensor in sources[name].items()}
        if node.op_type == "Constant":
            tensors = {name: a.t for name in node.output for a in node.attribute if a.HasField("t")}
        if all(name in sources for name in protos.reads(node)):
            sources |= dict.fromkeys(node.output, tensors)
            if node.op_type == "QuantizeLinear" or rounded.intersection(fixed):
                rounded.update(node.output)
        elif tensors:
            found.append(Weighted(node, fixed, tensors, bool(rounded.intersection(fixed))))
    return list(filter(_large, found))


def join_tables(found: list[Weighted]) -> list[Weighted]:
    """A quantized table is read in several lookups by one index: of its codes' planes, and of its scales."""
    joined: dict[object, Weighted] = {}
    for entry in found:
        key = tuple(entry.node.input[1:]) if entry.node.op_type == "Gather" else id(entry)
        if key in joined and (entry.quantized or joined[key].quantized):
            joined[key] = replace(joined[key], tensors=joined[key].tensors | entry.tensors)
        else:
            joined[id(entry) if key in joined else key] = entry
    return list(joined.values())
