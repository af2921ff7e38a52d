"""Stores once a weight that the exporter wrote twice, as it is or transposed."""

import math

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    constant_shape,
    is_float_constant,
    is_op,
    operand,
    users,
)
from bitwright.records import Array

_TYPES = (ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.UINT8, ir.DataType.INT64)
# Smaller constants are not searched for copies. Set by hand.
_LEAST_VALUES = 16384


def share_weights(editor: Editor) -> None:
    """Let the readers of each large constant read an earlier one that is equal, or is its transpose."""
    by_summary: dict[tuple[int, bytes], list[Value]] = {}
    for value in list(editor.graph.initializers.values()):
        if not _is_worth_sharing(value):
            continue
        array = editor.array(value)
        extremes = np.array([array.min(), array.max()])
        similar = by_summary.setdefault((array.size, extremes.tobytes()), [])
        if not _merge_with_copy(editor, value, array, similar):
            similar.append(value)


def _is_worth_sharing(value: Value) -> bool:
    size = math.prod(constant_shape(value) or ())
    is_read = bool(value.uses()) and not value.is_graph_output()
    return value.dtype in _TYPES and size >= _LEAST_VALUES and is_read


def _merge_with_copy(editor: Editor, value: Value, array: Array, similar: list[Value]) -> bool:
    """Tell whether one of the `similar` constants is a copy. If so, the one that is kept takes its place."""
    for place, earlier in enumerate(similar):
        earlier_array = editor.array(earlier)
        if np.array_equal(earlier_array, array):
            value.replace_all_uses_with(earlier)
            return True
        if array.ndim == 2 and np.array_equal(earlier_array.T, array):
            if any(is_op(user, "Gather") for user in users(value)):  # a table is kept the right way up
                earlier.replace_all_uses_with(editor.op("Transpose", value, perm=[1, 0]))
                similar[place] = value
            else:
                value.replace_all_uses_with(editor.op("Transpose", earlier, perm=[1, 0]))
            return True
    return False


def turn_tables_upright(editor: Editor) -> None:
    """Store a tied embedding as its Gather reads it, where the graph stores it as its MatMul does."""
    for transpose in list(editor.graph):
        if not is_op(transpose, "Transpose") or tuple(attribute(transpose, "perm", (1, 0))) != (1, 0):
            continue
        weight = operand(transpose, 0)
        table = transpose.outputs[0]
        is_matrix = is_float_constant(weight) and len(constant_shape(weight) or ()) == 2
        is_looked_up = bool(table.uses()) and all(is_op(user, "Gather") for user in users(table))
        if not is_matrix or not is_looked_up or table.is_graph_output() or weight.is_graph_output():
            continue
        other_uses = [use for use in weight.uses() if use.node is not transpose]
        editor.assign(weight, np.ascontiguousarray(editor.array(weight).T))
        table.replace_all_uses_with(weight)
        editor.prune(table)
        as_it_was = editor.op("Transpose", weight, perm=[1, 0])
        for use in other_uses:
            use.node.replace_input_with(use.idx, as_it_was)
