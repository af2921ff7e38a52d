"""Finds the tensors whose values decide how long another tensor is, as a speech model's durations do."""

import onnx_ir as ir

from bitwright.graph.editor import Value, is_op

_LENGTH_OPERANDS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Reshape": (1,),
    "Tile": (1,),
    "Pad": (1,),
    "Slice": (1, 2),
    "Resize": (2, 3),
    "SplitToSequence": (1,),
    "Loop": (0,),
}
# Behind these, values no longer count (Shape), or they select, and the metric judges the selection.
_BARRIERS = ("Shape", "Size", "NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin")


def length_setters(graph: ir.Graph) -> set[Value]:
    """Rounding such a value the other way shifts everything after it, however small the error was."""
    pending = [
        value
        for node in graph.all_nodes()
        if node.domain == ""
        for index, value in enumerate(node.inputs)
        if value is not None and index in _LENGTH_OPERANDS.get(node.op_type, ())
    ]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            node = value.producer()
            if node is not None and not is_op(node, *_BARRIERS):
                pending += [source for source in node.inputs if source is not None]
    return found
