"""Turns all constants into initializers of the main graph, next to the operators that use them."""

import logging
import math
from collections.abc import Sequence

import onnx_ir as ir

from bitwright.graph import serialized, walk
from bitwright.graph.editor import Editor, Value, constant_shape, is_op, name_of, users

_FOLDABLE = (
    *("Transpose", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split"),
    *("Concat", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal", "ReduceL2", "Pow"),
)
# Folding may copy a constant of so few values, since that costs about what a node does. Set by hand.
_SMALL_VALUES = 256
_SMALL_BYTES = 8 * _SMALL_VALUES


def lift_constants(editor: Editor) -> None:
    """Make Constant nodes and the initializers of subgraphs into initializers of the main graph.

    onnx-ir's passes would name them otherwise, and saved calibrations and older plans hold the names.
    """
    for graph in list(editor.graph.subgraphs()):
        for value in list(graph.initializers.values()):
            if value.const_value is not None and not value.is_graph_output() and not value.is_graph_input():
                graph.initializers.pop(name_of(value))
                lifted = editor.initializer(value.const_value)
                editor.namer.hand_on(name_of(value), name_of(lifted))
                value.replace_all_uses_with(lifted)

    for node in editor.nodes():
        if is_op(node, "Constant") and not node.outputs[0].is_graph_output():
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            if tensor is not None:
                editor.replace(node.outputs[0], editor.initializer(tensor))


def fold_constants(editor: Editor) -> None:
    """Compute operators on constants, unless that would copy a shared weight or make a larger one."""
    for node in editor.nodes():
        if not is_op(node, *_FOLDABLE) or any(value.is_graph_output() for value in node.outputs):
            continue
        inputs = walk.present(node.inputs)
        if is_op(node, "Identity") and inputs[0].const_value is not None:
            node.outputs[0].replace_all_uses_with(inputs[0])
            editor.prune(node.outputs[0])
        elif all(_can_fold(value, node) for value in inputs):
            _fold(editor, node, inputs)


def _size(value: Value) -> int:
    return math.prod(constant_shape(value) or ())


def _can_fold(value: Value, node: ir.Node) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
        return False
    return _size(value) <= _SMALL_VALUES or is_op(node, "ReduceL2") or len(users(value)) == 1


def _fold(editor: Editor, node: ir.Node, inputs: Sequence[Value]) -> None:
    arrays = {name_of(value): editor.array(value) for value in inputs}
    try:
        results = serialized.evaluate(node, arrays, editor.opset)
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        logging.getLogger(__name__).info("Left the constant %r for the runtime: %s", node.name, error)
        return

    bytes_before = sum(array.nbytes for array in arrays.values())
    bytes_after = sum(result.nbytes for result in results)
    if bytes_after > max(bytes_before, _SMALL_BYTES):
        return
    for output, result in zip(walk.present(node.outputs), results, strict=True):
        editor.namer.hand_on(name_of(max(inputs, key=_size)), name_of(output))
        editor.replace(output, editor.stored(result))
