"""MatMul on the int8 kernel, with a range for its input that is found for each batch."""

import numpy as np

from bitwright.calibration.static import Activation, covering
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.int8_matmul import Int8MatMul, QuantizedInput
from bitwright.records import Array


class Dynamic(Int8MatMul):
    """Nothing is clipped, but a sample's result depends on the others in its batch."""

    name = "dynamic"
    operator = "DynamicQuantizeMatMul"
    reason = "a range for each batch loses less than a fixed one"
    batch_invariant = False
    range_passes = 0.4  # set by hand

    def rounded(self, inputs: Array, observed: Activation) -> Array:
        """The whole range that calibration saw stands in for a batch's."""
        params = covering(observed.stats.min, observed.stats.max)
        return np.asarray(params.dequantize(params.quantize(inputs)))

    def quantize(self, editor: Editor, inputs: Value, observed: Activation) -> QuantizedInput:
        codes, scale, zero_point = editor.node("DynamicQuantizeLinear", [inputs], 3, "").outputs
        return QuantizedInput(codes, scale, zero_point)
