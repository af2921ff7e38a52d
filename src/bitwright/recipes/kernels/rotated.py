"""MatMul on the int8 kernel, after a Hadamard rotation that spreads outliers over the channels."""

from bitwright.backends.cost_model import Work, total
from bitwright.calibration.static import Activation
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.edits import rotation
from bitwright.recipes.kernels.int8_matmul import QuantizedInput
from bitwright.recipes.kernels.per_token import PerToken
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Array, Layer
from bitwright.weights.rotation import BLOCK, rotate


class Rotated(PerToken):
    """A range for each rotated token. The weights are rotated alike, so the two rotations cancel."""

    name = "rotated"
    reason = "rotating its input spreads the outliers, which loses {gain} less than a fixed range"
    rotates = True
    for_decoding = True

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return super().takes(layer, smoothed) and layer.rows % BLOCK == 0

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        quantizing = super().input_work(layer, smoothed, values)
        rotating = {"batched product": BLOCK * values, "call": 4}
        return total([quantizing, rotating])

    def rounded(self, inputs: Array, observed: Activation) -> Array:
        rounded = super().rounded(rotate(inputs), observed)
        return rotate(rounded)  # the rotation is its own inverse

    def quantize(self, editor: Editor, inputs: Value, observed: Activation) -> QuantizedInput:
        return super().quantize(editor, rotation(editor, inputs), observed)
