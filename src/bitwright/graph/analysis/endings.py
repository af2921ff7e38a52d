"""What the end of a graph says of its outputs, and the types that the graph library cannot hold."""

import onnx

from bitwright.graph import protos

# Operators that only move, rename or look up what an earlier one computed, and the input that they pass on.
_PASSING = dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), 0)
_PASSING |= dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "ZipMap", "LabelEncoder", "Dropout"), 0)
_PASSING |= {"Gather": 0, "Slice": 0, "Resize": 0, "ArrayFeatureExtractor": 1}
Types = dict[str, onnx.TypeProto]


def last_operators(graph: onnx.GraphProto) -> dict[str, str]:
    """For each output, the last operator that computed its values."""
    makers = {name: node for node in graph.node for name in node.output}
    tables = {tensor.name for tensor in graph.initializer}

    def last(name: str) -> str:
        for _ in makers:  # a malformed graph may have a cycle
            if (node := makers.get(name)) is None:
                break
            if (place := _PASSING.get(node.op_type)) is None or len(node.input) <= place:
                return str(node.op_type)
            name = node.input[-1 if node.op_type == "Gather" and node.input[0] in tables else place]
        return ""

    return {value.name: last(value.name) for value in graph.output}


def _holds_map(kind: onnx.TypeProto) -> bool:
    inner = kind.WhichOneof("value")
    wraps = inner in ("sequence_type", "optional_type")
    return inner == "map_type" or (wraps and _holds_map(getattr(kind, inner or "").elem_type))


def take_map_types(model: onnx.ModelProto) -> Types:
    """Leave maps, such as ZipMap's, for the runtime to infer. Returns the outputs' types."""
    types = {x.name: onnx.TypeProto.FromString(x.type.SerializeToString()) for x in model.graph.output}
    for graph in protos.all_graphs(model):
        for value in (*graph.output, *graph.value_info):
            if _holds_map(value.type):
                value.ClearField("type")
    return {name: kind for name, kind in types.items() if _holds_map(kind)}


def with_map_types(model: onnx.ModelProto, types: Types) -> onnx.ModelProto:
    for value in model.graph.output:
        if value.name in types:
            value.type.CopyFrom(types[value.name])
    return model
