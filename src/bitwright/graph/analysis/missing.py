"""Finds the inputs in which a graph expects NaN or infinity, as a mark of a missing value."""

import math
from collections.abc import Callable, Iterable

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, attribute

_Test = Callable[[ir.Node], bool]
# These keep a missing value apart from its neighbours. A test behind a product or a Softmax guards the
# model against its own arithmetic, and says nothing of the input.
_ELEMENTWISE = (
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Tile", "Where", "Clip"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Log", "Sqrt", "Pow", "Asinh", "Min", "Max"),
    *("Scaler", "Imputer", "ArrayFeatureExtractor", "FeatureVectorizer"),
)
_TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


def tested_for_nan(model: ir.Model) -> set[Value]:
    """Find the tensors whose NaN reaches a node that handles it."""
    return _tested(model, model.graph, _handles_nan)


def tested_for_infinity(model: ir.Model) -> set[Value]:
    """Find the tensors whose infinity reaches a node that handles it."""
    return _tested(model, model.graph, _handles_infinity)


def _handles_nan(node: ir.Node) -> bool:
    if node.op_type == "Imputer":
        replaced = attribute(node, "replaced_value_float", 0.0)
        return isinstance(replaced, float) and math.isnan(replaced)
    if node.op_type == "Equal":  # only NaN differs from itself
        return len(set(node.inputs)) == 1
    if node.op_type in _TREES:
        return "nodes_missing_value_tracks_true" in node.attributes
    return node.op_type == "IsNaN"


def _handles_infinity(node: ir.Node) -> bool:
    return node.op_type == "IsInf"


def _tested(model: ir.Model, nodes: Iterable[ir.Node], handles: _Test) -> set[Value]:
    """`nodes` are those of the model's graph, or of one of its functions."""
    pending: list[Value | None] = []
    for node in walk.nodes_below(nodes):
        function = model.functions.get(node.op_identifier())
        if function is not None:
            tested_inside = _tested(model, function, handles)
            arguments = zip(node.inputs, function.inputs, strict=False)
            pending += [argument for argument, parameter in arguments if parameter in tested_inside]
        elif handles(node):
            pending += node.inputs[:1]

    tested: set[Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in tested:
            continue
        tested.add(value)
        producer = value.producer()
        if producer is not None and producer.op_type in _ELEMENTWISE:
            pending += producer.inputs
    return tested
