"""Spells Gemm as MatMul and Add, so that one kind of layer covers both. The runtime joins them again."""

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import (
    Editor,
    Value,
    attribute,
    is_float_constant,
    is_op,
    operand,
    optional_operand,
)


def split_gemms(editor: Editor) -> None:
    """Replace each Gemm that has a constant float weight. Its MatMul takes over its name."""
    for node in editor.nodes():
        if is_op(node, "Gemm") and is_float_constant(operand(node, 1)):
            _split(editor, node)
    editor.graph.sort()


def _split(editor: Editor, gemm: ir.Node) -> None:
    left = _transposed_if(editor, operand(gemm, 0), attribute(gemm, "transA", 0) != 0)
    right = _transposed_if(editor, operand(gemm, 1), attribute(gemm, "transB", 0) != 0)
    product = editor.op("MatMul", left, right)
    editor.rename_like(product, gemm)

    result = _scaled(editor, product, attribute(gemm, "alpha", 1.0))
    bias = optional_operand(gemm, 2)
    if bias is not None:
        result = editor.op("Add", result, _scaled(editor, bias, attribute(gemm, "beta", 1.0)))
    editor.replace(gemm.outputs[0], result)


def _transposed_if(editor: Editor, matrix: Value, is_transposed: bool) -> Value:
    if is_transposed:
        return editor.op("Transpose", matrix, perm=[1, 0])
    return matrix


def _scaled(editor: Editor, value: Value, factor: float) -> Value:
    if factor == 1:
        return value
    return editor.op("Mul", value, np.float32(factor))
