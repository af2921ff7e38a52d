"""Reductions and reshapes that stay right on empty tensors, in every supported release of the runtime."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, attribute, ints, is_op, operand, sole_user

_ALL = 1 << 30  # as the end of a slice


def one_along(editor: Editor, reduced: Value, axis: int) -> Value:
    """The result of a reduction over a negative axis, which releases up to 1.22 skip for an empty tensor."""
    return editor.op("Gather", reduced, ints(0), axis=axis)


def reshaped(editor: Editor, value: Value, shape: Value) -> Value:
    """Reshape reads a 0 as "copy this axis" unless it is told otherwise, which opset 13 cannot do."""
    if editor.opset >= 14:
        return editor.op("Reshape", value, shape, allowzero=1)
    # The shortest axis is left to be inferred. Any other that is empty passes as 1, and Expand empties it.
    shortest = editor.op("ArgMin", editor.cast(shape))
    spelled = editor.op("ScatterElements", editor.op("Max", shape, ints(1)), shortest, ints(-1))
    return editor.op("Expand", editor.op("Reshape", value, spelled), shape)


def _with_length(editor: Editor, shape: Value, axis: int, length: Value) -> Value:
    return editor.op("ScatterElements", shape, ints(axis), length)


def with_a_row(editor: Editor, matrices: Value) -> Value:
    """Floats of [..., rows, columns], with one row of zeros if they have none."""
    shape = editor.op("Shape", matrices)
    is_empty = editor.op("Equal", editor.op("Gather", shape, ints(-2)), ints(0))
    missing = editor.cast(is_empty, ir.DataType.INT64)
    zeros = editor.op("Expand", np.float32(0), _with_length(editor, shape, -2, missing))
    return editor.op("Concat", matrices, zeros, axis=-2)


def with_a_column(editor: Editor, matrices: Value) -> Value:
    """[..., rows, columns] without a copy. If they have neither, they get a column."""
    shape = editor.op("Shape", matrices)
    columns = editor.op("Max", editor.op("Gather", shape, ints(-1)), ints(1))
    return editor.op("Reshape", matrices, _with_length(editor, shape, -1, columns))


def keep_softmax_axes(editor: Editor) -> None:
    """Raising a model to opset 13 puts Flatten before a Softmax and Reshape after it, which fails on an
    empty sequence. Here only the axes that the Softmax runs over are flattened, and the others stay.
    """
    for node in editor.nodes():
        softmax = sole_user(node.outputs[0]) if is_op(node, "Flatten") else None
        if softmax is None or not is_op(softmax, "Softmax", "LogSoftmax") or editor.opset != 13:
            continue
        after = sole_user(softmax.outputs[0])
        axis = attribute(node, "axis", 1)
        if after is None or not is_op(after, "Reshape") or axis < 1 or attribute(softmax, "axis", -1) != -1:
            continue
        source = operand(node, 0)
        shape = operand(after, 1).producer()
        if shape is not None and is_op(shape, "Shape") and operand(shape, 0) is source:
            last_axes = editor.op("Slice", shape.outputs[0], ints(axis), ints(_ALL))
            # Zeros keep the other axes. From a Concat, the runtime would make the last length a -1.
            flat = editor.op("Pad", editor.op("ReduceProd", last_axes), ints(axis, 0))
            softmax.replace_input_with(0, editor.op("Reshape", source, flat))
            softmax.outputs[0].shape = None
