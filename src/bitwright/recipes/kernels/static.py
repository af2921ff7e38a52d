"""MatMul on the int8 kernel, with a range for its input that calibration fixed."""

import numpy as np

from bitwright.calibration.static import Activation
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.edits import scale_and_zero_point
from bitwright.recipes.kernels.int8_matmul import Int8MatMul, QuantizedInput
from bitwright.recipes.kernels.matmul import Multiplied
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding
from bitwright.records import Array, Layer


class Static(Int8MatMul):
    """One QuantizeLinear, and the runtime's fused product."""

    name = "static"
    fixes_range = True
    reason = "a fixed 8-bit range for activations is the fastest"

    def rounded(self, inputs: Array, observed: Activation) -> Array:
        codes = observed.params.quantize(inputs)
        return np.asarray(observed.params.dequantize(codes))

    def quantize(self, editor: Editor, inputs: Value, observed: Activation) -> QuantizedInput:
        scale, zero_point = scale_and_zero_point(editor, observed.params)
        codes = editor.op("QuantizeLinear", inputs, scale, zero_point)
        return QuantizedInput(codes, scale, zero_point)


class StandardStatic(Static):
    """The QDQ form, for targets without ONNX Runtime's own operators."""

    domain = ""

    def multiply(
        self, editor: Editor, quantized: QuantizedInput, weights: IntegerEncoding, bias: Array | None
    ) -> Multiplied:
        zero_points = editor.zero_point(len(weights.scale))
        codes = weights.integers(editor)
        scales = weights.scales(editor)
        right = editor.op("DequantizeLinear", codes, scales, zero_points, axis=1)
        left = editor.op("DequantizeLinear", quantized.codes, quantized.scale, quantized.zero_point)
        return Multiplied(editor.op("MatMul", left, right), bias)


class Direct(Static):
    """Without smoothing, for a layer whose factors could not be folded and would cost a Mul."""

    name = "direct"
    reason = "a fixed 8-bit range will do without the Mul that would even out its input"
    smooths = False

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return super().takes(layer, smoothed) and layer.source in smoothed.factors and len(layer.sites) == 1
