"""Finds the inputs in which a graph expects NaN or infinity, as a mark of a missing value."""

import math
from collections.abc import Callable, Mapping, Sequence

import onnx

from bitwright.graph import protos

Test = Callable[[onnx.NodeProto], bool]
# These keep a missing value apart from its neighbours. A test behind a product or a Softmax guards the
# model against its own arithmetic, and says nothing of the input.
_ELEMENTWISE = (
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Tile", "Where", "Clip"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Log", "Sqrt", "Pow", "Asinh", "Min", "Max"),
    *("Scaler", "Imputer", "ArrayFeatureExtractor", "FeatureVectorizer"),
)
_TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


def _handles_nan(node: onnx.NodeProto) -> bool:
    if node.op_type == "Imputer":
        return any(each.name == "replaced_value_float" and math.isnan(each.f) for each in node.attribute)
    if node.op_type == "Equal":  # only NaN differs from itself
        return len(set(node.input)) == 1
    if node.op_type in _TREES:
        return any(each.name == "nodes_missing_value_tracks_true" for each in node.attribute)
    return node.op_type == "IsNaN"


def _handles_infinity(node: onnx.NodeProto) -> bool:
    return node.op_type == "IsInf"


def tested_for_nan(model: onnx.ModelProto) -> set[str]:
    """The names of the tensors whose NaN reaches a node that handles it."""
    return _tested(model.graph.node, _handles_nan, _functions(model))


def tested_for_infinity(model: onnx.ModelProto) -> set[str]:
    return _tested(model.graph.node, _handles_infinity, _functions(model))


def _functions(model: onnx.ModelProto) -> dict[tuple[str, str], onnx.FunctionProto]:
    return {(function.domain, function.name): function for function in model.functions}


def _tested(
    nodes: Sequence[onnx.NodeProto], test: Test, functions: Mapping[tuple[str, str], onnx.FunctionProto]
) -> set[str]:
    pending: list[str] = []
    makers: dict[str, onnx.NodeProto] = {}
    for node in protos.nodes_below(nodes):
        makers |= dict.fromkeys(node.output, node)
        function = functions.get((node.domain, node.op_type))
        if function is not None:
            inside = _tested(function.node, test, functions)
            pending += [name for name, own in zip(node.input, function.input, strict=False) if own in inside]
        elif test(node):
            pending += node.input[:1]
    tested: set[str] = set()
    while pending:
        name = pending.pop()
        if name not in tested and name in makers and makers[name].op_type in _ELEMENTWISE:
            pending += makers[name].input
        tested.add(name)
    return tested
