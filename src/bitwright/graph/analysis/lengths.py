"""Finds the tensors whose values decide how long another tensor is, as a speech model's durations do."""

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.editor import Value, is_op, optional_operand

# The places of the inputs that set the length of each operator's result.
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
# Behind these, values no longer count (Shape), or they select, and the metric scores the selection.
_BARRIERS = ("Shape", "Size", "NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin")


def length_setters(graph: ir.Graph) -> set[Value]:
    """Find the tensors that some length is computed from.

    Rounding such a value the other way shifts everything after it, however small the error was.
    """
    pending: list[Value | None] = []
    for node in walk.nodes_below(graph):
        if is_op(node, *_LENGTH_OPERANDS):
            pending += [optional_operand(node, place) for place in _LENGTH_OPERANDS[node.op_type]]

    setters: set[Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in setters:
            continue
        setters.add(value)
        producer = value.producer()
        if producer is not None and not is_op(producer, *_BARRIERS):
            pending += producer.inputs
    return setters
