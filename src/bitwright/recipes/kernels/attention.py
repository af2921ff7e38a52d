"""Attention's own products on the int8 kernel. Both operands are activations, rounded on each call."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import MICROSOFT, Editor, Value, constant_shape, is_op, operand, sole_user
from bitwright.recipes.empty import one_along, with_a_column, with_a_row
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.kernels.edits import SMALLEST_PEAK
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage
from bitwright.records import Layer, Product
from bitwright.weights.int8 import PAIR_LIMIT

_LARGEST_RIGHT_CODE = PAIR_LIMIT // 2  # no two of them can saturate
# About what the nodes of one product come to: their bytes in a file, and their calls in a run.
_NODE_BYTES = 1200
_CALLS = 22
_RANGE_PASSES = 3  # over an operand whose range is found: Abs, ReduceMax and Mul


class Attention(Kernel):
    """Each head of the left operand has its own range, and each column of the right one."""

    name = "attention"
    operator = "MatMulIntegerToFloat"
    domain = MICROSOFT
    reason = "its sequences are long enough to pay for rounding both operands on each call"
    reads = Form.ACTIVATIONS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.product is not None

    def nbytes(self, layer: Layer) -> int:
        return _NODE_BYTES

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        """It follows from both operands' shapes: see `product_work`."""
        return {}

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        product = encoded.layer.product
        assert product is not None
        matmul = editor.values[product.result].producer()
        assert matmul is not None
        left = operand(matmul, 0)
        right = operand(matmul, 1)
        if product.probabilities:  # a sum over no keys would kill the process
            left = with_a_column(editor, left)
            right = with_a_row(editor, right)

        right, scales = _normalize_columns(editor, right)
        if product.probabilities:  # they lie between 0 and 1 already
            left_step = np.float32(1 / 255)
            left_zero_point = np.uint8(0)
        else:
            left, head_peaks = _normalize_heads(editor, left)
            scales = editor.op("Mul", scales, head_peaks)
            left_step = np.float32(1 / 127)
            left_zero_point = np.uint8(128)

        right_step = np.float32(1 / _LARGEST_RIGHT_CODE)
        left_codes = editor.op("QuantizeLinear", left, left_step, left_zero_point)
        right_codes = editor.op("QuantizeLinear", right, right_step, editor.zero_point())
        end, factor = _constant_factor_after(editor, matmul.outputs[0])
        step = np.float32(left_step * factor / _LARGEST_RIGHT_CODE)
        operands = (left_codes, right_codes, step, scales, left_zero_point)
        result = editor.op(self.operator, *operands, domain=MICROSOFT)
        editor.rename_like(result, matmul)
        editor.replace(end, result)


def product_work(product: Product, shapes: Mapping[str, tuple[int, ...]], integer: bool) -> Work:
    """Count what a product of two activations takes, for the cost model.

    Args:
        product: Names its operands and its result.
        shapes: Those of the tensors in a typical call, by name.
        integer: Whether it runs on this kernel, and not in float.
    """
    left_values = math.prod(shapes[product.left])
    right_values = math.prod(shapes[product.right])
    result_values = math.prod(shapes[product.result])
    multiply_adds = result_values * shapes[product.left][-1]
    if not integer:
        return {"batched product": multiply_adds, "call": 1}
    ranged_values = right_values if product.probabilities else left_values + right_values
    return {
        "int8 product": multiply_adds,
        "rescale": result_values,
        "call": _CALLS,
        "pass": _RANGE_PASSES * ranged_values,
        "quantize": left_values + right_values,
        "move": right_values,  # to pack it
    }


def _normalize_columns(editor: Editor, matrices: Value) -> tuple[Value, Value]:
    """Divide each column of [..., rows, columns] by its peak. The peaks, [..., 1, columns], come second."""
    column_peaks = _peaks(editor, editor.op("Abs", matrices), -2)
    return _divide(editor, matrices, column_peaks)


def _normalize_heads(editor: Editor, matrices: Value) -> tuple[Value, Value]:
    """Divide each matrix of [..., rows, columns] by its peak. The peaks, [..., 1, 1], come second."""
    row_peaks = _peaks(editor, editor.op("Abs", matrices), -1)
    head_peaks = _peaks(editor, with_a_row(editor, row_peaks), -2)
    return _divide(editor, matrices, head_peaks)


def _peaks(editor: Editor, magnitudes: Value, axis: int) -> Value:
    return one_along(editor, editor.reduce("ReduceMax", magnitudes, axis), axis)


def _divide(editor: Editor, matrices: Value, peaks: Value) -> tuple[Value, Value]:
    divisors = editor.op("Max", peaks, SMALLEST_PEAK)
    normalized = editor.op("Mul", matrices, editor.op("Reciprocal", divisors))
    return normalized, divisors


def _constant_factor_after(editor: Editor, result: Value) -> tuple[Value, float]:
    """Find a Mul or a Div by a constant, which the kernel can apply for nothing.

    Returns:
        That node's output and its factor; or `result` and 1, if there is none.
    """
    node = sole_user(result)
    if node is None or not is_op(node, "Mul", "Div") or constant_shape(operand(node, 1)) != ():
        return result, 1.0
    constant = float(editor.array(operand(node, 1)))
    if constant == 0:
        return result, 1.0
    factor = constant if is_op(node, "Mul") else 1 / constant
    return node.outputs[0], factor
