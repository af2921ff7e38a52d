"""MatMul on integer kernels, with static, dynamic or per-token activations, or as MatMulNBits."""

import numpy as np

from bitwright.graph.editor import MICROSOFT, Editor, Value, operand
from bitwright.recipes.context import Context, Encoded
from bitwright.recipes.encoding import IntegerEncoding
from bitwright.recipes.nbits import Blocks
from bitwright.recipes.plan import Recipe
from bitwright.recipes.stored import corrected_bias, present, rewrite_lookups
from bitwright.records.batch import Array
from bitwright.records.layer import Layer
from bitwright.tensor.params import QuantizationParams

Quantized = tuple[Value, Value, Value, Value | None]
"""Codes, their scale and zero point, and what to multiply each row of the result by."""


def mapping(editor: Editor, params: QuantizationParams) -> tuple[Value, Value]:
    return editor.constant(np.float32(params.scale)), editor.constant(np.uint8(params.zero_point))


def _per_token(editor: Editor, x: Value) -> Quantized:
    high, low = editor.reduce("ReduceMax", x, -1), editor.reduce("ReduceMin", x, -1)
    peak = editor.op("Max", high, editor.op("Neg", low), np.float32(1e-20))
    scale, zero = editor.constant(np.float32(1 / 127)), editor.constant(np.uint8(128))
    unit = editor.op("Mul", x, editor.op("Reciprocal", peak))
    return editor.op("QuantizeLinear", unit, scale, zero), scale, zero, peak


def _quantize(editor: Editor, x: Value, layer: Layer, recipe: Recipe, context: Context) -> Quantized:
    """Layers that read one tensor share the work of quantizing it."""
    if (factors := context.factors(layer, recipe)) is not None:
        plain = x
        x = editor.once((plain, layer.source), lambda: editor.op("Mul", plain, 1 / factors))

    def make() -> Quantized:
        if recipe.kernel == "token":
            return _per_token(editor, x)
        if recipe.kernel == "dynamic":
            codes, scale, zero = editor.node("DynamicQuantizeLinear", [x], 3, "").outputs
            return codes, scale, zero, None
        scale, zero = mapping(editor, context.input_params(layer))
        return editor.op("QuantizeLinear", x, scale, zero), scale, zero, None

    return editor.once((x, layer.source, recipe.kernel), make)


def _product(
    editor: Editor, x: Quantized, weights: IntegerEncoding, bias: Array | None, standard: bool
) -> tuple[Value, Array | None]:
    """The product, and the bias if the kernel could not take it."""
    codes, scale, zero, by_row = x
    integers = weights.integers(editor)
    column_scale = editor.constant(weights.scale)
    if standard:
        zeros = np.zeros(len(weights.scale), np.int8)
        restored = editor.op("DequantizeLinear", integers, column_scale, zeros, axis=1)
        return editor.op("MatMul", editor.op("DequantizeLinear", codes, scale, zero), restored), bias
    # The fused operator is written out, since whether the runtime fuses it depends on the neighbours.
    inside = (None, bias) if bias is not None and by_row is None else ()
    result = editor.op(
        "MatMulIntegerToFloat", codes, integers, scale, column_scale, zero, *inside, domain=MICROSOFT
    )
    return (result, None) if by_row is None else (editor.op("Mul", result, by_row), bias)


def rewrite(editor: Editor, layer: Layer, recipe: Recipe, encoded: Encoded, context: Context) -> None:
    weights = encoded.weights
    for site, node in present(editor, layer.sites):
        bias = corrected_bias(editor, site, encoded)
        if isinstance(weights, Blocks):
            result = weights.product(editor, operand(node, 0))
        else:
            assert isinstance(weights, IntegerEncoding)
            x = _quantize(editor, operand(node, 0), layer, recipe, context)
            result, bias = _product(editor, x, weights, bias, context.settings.target == "onnx")
        editor.rename_like(result, node)
        editor.replace(editor.values[site.end], result if bias is None else editor.op("Add", result, bias))
    rewrite_lookups(editor, layer, weights, context.factors(layer, recipe))
