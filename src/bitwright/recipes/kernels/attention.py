"""Attention's own products on the int8 kernel. Both operands are activations, rounded on each call."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import MICROSOFT, Editor, Value, constant_shape, is_op, operand, sole_user
from bitwright.recipes.empty import one_along, with_a_column, with_a_row
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage
from bitwright.records import Layer, Product
from bitwright.weights.int8 import PAIR_LIMIT

_RIGHT_CODES = PAIR_LIMIT // 2  # no two of them can saturate


def product_work(product: Product, shapes: Mapping[str, tuple[int, ...]], integer: bool) -> Work:
    left, right, result = (math.prod(shapes[x]) for x in (product.left, product.right, product.result))
    count = result * shapes[product.left][-1]
    if not integer:
        return {"batched product": count, "call": 1}
    ranged = right + left * (not product.probabilities)
    rounding = {"pass": 3 * ranged, "quantize": left + right, "move": right}  # the last is to pack it
    return {"int8 product": count, "rescale": result, "call": 22} | rounding


def _peaks(editor: Editor, magnitudes: Value, axis: int) -> Value:
    return one_along(editor, editor.reduce("ReduceMax", magnitudes, axis), axis)


def _unit(editor: Editor, x: Value, peaks: Value) -> tuple[Value, Value]:
    """`x` between -1 and 1, and what it was divided by."""
    divisors = editor.op("Max", peaks, np.float32(1e-20))
    return editor.op("Mul", x, editor.op("Reciprocal", divisors)), divisors


def _scaled(editor: Editor, result: Value) -> tuple[Value, float]:
    """The value after a constant factor, which the kernel can apply for nothing, and that factor."""
    node = sole_user(result)
    scales = node and is_op(node, "Mul", "Div") and constant_shape(operand(node, 1)) == ()
    if node and scales and (factor := float(editor.array(operand(node, 1)))):
        return node.outputs[0], factor if is_op(node, "Mul") else 1 / factor
    return result, 1.0


class Attention(Kernel):
    """Each head of the left operand has its own range, and each column of the right one."""

    name, operator, domain, reads = "attention", "MatMulIntegerToFloat", MICROSOFT, Form.ACTIVATIONS
    reason = "its sequences are long enough to pay for rounding both operands on each call"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.product is not None

    def nbytes(self, layer: Layer) -> int:
        return 1200

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        """It follows from both operands' shapes: see `product_work`."""
        return {}

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (product,) = (encoded.layer.product for encoded in layers)
        assert product is not None
        node = editor.values[product.result].producer()
        assert node is not None
        left = operand(node, 0)
        right = operand(node, 1)
        if product.probabilities:  # a sum over no keys would kill the process
            left = with_a_column(editor, left)
            right = with_a_row(editor, right)
        right, scales = _unit(editor, right, _peaks(editor, editor.op("Abs", right), -2))
        step, zero = (np.float32(1 / 255), np.uint8(0))
        if not product.probabilities:
            by_row = with_a_row(editor, _peaks(editor, editor.op("Abs", left), -1))
            left, peak = _unit(editor, left, _peaks(editor, by_row, -2))
            step, zero, scales = np.float32(1 / 127), np.uint8(128), editor.op("Mul", scales, peak)
        end, factor = _scaled(editor, node.outputs[0])
        codes = (
            editor.op("QuantizeLinear", left, step, zero),
            editor.op("QuantizeLinear", right, np.float32(1 / _RIGHT_CODES), editor.zero_point()),
        )
        result = editor.op(
            self.operator, *codes, np.float32(step * factor / _RIGHT_CODES), scales, zero, domain=MICROSOFT
        )
        editor.rename_like(result, node)
        editor.replace(end, result)
