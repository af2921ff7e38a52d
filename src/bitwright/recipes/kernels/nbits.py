"""MatMulNBits: weights stay packed in memory, which suits decoding one token at a time."""

from bitwright.backends.cost_model import Work
from bitwright.backends.onnx_runtime.versions import NBITS_INT8_COMPUTE, NBITS_SINCE
from bitwright.calibration.static import Activation
from bitwright.graph.editor import MICROSOFT, Editor, Value
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.matmul import MatMulKernel, Product
from bitwright.recipes.storage.base import Form, Storage
from bitwright.recipes.storage.blocks import InBlocks
from bitwright.records import Array, Layer
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.blocks import BLOCK


class NBits(MatMulKernel):
    name, operator, reads, for_decoding = "nbits", "MatMulNBits", Form.BLOCKS, True
    reason = "MatMulNBits suits it better than the int8 kernel"

    def since(self, storage: Storage) -> tuple[int, int]:
        return NBITS_SINCE[int(storage.bits)]

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        read = layer.size * (storage.bits / 8 + 4 / BLOCK)
        return {
            "nbits product": positions * layer.size,
            "quantize": positions * layer.rows,
            "byte": read,
            "call": 1,
        }

    def rounded(self, x: Array, seen: Activation) -> Array:
        return NdArrayQTensor.quantize(x, f"q8s,block=1x{BLOCK}").dequantize()

    def product(
        self, editor: Editor, x: Value, encoded: Encoded, bias: Array | None, seen: Activation
    ) -> Product:
        layer, weights = encoded.layer, encoded.weights
        assert isinstance(weights, InBlocks)
        packed, scales = weights.stored(editor)
        # Computed like the scales: with folding off, the kernel gives nonsense if only one is constant.
        packed = editor.reshape(packed, layer.columns, -(-layer.rows // BLOCK), -1)
        sizes = {"K": layer.rows, "N": layer.columns, "bits": weights.bits, "block_size": BLOCK}
        inputs = x, packed, editor.reshape(scales, -1)
        return editor.op(
            "MatMulNBits", *inputs, domain=MICROSOFT, **sizes, accuracy_level=NBITS_INT8_COMPUTE
        ), bias
