"""MatMulNBits: weights stay packed in memory, which suits decoding one token at a time."""

import math

from bitwright.backends.base import Version
from bitwright.backends.cost_model import Work
from bitwright.backends.onnx_runtime.versions import NBITS_INT8_COMPUTE, NBITS_SINCE
from bitwright.calibration.static import Activation
from bitwright.graph.editor import MICROSOFT, Editor, Value
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.matmul import MatMulKernel, Multiplied
from bitwright.recipes.storage.base import Form, Storage
from bitwright.recipes.storage.blocks import InBlocks
from bitwright.records import Array, Layer
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.blocks import code_bits, rows_per_block


class NBits(MatMulKernel):
    """The operator rounds its input to int8 by itself, with a scale for each block of each token."""

    name = "nbits"
    operator = "MatMulNBits"
    reason = "MatMulNBits suits it better than the int8 kernel"
    reads = Form.BLOCKS
    for_decoding = True

    def since(self, storage: Storage) -> Version:
        return NBITS_SINCE[code_bits(int(storage.bits))]

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        block_rows = rows_per_block(layer.rows)
        code_bytes = code_bits(int(storage.bits)) / 8
        bytes_per_weight = code_bytes + 4 / block_rows  # with its share of a float32 scale
        return {
            "nbits product": positions * layer.size,
            "quantize": positions * layer.rows,
            "byte": layer.size * bytes_per_weight,
            "call": 1,
        }

    def memory(self, layer: Layer, storage: Storage) -> int:
        """Loading holds the blocks that the operator reads, and the runtime's copy of them."""
        widening = code_bits(int(storage.bits)) / storage.bits
        return round(2 * widening * storage.nbytes(layer))

    def rounded(self, inputs: Array, observed: Activation) -> Array:
        block_rows = rows_per_block(inputs.shape[1])
        return NdArrayQTensor.quantize(inputs, f"q8s,block=1x{block_rows}").dequantize()

    def product(
        self, editor: Editor, inputs: Value, encoded: Encoded, bias: Array | None, observed: Activation
    ) -> Multiplied:
        layer = encoded.layer
        weights = encoded.weights
        assert isinstance(weights, InBlocks)
        packed, scales = weights.stored(editor)
        # Computed like the scales: with folding off, the kernel gives nonsense if only one is constant.
        if packed.const_value is not None:
            packed = editor.reshape(packed, layer.columns, math.ceil(layer.rows / weights.block_rows), -1)
        scales = editor.reshape(scales, -1)
        result = editor.op(
            self.operator,
            inputs,
            packed,
            scales,
            domain=MICROSOFT,
            K=layer.rows,
            N=layer.columns,
            bits=weights.bits,
            block_size=weights.block_rows,
            accuracy_level=NBITS_INT8_COMPUTE,
        )
        return Multiplied(result, bias)
