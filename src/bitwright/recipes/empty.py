"""Reductions and reshapes that stay right on empty tensors, in every supported release of the runtime."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import TO_THE_END, Editor, Value, attribute, ints, operand
from bitwright.graph.passes.softmax import softmax_wrapped_by

_ALLOW_ZERO_SINCE = 14  # the opset that gave Reshape its attribute `allowzero`


def one_along(editor: Editor, reduced: Value, axis: int) -> Value:
    """Make sure that the result of a reduction over a negative `axis` has length 1 there.

    Releases up to 1.22 skip such a reduction if the tensor is empty.
    """
    return editor.op("Gather", reduced, ints(0), axis=axis)


def reshaped(editor: Editor, value: Value, shape: Value) -> Value:
    """Reshape a value to a computed shape, in which a 0 is a length.

    Reshape reads a 0 as "copy this axis" unless it is told otherwise, which opset 13 cannot do.
    """
    if editor.opset >= _ALLOW_ZERO_SINCE:
        return editor.op("Reshape", value, shape, allowzero=1)
    # The shortest axis is left to be inferred. Any other that is empty passes as 1, and Expand empties it.
    shortest_axis = editor.op("ArgMin", editor.cast(shape))
    without_zeros = editor.op("Max", shape, ints(1))
    to_infer = editor.op("ScatterElements", without_zeros, shortest_axis, ints(-1))
    return editor.op("Expand", editor.op("Reshape", value, to_infer), shape)


def with_a_row(editor: Editor, matrices: Value) -> Value:
    """Give float matrices, [..., rows, columns], one row of zeros if they have none."""
    shape = editor.op("Shape", matrices)
    rows = editor.op("Gather", shape, ints(-2))
    is_empty = editor.op("Equal", rows, ints(0))
    missing_rows = editor.cast(is_empty, ir.DataType.INT64)
    zeros = editor.op("Expand", np.float32(0), _with_length(editor, shape, -2, missing_rows))
    return editor.op("Concat", matrices, zeros, axis=-2)


def with_a_column(editor: Editor, matrices: Value) -> Value:
    """Give matrices, [..., rows, columns], a column if they have neither. Nothing is copied."""
    shape = editor.op("Shape", matrices)
    columns = editor.op("Gather", shape, ints(-1))
    at_least_one = editor.op("Max", columns, ints(1))
    return editor.op("Reshape", matrices, _with_length(editor, shape, -1, at_least_one))


def _with_length(editor: Editor, shape: Value, axis: int, length: Value) -> Value:
    return editor.op("ScatterElements", shape, ints(axis), length)


def keep_softmax_axes(editor: Editor) -> None:
    """Let each Softmax of an older opset take an empty sequence.

    Raising a model to opset 13 puts Flatten before a Softmax and Reshape after it, which fails on an empty
    sequence. After this pass, only the axes that the Softmax runs over are flattened, and the others stay.
    """
    if editor.opset != 13:
        return
    for node in editor.nodes():
        wrapped = softmax_wrapped_by(node)
        if wrapped is None:
            continue
        softmax, shape = wrapped
        axis = attribute(node, "axis", 1)
        last_axes = editor.op("Slice", shape, ints(axis), ints(TO_THE_END))
        flat_length = editor.op("ReduceProd", last_axes)
        # Zeros keep the other axes. From a Concat, the runtime would make the last length a -1.
        flat_shape = editor.op("Pad", flat_length, ints(axis, 0))
        softmax.replace_input_with(0, editor.op("Reshape", operand(node, 0), flat_shape))
        softmax.outputs[0].shape = None
