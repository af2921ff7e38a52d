"""MatMul on the int8 kernel, with a range for its input that is fixed, for each batch or for each token."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.backends.cost_model import Work, total
from bitwright.calibration.activations import row_weights
from bitwright.calibration.static import Activation, covering
from bitwright.graph.editor import MICROSOFT, Editor, Value, operand
from bitwright.recipes.empty import one_along
from bitwright.recipes.kernels.base import Encoded, Kernel, corrected_bias, present, rotation, write_lookups
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, IntegerEncoding, Storage
from bitwright.records import Array, Layer
from bitwright.tensor.params import QuantizationParams
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.rotation import BLOCK, rotate

Quantized = tuple[Value, Value, Value, Value | None]
"""Codes, their scale and zero point, and what to multiply each row of the result by."""
Product = tuple[Value, Array | None]
"""The result, and the bias if the kernel could not take it."""


def mapping(editor: Editor, params: QuantizationParams) -> tuple[Value, Value]:
    return editor.constant(np.float32(params.scale)), editor.constant(np.uint8(params.zero_point))


class MatMulKernel(Kernel):
    domain = MICROSOFT

    @abstractmethod
    def rounded(self, x: Array, seen: Activation) -> Array:
        """[positions, rows] as the kernel sees them: its twin in NumPy."""

    @abstractmethod
    def product(
        self, editor: Editor, x: Value, encoded: Encoded, bias: Array | None, seen: Activation
    ) -> Product: ...

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "matmul" and smoothed.observed(layer)

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """Round the sampled input, and let the weights carry each channel's error on."""
        rows = smoothed.statistics.sample(layer.inputs).rows
        factors = smoothed.factors.get(layer.source, 1) if self.reads is Form.INTEGERS and self.smooths else 1
        error = (
            self.rounded(rows / factors, smoothed.input_of(layer, self.smooths)) - rows / factors
        ) * factors
        return float(row_weights(rows) ** 2 @ np.square(error, dtype=np.float64) @ smoothed.row_powers(layer))

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        for site, node in present(editor, encoded.layer.sites + encoded.layer.cached_sites):
            bias, seen = corrected_bias(editor, site, encoded), smoothed.input_of(encoded.layer, self.smooths)
            result, bias = self.product(editor, operand(node, 0), encoded, bias, seen)
            editor.rename_like(result, node)
            editor.replace(
                editor.values[site.end], result if bias is None else editor.op("Add", result, bias)
            )
        write_lookups(editor, encoded)


class Static(MatMulKernel):
    name, operator = "static", "MatMulIntegerToFloat"
    reason = "a fixed 8-bit range for activations is the fastest"
    passes = 0.0  # over the input, to find its range

    def rounded(self, x: Array, seen: Activation) -> Array:
        return np.asarray(seen.params.dequantize(seen.params.quantize(x)))

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return {
            "int8 product": positions * layer.size,
            "rescale": positions * layer.columns,
            "byte": layer.size,
            "call": 1,
        }

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        evened = self.smooths and layer.source in smoothed.factors
        return {
            "quantize": values,
            "pass": (evened + self.passes) * values,
            "call": 1 + evened + 2 * self.passes,
        }

    def quantize(self, editor: Editor, x: Value, seen: Activation) -> Quantized:
        scale, zero = mapping(editor, seen.params)
        return editor.op("QuantizeLinear", x, scale, zero), scale, zero, None

    def product(
        self, editor: Editor, x: Value, encoded: Encoded, bias: Array | None, seen: Activation
    ) -> Product:
        """Layers that read one tensor share the work of smoothing and quantizing it."""
        source, factors, weights = encoded.layer.source, encoded.factors, encoded.weights
        even = x if factors is None else editor.once((x, source), lambda: editor.op("Mul", x, 1 / factors))
        quantized = editor.once((even, source, self), lambda: self.quantize(editor, even, seen))
        assert isinstance(weights, IntegerEncoding)
        return self.multiply(editor, quantized, weights, bias)

    def multiply(self, editor: Editor, x: Quantized, weights: IntegerEncoding, bias: Array | None) -> Product:
        """The fused operator is written out, since whether the runtime fuses it depends on the neighbours."""
        codes, scale, zero, by_row = x
        inside = (bias,) if bias is not None and by_row is None else ()
        result = editor.op(
            "MatMulIntegerToFloat",
            codes,
            weights.integers(editor),
            scale,
            weights.scales(editor),
            zero,
            editor.zero_point(),
            *inside,
            domain=MICROSOFT,
        )
        return (result, None) if by_row is None else (editor.op("Mul", result, by_row), bias)


class StandardStatic(Static):
    """The QDQ form, for targets without ONNX Runtime's own operators."""

    domain = ""

    def multiply(self, editor: Editor, x: Quantized, weights: IntegerEncoding, bias: Array | None) -> Product:
        zeros = editor.zero_point(len(weights.scale))
        restored = editor.op(
            "DequantizeLinear", weights.integers(editor), weights.scales(editor), zeros, axis=1
        )
        return editor.op("MatMul", editor.op("DequantizeLinear", *x[:3]), restored), bias


class Direct(Static):
    name, smooths = "direct", False
    reason = "a fixed 8-bit range will do without the Mul that would even out its input"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return super().takes(layer, smoothed) and layer.source in smoothed.factors and len(layer.sites) == 1


class Dynamic(Static):
    name, operator, batch_invariant = "dynamic", "DynamicQuantizeMatMul", False
    passes = 0.4
    reason = "a range for each batch loses less than a fixed one"

    def rounded(self, x: Array, seen: Activation) -> Array:
        return super().rounded(x, replace(seen, params=covering(seen.stats.min, seen.stats.max)))

    def quantize(self, editor: Editor, x: Value, seen: Activation) -> Quantized:
        codes, scale, zero = editor.node("DynamicQuantizeLinear", [x], 3, "").outputs
        return codes, scale, zero, None


class PerToken(Static):
    name, reason = "token", "a range for each token loses {gain} less than a fixed one"
    passes = 2.5

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return {**super().work(layer, storage, positions), "pass": 2 * positions * layer.columns, "call": 3}

    def rounded(self, x: Array, seen: Activation) -> Array:
        return NdArrayQTensor.quantize(x, "q8s,block=row").dequantize()

    def quantize(self, editor: Editor, x: Value, seen: Activation) -> Quantized:
        high, low = editor.reduce("ReduceMax", x, -1), editor.reduce("ReduceMin", x, -1)
        peak = one_along(editor, editor.op("Max", high, editor.op("Neg", low), np.float32(1e-20)), -1)
        scale, zero = editor.constant(np.float32(1 / 127)), editor.constant(np.uint8(128))
        unit = editor.op("Mul", x, editor.op("Reciprocal", peak))
        return editor.op("QuantizeLinear", unit, scale, zero), scale, zero, peak


class Rotated(PerToken):
    name, rotates, for_decoding = "rotated", True, True
    reason = "rotating its input spreads the outliers, which loses {gain} less than a fixed range"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return super().takes(layer, smoothed) and layer.rows % BLOCK == 0

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        return total(
            [super().input_work(layer, smoothed, values), {"batched product": BLOCK * values, "call": 4}]
        )

    def rounded(self, x: Array, seen: Activation) -> Array:
        return rotate(super().rounded(rotate(x), seen))

    def quantize(self, editor: Editor, x: Value, seen: Activation) -> Quantized:
        return super().quantize(editor, rotation(editor, x), seen)
