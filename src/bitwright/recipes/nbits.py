"""MatMulNBits: weights stay packed in memory, which suits decoding one token at a time."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import MICROSOFT, Editor, Value, ints
from bitwright.recipes.encoding import Encoding
from bitwright.records.batch import Array
from bitwright.tensor.packing import pack_bits
from bitwright.weights.blocks import BLOCK

_INT8_COMPUTE = 4  # the operator's accuracy_level


@dataclass(frozen=True, eq=False)
class Blocks(Encoding):
    codes: Array
    scales: Array
    unit: np.float32
    bits: int

    @staticmethod
    def nbytes(rows: int, columns: int, bits: int) -> int:
        return -(-rows // BLOCK) * columns * (BLOCK * bits // 8 + 2) + 350

    def restore(self) -> Array:
        scales = np.repeat(self.scales.astype(np.float32) * self.unit, BLOCK, axis=0)
        return np.asarray(self.codes * scales[: len(self.codes)])

    def _stored(self, editor: Editor) -> tuple[Value, Value]:
        """Bytes by column, block and place, and scales by column and block."""

        def make() -> tuple[Value, Value]:
            padded = np.pad(self.codes.T, ((0, 0), (0, -len(self.codes) % BLOCK)))
            unsigned = (padded.astype(np.int16) + 2 ** (self.bits - 1)).astype(np.uint8)
            packed = pack_bits(unsigned.reshape(len(padded), -1, BLOCK), self.bits)
            return editor.constant(packed), editor.op("Mul", editor.cast(self.scales.T), self.unit)

        return editor.once(id(self), make)

    def _decode(self, editor: Editor, packed: Value, scales: Value) -> Value:
        """Any number of columns, each as a row."""
        digits = np.arange(256)[:, None] >> np.arange(0, 8, self.bits) & 2**self.bits - 1
        table = editor.cast((digits - 2 ** (self.bits - 1)).astype(np.int8))
        codes = editor.reshape(editor.op("Gather", table, editor.cast(packed, ir.DataType.INT32)), -1, BLOCK)
        values = editor.op("Mul", codes, editor.reshape(scales, -1, 1))
        padded = editor.reshape(values, -1, len(self.scales) * BLOCK)
        return editor.op("Slice", padded, ints(0), ints(len(self.codes)), ints(1))

    def floats(self, editor: Editor) -> Value:
        return editor.op("Transpose", self._decode(editor, *self._stored(editor)), perm=[1, 0])

    def columns(self, editor: Editor, indices: Value) -> Value:
        chosen = (editor.op("Gather", stored, indices) for stored in self._stored(editor))
        shape = editor.op("Concat", editor.op("Shape", indices), ints(len(self.codes)), axis=0)
        return editor.op("Reshape", self._decode(editor, *chosen), shape)

    def product(self, editor: Editor, x: Value) -> Value:
        packed, scales = self._stored(editor)
        rows, columns = self.codes.shape
        # Computed like the scales: with folding off, the kernel gives nonsense if only one is constant.
        packed = editor.reshape(packed, columns, len(self.scales), -1)
        return editor.op(
            *("MatMulNBits", x, packed, editor.reshape(scales, -1)),
            domain=MICROSOFT,
            K=rows,
            N=columns,
            bits=self.bits,
            block_size=BLOCK,
            accuracy_level=_INT8_COMPUTE,
        )
