"""Spells an Einsum with a constant weight as MatMul, which has integer kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, attribute, constant_shape, ints, is_op, operand


@dataclass(frozen=True)
class _Projection:
    """An equation such as `...ab,abcd->...cd`, with the weight's axes in any order."""

    summed_axes: int
    new_axes: int
    order: tuple[int, ...]
    """The weight's axes: first those that are summed over, and then those that the result gains."""


def einsums_to_matmuls(editor: Editor) -> None:
    """Replace each Einsum of the main graph that projects an activation by a float weight of its own."""
    for node in list(editor.graph):
        if not is_op(node, "Einsum"):
            continue
        projection = _projection(attribute(node, "equation", ""))
        if projection is not None and _has_own_weight(node):
            _replace(editor, node, projection)


def _projection(equation: str) -> _Projection | None:
    left_side, _, result = equation.replace(" ", "").partition("->")
    terms = left_side.split(",")
    if len(terms) != 2:
        return None
    activation, weight = terms
    if "." in weight or _repeats_a_letter(weight):
        return None

    summed = "".join(letter for letter in activation if letter in weight)
    kept = activation.removesuffix(summed)
    new = result[len(activation) - len(summed) :]
    if not (kept and summed and new) or _repeats_a_letter(kept + summed + new):
        return None
    if not activation.endswith(summed) or not result.startswith(kept):
        return None
    if sorted(summed + new) != sorted(weight):
        return None
    order = tuple(weight.index(letter) for letter in summed + new)
    return _Projection(len(summed), len(new), order)


def _repeats_a_letter(term: str) -> bool:
    letters = term.replace(".", "")
    return len(set(letters)) < len(letters)


def _has_own_weight(einsum: ir.Node) -> bool:
    weight = operand(einsum, 1)
    if not constant_shape(weight) or weight.dtype != ir.DataType.FLOAT:
        return False
    return len(weight.uses()) == 1 and operand(einsum, 0).const_value is None


def _replace(editor: Editor, einsum: ir.Node, projection: _Projection) -> None:
    weight = operand(einsum, 1)
    ordered = editor.array(weight).transpose(projection.order)
    rows = math.prod(ordered.shape[: projection.summed_axes])
    editor.assign(weight, np.ascontiguousarray(ordered.reshape(rows, -1)))

    activation = operand(einsum, 0)
    if projection.summed_axes > 1:
        activation = _reshape_last_axes(editor, activation, projection.summed_axes, [rows])
    result = editor.op("MatMul", activation, weight)
    editor.rename_like(result, einsum)
    if projection.new_axes > 1:
        result = _reshape_last_axes(editor, result, 1, ordered.shape[projection.summed_axes :])
    editor.replace(einsum.outputs[0], result)


def _reshape_last_axes(editor: Editor, value: Value, count: int, lengths: Sequence[int]) -> Value:
    """Put axes of these lengths in place of the value's last `count` axes."""
    leading = editor.op("Slice", editor.op("Shape", value), ints(0), ints(-count))
    shape = editor.op("Concat", leading, ints(*lengths), axis=0)
    return editor.op("Reshape", value, shape)
