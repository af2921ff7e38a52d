"""Spells an Einsum with a constant weight as MatMul, which has integer kernels."""

import math

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, attribute, constant_shape, ints, is_op, operand


def _projection(equation: str) -> tuple[int, int, list[int]] | None:
    """For `...ab,abcd->...cd`, the weight's axes in any order: how many are summed and made, and how."""
    terms, _, result = equation.replace(" ", "").partition("->")
    if terms.count(",") != 1 or "." in (weight := terms.split(",")[1]) or len(set(weight)) < len(weight):
        return None
    x = terms.split(",")[0]
    summed = "".join(letter for letter in x if letter in weight)
    kept, made = x.removesuffix(summed), result[len(x) - len(summed) :]
    letters = (kept + summed + made).replace(".", "")
    fits = x.endswith(summed) and result.startswith(kept) and sorted(summed + made) == sorted(weight)
    if not (fits and kept and summed and made and len(set(letters)) == len(letters)):
        return None
    return len(summed), len(made), [weight.index(letter) for letter in summed + made]


def einsums_to_matmuls(editor: Editor) -> None:
    for node in list(editor.graph):
        found = is_op(node, "Einsum") and _projection(attribute(node, "equation", ""))
        if not found or not constant_shape(weight := operand(node, 1)) or len(weight.uses()) > 1:
            continue
        if weight.dtype != ir.DataType.FLOAT or (x := operand(node, 0)).const_value is not None:
            continue
        (summed, made, order), array = found, editor.array(weight)
        shape = [array.shape[axis] for axis in order]
        editor.assign(
            weight, np.ascontiguousarray(array.transpose(order).reshape(math.prod(shape[:summed]), -1))
        )

        def reshaped(value: ir.Value, dropped: int, added: list[int]) -> ir.Value:
            leading = editor.op("Slice", editor.op("Shape", value), ints(0), ints(-dropped))
            return editor.op("Reshape", value, editor.op("Concat", leading, ints(*added), axis=0))

        result = editor.op(
            "MatMul", x if summed == 1 else reshaped(x, summed, [math.prod(shape[:summed])]), weight
        )
        editor.rename_like(result, node)
        editor.replace(node.outputs[0], result if made == 1 else reshaped(result, 1, shape[summed:]))
