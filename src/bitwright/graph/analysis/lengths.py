"""Finds the tensors whose values decide how long another tensor is, as a speech model's durations do."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from bitwright.graph import walk
from bitwright.graph.analysis.weight_readers import multiplies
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
ROUNDINGS = ("Ceil", "Round", "Floor")


def length_setters(graph: ir.Graph, given: Collection[ir.Node] = ()) -> set[Value]:
    """Find the tensors that some length is computed from.

    Rounding such a value the other way shifts everything after it, however small the error was.

    Args:
        graph: The graph.
        given: Nodes whose inputs do not count, since they will be fed from outside.
    """
    lengths: list[Value | None] = []
    for node in walk.nodes_below(graph):
        if is_op(node, *_LENGTH_OPERANDS):
            lengths += [optional_operand(node, place) for place in _LENGTH_OPERANDS[node.op_type]]
    return behind(lengths, given)


def duration_rounding(graph: ir.Graph) -> ir.Node | None:
    """Find the one node that rounds what the model has learnt to predict into lengths, in float32."""
    roundings = {node for node in graph if is_op(node, *ROUNDINGS)}
    setters = length_setters(graph, roundings)
    learnt = [node for node in roundings if node.outputs[0] in setters and is_predicted(node, ())]
    return learnt[0] if len(learnt) == 1 else None


def is_predicted(reader: ir.Node, given: Collection[ir.Node]) -> bool:
    """Whether a node's input comes from the model's inputs by way of weights, and none of those is in half.

    What lies behind the `given` nodes does not count.
    """
    sources = behind(reader.inputs, given)
    makers = [value.producer() for value in sources]
    operands: list[Value] = []
    for node in makers:
        if node is not None and multiplies(node.op_type):
            operands += walk.present(node.inputs)
    is_half = any(value.dtype == ir.DataType.FLOAT16 for value in operands)
    return bool(operands) and not is_half and any(value.is_graph_input() for value in sources)


def behind(results: Iterable[Value | None], given: Collection[ir.Node]) -> set[Value]:
    """Find these tensors and those whose values they are computed from, back to the `given` nodes."""
    pending = list(results)
    reached: set[Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in reached:
            continue
        reached.add(value)
        producer = value.producer()
        if producer is not None and not is_op(producer, *_BARRIERS) and producer not in given:
            pending += producer.inputs
    return reached
