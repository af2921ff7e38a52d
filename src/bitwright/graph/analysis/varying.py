"""Tells the tensors that change from call to call from those that a runtime computes once, at load."""

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, is_op

MOVING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Expand", "Tile"),
    *("Gather", "Slice", "Split", "MaxPool", "DepthToSpace", "SpaceToDepth"),
)
"""The operators whose results hold only values of their first input."""


def varying_nodes(graph: ir.Graph, has_fixed_shapes: bool) -> list[ir.Node]:
    """List a graph's own nodes whose results depend on its inputs, each after those that it reads."""
    varying: set[Value] = set(graph.inputs)
    nodes = []
    for node in walk.in_flow_order(graph):
        is_known = has_fixed_shapes and is_op(node, "Shape", "Size")
        if not is_known and not varying.isdisjoint(walk.reads(node)):
            varying.update(node.outputs)
            nodes.append(node)
    return nodes
