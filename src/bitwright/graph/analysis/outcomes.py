"""What the edges of a graph say of its outputs: rounded measures, lists, and skip connections to them.

Each function takes the nodes of one graph, in the order of `walk.in_flow_order`.
"""

from collections.abc import Sequence

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, attribute, name_of

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN")
_ROUNDING = ("Round", "Floor", "Ceil", "QuantizeLinear")
_DECIDING = (
    *("ArgMax", "ArgMin", "Hardmax", "Sign", "NonZero", "NonMaxSuppression", "Multinomial", "Bernoulli"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf", "Shape", "Size"),
)
_MOVING = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("GatherND", "Compress", "Pad", "Resize", "DepthToSpace", "Expand", "Tile"),
)
_KEEPING_LEVELS = (*_MOVING, "Cast", "Clip", "Min", "Max", "Concat", "Where")
_SELECTING = ("NonZero", "Compress", "Unique")
_SCATTERING = ("ScatterND", "ScatterElements", "Scatter")
_CARRYING = (*_KEEPING_LEVELS, *_ROUNDING, "Add", "Sum", "Sub", "Mul", "Div", "Relu")


def _rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return attribute(node, "to", ir.DataType.UNDEFINED) not in (*_FLOATS, ir.DataType.BOOL)
    return node.op_type in _ROUNDING


def _data_inputs(node: ir.Node) -> list[Value]:
    """What a node reads, without the shapes and indices of one that only moves values about."""
    if node.op_type in _MOVING:
        return walk.present(node.inputs[:1])
    return walk.reads(node)


def rounded_measures(nodes: Sequence[ir.Node]) -> set[Value]:
    """Find the tensors that hold a computed float, rounded and then only clipped or moved about.

    Pixels cast to bytes are such. A class's number is not, and nor is a code made up of rounded digits.
    """
    continuous: set[Value] = set()
    rounded: set[Value] = set()
    for node in nodes:
        sources = _data_inputs(node)
        from_continuous = not continuous.isdisjoint(sources)
        from_rounded = not rounded.isdisjoint(sources)
        if _rounds(node):
            if from_continuous or from_rounded:
                rounded.update(node.outputs)
        elif node.op_type in _KEEPING_LEVELS and from_rounded:
            rounded.update(node.outputs)
        elif node.op_type == "TopK" and from_continuous:
            continuous.update(node.outputs[:1])  # the second holds indices
        elif node.op_type in _PRODUCTS or (from_continuous and node.op_type not in _DECIDING):
            continuous.update(node.outputs)
    return rounded


def selections(nodes: Sequence[ir.Node]) -> set[Value]:
    """Find the tensors that come from picking entries by their computed values, as NonZero and Compress do.

    Picking by an input alone, such as a padding mask, does not count: every model picks the same. Nor does a
    selection that is scattered back into a tensor of its own shape.
    """
    computed: set[Value] = set()
    selected: set[Value] = set()
    for node in nodes:
        sources = walk.reads(node)
        condition = node.inputs[-1:]
        shaped_by = node.inputs[:1] if node.op_type in _SCATTERING else sources
        selects = node.op_type in _SELECTING and not computed.isdisjoint(condition)
        if selects or not selected.isdisjoint(shaped_by):
            selected.update(node.outputs)
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _PRODUCTS or not computed.isdisjoint(sources):
            computed.update(node.outputs)
    return selected


def rankings(nodes: Sequence[ir.Node]) -> set[Value]:
    """Find the tensors that depend on a TopK."""
    ranked: set[Value] = set()
    for node in nodes:
        if node.op_type == "TopK" or not ranked.isdisjoint(walk.reads(node)):
            ranked.update(node.outputs)
    return ranked


def skip_connections(inputs: Sequence[Value], nodes: Sequence[ir.Node]) -> dict[Value, frozenset[str]]:
    """Find, for each tensor, the names of the `inputs` that reach it without passing through a product."""
    carried = {value: frozenset([name_of(value)]) for value in inputs}
    for node in nodes:
        if node.op_type in _CARRYING:
            names: frozenset[str] = frozenset()
            for source in _data_inputs(node):
                names = names.union(carried.get(source, ()))
            carried |= dict.fromkeys(node.outputs, names)
    return carried
