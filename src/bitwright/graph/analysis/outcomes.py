"""What the edges of a graph say of its outputs: rounded measures, lists, and skip connections to them."""

import onnx

from bitwright.graph import protos

_FLOATS = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.DOUBLE,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
)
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


def _rounds(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        target = next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)
        return target not in (*_FLOATS, onnx.TensorProto.BOOL)
    return node.op_type in _ROUNDING


def rounded_measures(graph: onnx.GraphProto) -> set[str]:
    """The tensors that hold a computed float, rounded and then only clipped or moved about.

    Pixels cast to bytes are such. A class's number is not, and nor is a code made up of rounded digits.
    """
    continuous: set[str] = set()
    rounded: set[str] = set()
    for node in protos.in_flow_order(graph):
        sources = node.input[:1] if node.op_type in _MOVING else protos.reads(node)
        from_continuous = not continuous.isdisjoint(sources)
        from_rounded = not rounded.isdisjoint(sources)
        if _rounds(node):
            if from_continuous or from_rounded:
                rounded.update(node.output)
        elif node.op_type in _KEEPING_LEVELS and from_rounded:
            rounded.update(node.output)
        elif node.op_type in _PRODUCTS or (from_continuous and node.op_type not in _DECIDING):
            continuous.update(node.output[:1] if node.op_type == "TopK" else node.output)
    return rounded


def selections(graph: onnx.GraphProto) -> set[str]:
    """The tensors that come from picking entries by their computed values, as NonZero and Compress do.

    Picking by an input alone, such as a padding mask, does not count: every model picks the same. Nor does a
    selection that is scattered back into a tensor of its own shape.
    """
    computed: set[str] = set()
    selected: set[str] = set()
    for node in protos.in_flow_order(graph):
        sources = protos.reads(node)
        condition = node.input[-1:]
        shaped_by = node.input[:1] if node.op_type in _SCATTERING else sources
        selects = node.op_type in _SELECTING and not computed.isdisjoint(condition)
        if selects or not selected.isdisjoint(shaped_by):
            selected.update(node.output)
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _PRODUCTS or not computed.isdisjoint(sources):
            computed.update(node.output)
    return selected


def skip_connections(graph: onnx.GraphProto) -> dict[str, frozenset[str]]:
    """For each tensor, the inputs that are added into it without passing through a product."""
    weights = {tensor.name for tensor in graph.initializer}
    carried = {value.name: frozenset([value.name]) for value in graph.input if value.name not in weights}
    for node in protos.in_flow_order(graph):
        if node.op_type in (*_KEEPING_LEVELS, *_ROUNDING, "Add", "Sum", "Sub", "Mul", "Div", "Relu"):
            sources = node.input[:1] if node.op_type in _MOVING else node.input
            inputs = frozenset[str]().union(*(carried.get(name, ()) for name in sources))
            carried |= dict.fromkeys(node.output, inputs)
    return carried
