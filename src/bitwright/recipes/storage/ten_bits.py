"""Ten bits a weight, for the layers that 8 bits harm and that float16 is wasted on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage
from bitwright.recipes.storage.int8 import ByColumn
from bitwright.records import Array, Layer
from bitwright.weights.int8 import by_column, round_finely

_STEPS = 4  # within one step of the int8 grid
_PER_BYTE = 4  # of the two low bits
_SHIFTS = 2 * np.arange(_PER_BYTE, dtype=np.uint8)
_WORKING_ROOM = 0.6  # the memory that unpacking a weight takes, over that of a 4-bit one
_NODE_BYTES = 600  # about what a layer's nodes take in a file


@dataclass(frozen=True, eq=False)
class _LowBits(IntegerEncoding):
    """Codes from 0 to 3, which are stored four to a byte and unpack to int8 at load."""

    codes: Array
    """[rows, columns]."""
    step: Array
    """[columns]."""

    @property
    def scale(self) -> Array:
        return self.step

    def restore(self) -> Array:
        return np.asarray(self.codes * self.step, np.float32)

    def integers(self, editor: Editor) -> Value:
        return _unpacked(editor, self.codes)

    def integers_in_layout(self, editor: Editor, layer: Layer) -> Value:
        return _unpacked(editor, layer.from_matrix(self.codes))


def _unpacked(editor: Editor, codes: Array) -> Value:
    """Store codes of any shape, and add the nodes that look each byte's four up in a table."""
    padded = np.pad(codes.ravel(), (0, -codes.size % _PER_BYTE)).astype(np.uint8)
    packed = np.bitwise_or.reduce(padded.reshape(-1, _PER_BYTE) << _SHIFTS, axis=1)
    by_byte = (np.arange(256)[:, None] >> _SHIFTS) % _STEPS
    table = editor.once("low bits", lambda: editor.constant(by_byte.astype(np.int8)))

    store_gated = editor.deferred(round(_WORKING_ROOM * codes.size))
    looked_up = editor.op("Gather", table, editor.cast(store_gated(packed), ir.DataType.INT32))
    if padded.size > codes.size:
        looked_up = editor.op("Slice", editor.reshape(looked_up, -1), ints(0), ints(codes.size))
    return editor.reshape(looked_up, *codes.shape)


@dataclass(frozen=True, eq=False)
class _TwoParts(Encoding):
    high: ByColumn
    low: _LowBits

    @property
    def parts(self) -> Sequence[IntegerEncoding]:
        return self.high, self.low

    def restore(self) -> Array:
        return np.asarray(self.high.restore() + self.low.restore())

    def floats(self, editor: Editor) -> Value:
        return editor.op("Add", self.high.floats(editor), self.low.floats(editor))


class TenBits(Storage):
    """An int8 code and two more bits. Browsers' runtimes have no 16-bit integers to hold both."""

    gives = (Form.SCALED,)
    unpacks = True

    def nbytes(self, layer: Layer) -> int:
        return layer.size + math.ceil(layer.size / _PER_BYTE) + 8 * layer.columns + _NODE_BYTES

    @property
    def shared_bytes(self) -> int:
        return 256 * _PER_BYTE

    def encode(self, matrix: Matrix) -> Encoding:
        assert matrix.grid is not None
        scale = matrix.grid.scale
        high, low = np.divmod(round_finely(matrix.values, scale, _STEPS, matrix.gptq), _STEPS)
        in_int8 = ByColumn(by_column(high.astype(np.int8), scale))
        return _TwoParts(in_int8, _LowBits(low.astype(np.int8), scale / np.float32(_STEPS)))
