"""MatMul on the int8 kernel, with a symmetric range for each token of its input."""

from collections.abc import Sequence

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.calibration.static import Activation
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.empty import one_along
from bitwright.recipes.kernels.edits import SMALLEST_PEAK
from bitwright.recipes.kernels.int8_matmul import Int8MatMul, QuantizedInput
from bitwright.recipes.storage.base import Storage
from bitwright.records import Array, Layer
from bitwright.tensor.qtensor import NdArrayQTensor


class PerToken(Int8MatMul):
    """Divides each token by its peak before the product, and multiplies its result by that peak."""

    name = "token"
    reason = "a range for each token loses {gain} less than a fixed one"
    range_passes = 2.5  # set by hand

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        """The peaks and the bias each take a node of their own after the product."""
        work = dict(super().work(layer, storage, positions))
        work["pass"] = 2 * positions * layer.columns
        work["call"] = 3
        return work

    def rounded(self, inputs: Array, observed: Activation) -> Array:
        return NdArrayQTensor.quantize(inputs, "q8s,block=row").dequantize()

    def quantize(self, editor: Editor, inputs: Value, observed: Activation) -> QuantizedInput:
        return quantized_by_peaks(editor, [inputs], row_peaks(editor, inputs))


def row_peaks(editor: Editor, rows: Value) -> Value:
    """Add the nodes that give the largest magnitude of each row of [..., channels], as [..., 1]."""
    highest = editor.reduce("ReduceMax", rows, -1)
    lowest = editor.reduce("ReduceMin", rows, -1)
    peaks = editor.op("Max", highest, editor.op("Neg", lowest), SMALLEST_PEAK)
    return one_along(editor, peaks, -1)


def quantized_by_peaks(editor: Editor, pieces: Sequence[Value], peaks: Value) -> QuantizedInput:
    """Add the nodes that round rows by their `peaks`, [..., 1]. They come in pieces of [..., channels]."""
    scale = editor.constant(np.float32(1 / 127))
    zero_point = editor.constant(np.uint8(128))
    reciprocals = editor.op("Reciprocal", peaks)
    codes = []
    for piece in pieces:
        normalized = editor.op("Mul", piece, reciprocals)
        codes.append(editor.op("QuantizeLinear", normalized, scale, zero_point))
    joined = editor.op("Concat", *codes, axis=-1) if len(codes) > 1 else codes[0]
    return QuantizedInput(joined, scale, zero_point, peaks)
