"""MatMul of uint8 activations by int8 weights. The kernels built on it differ in how they find a range."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from bitwright.backends.cost_model import Work
from bitwright.calibration.static import Activation
from bitwright.graph.editor import MICROSOFT, Editor, Value
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.matmul import MatMulKernel, Multiplied
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Array, Layer


class QuantizedInput(NamedTuple):
    """A layer's input, as the kernel takes it."""

    codes: Value
    """uint8 [..., rows]."""
    scale: Value
    zero_point: Value
    row_scales: Value | None = None
    """[..., 1]: what each position was divided by first, and its result must be multiplied by."""


class Int8MatMul(MatMulKernel):
    """Smooths the input, quantizes it as a subclass says, and multiplies."""

    operator = "MatMulIntegerToFloat"
    range_passes: ClassVar[float] = 0.0
    """The passes over the input that finding its range takes, for the cost model."""

    @abstractmethod
    def quantize(self, editor: Editor, inputs: Value, observed: Activation) -> QuantizedInput:
        """Add the nodes that quantize a smoothed input, [..., rows], of which calibration saw `observed`."""

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return {
            "int8 product": positions * layer.size,
            "rescale": positions * layer.columns,
            "byte": layer.size,
            "call": 1,
        }

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        is_smoothed = self.smooths and layer.source in smoothed.factors
        smoothing_nodes = 1 if is_smoothed else 0
        return {
            "quantize": values,
            "pass": (smoothing_nodes + self.range_passes) * values,
            "call": 1 + smoothing_nodes + 2 * self.range_passes,
        }

    def product(
        self, editor: Editor, inputs: Value, encoded: Encoded, bias: Array | None, observed: Activation
    ) -> Multiplied:
        """Layers that read one tensor share the work of smoothing and quantizing it."""
        source = encoded.layer.source
        factors = encoded.factors
        even = inputs
        if factors is not None:
            even = editor.once((inputs, source), lambda: editor.op("Mul", inputs, 1 / factors))
        quantized = editor.once((even, source, self), lambda: self.quantize(editor, even, observed))
        assert isinstance(encoded.weights, IntegerEncoding)
        return self.multiply(editor, quantized, encoded.weights, bias)

    def multiply(
        self, editor: Editor, quantized: QuantizedInput, weights: IntegerEncoding, bias: Array | None
    ) -> Multiplied:
        """Add the fused operator itself, since whether the runtime fuses it depends on its neighbours."""
        codes = weights.integers(editor)
        scales = weights.scales(editor)
        zero_point = editor.zero_point()
        operands = (quantized.codes, codes, quantized.scale, scales, quantized.zero_point, zero_point)
        if quantized.row_scales is None and bias is not None:
            return Multiplied(editor.op("MatMulIntegerToFloat", *operands, bias, domain=MICROSOFT), None)
        result = editor.op("MatMulIntegerToFloat", *operands, domain=MICROSOFT)
        if quantized.row_scales is not None:
            result = editor.op("Mul", result, quantized.row_scales)
        return Multiplied(result, bias)
