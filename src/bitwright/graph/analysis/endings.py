"""Finds the operator that really computed each output of a graph."""

import onnx_ir as ir

from bitwright.graph.editor import Value, name_of
from bitwright.graph.serialized import with_map_types as with_map_types

# Operators that only move, rename or look up what an earlier one computed, and the input that they pass on.
_PASSING = dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), 0)
_PASSING |= dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "ZipMap", "LabelEncoder", "Dropout"), 0)
_PASSING |= {"Gather": 0, "Slice": 0, "Resize": 0, "ArrayFeatureExtractor": 1}


def last_operators(graph: ir.Graph) -> dict[str, str]:
    """Return, by each output's name, the type of the last operator that computed it, or "" if none did."""
    return {name_of(value): _last_operator(value) for value in graph.outputs}


def _last_operator(output: Value) -> str:
    passed: set[ir.Node] = set()  # a malformed graph may have a cycle
    node = output.producer()
    while node is not None and node not in passed:
        passed.add(node)
        place = _PASSING.get(node.op_type)
        if place is None or len(node.inputs) <= place:
            return node.op_type
        source = node.inputs[place]
        if node.op_type == "Gather" and source is not None and source.is_initializer():
            source = node.inputs[-1]  # a table only renames its indices
        if source is None:
            break
        node = source.producer()
    return ""
