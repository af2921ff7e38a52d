"""The blocks that MatMulNBits reads, held as an `NdArrayQTensor`. They stay packed in memory."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.storage.base import Encoding, Form, Matrix, Storage, shaped_like
from bitwright.records import Array, Layer
from bitwright.tensor.packing import pack_bits
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.blocks import BLOCK, round_blocks


@dataclass(frozen=True, eq=False)
class InBlocks(Encoding):
    tensor: NdArrayQTensor
    """[columns, rows]."""
    unit: np.float32
    bits: int

    def restore(self) -> Array:
        return np.asarray(self.tensor.dequantize().T * self.unit)

    def stored(self, editor: Editor) -> tuple[Value, Value]:
        """Bytes as [columns, blocks, bytes of a block], and scales as [columns, blocks]."""

        def make() -> tuple[Value, Value]:
            padded = np.pad(self.tensor.qtensor, ((0, 0), (0, -self.tensor.shape[1] % BLOCK)))
            unsigned = (padded.astype(np.int16) + 2 ** (self.bits - 1)).astype(np.uint8)
            packed = editor.constant(pack_bits(unsigned.reshape(len(padded), -1, BLOCK), self.bits))
            return packed, editor.op("Mul", editor.cast(self.tensor.qparams.scales), self.unit)

        return editor.once(id(self), make)

    def _decode(self, editor: Editor, packed: Value, scales: Value) -> Value:
        """Any number of columns, each as a row."""
        digits = np.arange(256)[:, None] >> np.arange(0, 8, self.bits) & 2**self.bits - 1
        table, rows = editor.cast((digits - 2 ** (self.bits - 1)).astype(np.int8)), self.tensor.shape[1]
        codes = editor.reshape(editor.op("Gather", table, editor.cast(packed, ir.DataType.INT32)), -1, BLOCK)
        values = editor.op("Mul", codes, editor.reshape(scales, -1, 1))
        padded = editor.reshape(values, -1, rows + -rows % BLOCK)
        return editor.op("Slice", padded, ints(0), ints(rows), ints(1))

    def floats(self, editor: Editor) -> Value:
        return editor.op("Transpose", self._decode(editor, *self.stored(editor)), perm=[1, 0])

    def columns(self, editor: Editor, indices: Value) -> Value:
        chosen = (editor.op("Gather", stored, indices) for stored in self.stored(editor))
        return shaped_like(editor, self._decode(editor, *chosen), indices, self.tensor.shape[1])


class Blocks(Storage):
    gives = (Form.BLOCKS,)

    def nbytes(self, layer: Layer) -> int:
        return -(-layer.rows // BLOCK) * layer.columns * (BLOCK * int(self.bits) // 8 + 2) + 350

    def encode(self, matrix: Matrix) -> Encoding:
        return InBlocks(*round_blocks(matrix.values, int(self.bits), matrix.gptq), int(self.bits))
