"""Finds the operators that read weights, however those are stored: packed, scaled or as they are."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, name_of

LOOKUPS = ("Gather", "GatherBlockQuantized", "EmbedLayerNormalization", "QEmbedLayerNormalization")
"""The operators that read rows of a table."""
_PRODUCT_WORDS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU", "RNN", "Einsum")
_NOT_WEIGHTS = (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING)
# The fewest values that count as a layer, by what reads them. These follow the limits of `layers.py`.
_LEAST_IN_PRODUCT = 32
_LEAST_IN_LOOKUP = 1024
_LEAST_IN_MATRIX = 2048
_LEAST_IN_VECTOR = 16384

_Tensors = dict[str, ir.TensorProtocol]


def multiplies(op: str) -> bool:
    """Tell whether an operator of any domain is some kind of product, such as MatMul or QLinearConv."""
    return any(word in op for word in _PRODUCT_WORDS)


def type_name(dtype: ir.DataType) -> str:
    """Return a type's name as NumPy has it, such as `float32` or `int8`."""
    name = dtype.name.lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


@dataclass(frozen=True, eq=False)
class WeightReader:
    """An operator that reads an activation and weights, as a file of any tool's has it."""

    node: ir.Node
    operands: tuple[str, ...]
    """The names of the node's constant inputs."""
    tensors: _Tensors
    """The stored tensors that those are computed from, by name."""
    rounded: bool = False
    """Whether the file holds float weights, and quantizes them itself."""

    @property
    def main(self) -> ir.TensorProtocol:
        """The tensor with the most values: the weights or their codes, rather than scales or a bias."""
        return max(self.tensors.values(), key=lambda tensor: (tensor.size, -tensor.nbytes))

    @property
    def quantized(self) -> bool:
        """Whether its weights have 8 bits or fewer."""
        return self.rounded or self.main.dtype.bitwidth <= 8


def find_weight_readers(graph: ir.Graph) -> list[WeightReader]:
    """Find each node, at any depth, that reads a large constant and is not constant itself."""
    sources: dict[Value, _Tensors] = {}  # for each constant, the stored tensors that it is computed from
    for inner in (graph, *graph.subgraphs()):
        for name, value in inner.initializers.items():
            if value.const_value is not None:
                sources[value] = {name: value.const_value}

    rounded: set[Value] = set()
    readers = []
    for node in _in_flow_order(graph):
        constants = [value for value in walk.present(node.inputs) if value in sources]
        tensors = _own_tensors(node)
        for constant in constants:
            tensors |= sources[constant]
        reads_rounded = not rounded.isdisjoint(constants)

        if all(value in sources for value in walk.reads_from_outside(node)):
            sources |= dict.fromkeys(node.outputs, tensors)
            if node.op_type == "QuantizeLinear" or reads_rounded:
                rounded.update(node.outputs)
        elif tensors:
            readers.append(WeightReader(node, tuple(walk.names(constants)), tensors, reads_rounded))
    return [reader for reader in readers if _is_large(reader)]


def _in_flow_order(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in walk.in_flow_order(graph):
        yield node
        for subgraph in walk.subgraphs(node):
            yield from _in_flow_order(subgraph)


def _own_tensors(node: ir.Node) -> _Tensors:
    """The tensor of a Constant node, under its output's name."""
    tensors: _Tensors = {}
    if node.op_type == "Constant" and node.outputs:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                tensors[name_of(node.outputs[0])] = attribute.as_tensor()
    return tensors


def _is_large(reader: WeightReader) -> bool:
    if reader.main.dtype in _NOT_WEIGHTS:
        return False
    shape = reader.main.shape.numpy()
    size = math.prod(shape)
    if multiplies(reader.node.op_type):
        return size >= _LEAST_IN_PRODUCT
    if reader.node.op_type in LOOKUPS:
        return size >= _LEAST_IN_LOOKUP
    if size > max(shape, default=0):
        return size >= _LEAST_IN_MATRIX
    return size >= _LEAST_IN_VECTOR


def join_tables(readers: Sequence[WeightReader]) -> list[WeightReader]:
    """Make one layer of a quantized table's several lookups by one index: of its codes, and of its scales."""
    joined: list[WeightReader] = []
    first_lookup: dict[Hashable, int] = {}  # by the indices that it reads, its place in `joined`
    for reader in readers:
        place = len(joined)
        if reader.node.op_type == "Gather":
            place = first_lookup.setdefault(tuple(reader.node.inputs[1:]), place)
        if place < len(joined) and (reader.quantized or joined[place].quantized):
            joined[place] = replace(joined[place], tensors=joined[place].tensors | reader.tensors)
        else:
            joined.append(reader)
    return joined
