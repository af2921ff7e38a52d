"""The blocks that MatMulNBits reads, held as an `NdArrayQTensor`. They stay packed in memory."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.storage.base import Encoding, Form, Matrix, Storage, shaped_like
from bitwright.records import Array, Layer
from bitwright.tensor.packing import pack_bits
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.blocks import (
    GUEST_BITS_PER_HOST,
    HOSTS,
    code_bits,
    round_blocks,
    rows_per_block,
)

_SCALE_BYTES = 2  # a block's scale is a float16
_NODE_BYTES = 350  # about what a layer's nodes take in a file
_HOSTED_NODE_BYTES = 1100  # the same with those that spell out the guests
_UNPACKING_SHARE = 1 / 12  # about what a weight takes to unpack, of one from a codebook
_UINT8_ADD_SINCE = 14  # the opset


@dataclass(frozen=True, eq=False)
class InBlocks(Encoding):
    """A matrix with a scale for each `block_rows` rows of each column."""

    tensor: NdArrayQTensor
    """[columns, rows]."""
    unit: np.float32
    """A power of two, which the tensor's scales are multiplied by."""
    bits: int
    """Of the codes that the operator reads."""
    block_rows: int

    def restore(self) -> Array:
        values = self.tensor.dequantize()
        values *= self.unit
        return np.asarray(values.T)

    def stored(self, editor: Editor) -> tuple[Value, Value]:
        """Add the weights to a graph, once for all their readers.

        Returns:
            The packed codes, as uint8 [columns, blocks, bytes of a block], and float32 scales,
            [columns, blocks].
        """

        def store() -> tuple[Value, Value]:
            packed = self._store_codes(editor)
            scales = editor.cast(self.tensor.qparams.scales)
            return packed, editor.op("Mul", scales, self.unit)

        return editor.once(id(self), store)

    def floats(self, editor: Editor) -> Value:
        packed, scales = self.stored(editor)
        return editor.op("Transpose", self._decode(editor, packed, scales), perm=[1, 0])

    def columns(self, editor: Editor, indices: Value) -> Value:
        packed, scales = self.stored(editor)
        packed = editor.op("Gather", packed, indices)
        scales = editor.op("Gather", scales, indices)
        return shaped_like(editor, self._decode(editor, packed, scales), indices, self._row_count)

    @property
    def _row_count(self) -> int:
        return self.tensor.shape[1]

    @property
    def _padding(self) -> int:
        """The rows that fill up the last block."""
        return -self._row_count % self.block_rows

    @property
    def _zero_code(self) -> int:
        """The operator's codes are unsigned, and this one stands for 0."""
        return 1 << (self.bits - 1)

    def _store_codes(self, editor: Editor) -> Value:
        return editor.constant(self._packed_codes())

    def _packed_codes(self) -> Array:
        signed = np.pad(self.tensor.qtensor, ((0, 0), (0, self._padding)))
        unsigned = (signed.astype(np.int16) + self._zero_code).astype(np.uint8)
        return pack_bits(unsigned.reshape(len(unsigned), -1, self.block_rows), self.bits)

    def _codes_of_each_byte(self) -> Array:
        """int8 [256, codes in a byte]."""
        shifted = np.arange(256)[:, None] >> np.arange(0, 8, self.bits)
        unsigned = shifted & (2**self.bits - 1)
        return np.asarray(unsigned - self._zero_code, np.int8)

    def _decode(self, editor: Editor, packed: Value, scales: Value) -> Value:
        """Decode any number of columns with standard operators, to [count, rows]."""
        table = editor.cast(self._codes_of_each_byte())
        codes = editor.op("Gather", table, editor.cast(packed, ir.DataType.INT32))
        blocks = editor.reshape(codes, -1, self.block_rows)
        values = editor.op("Mul", blocks, editor.reshape(scales, -1, 1))
        padded = editor.reshape(values, -1, self._row_count + self._padding)
        return editor.op("Slice", padded, ints(0), ints(self._row_count), ints(1))


class _Hosted(InBlocks):
    """Stores three quarters of its 8-bit codes, whose low bits spell the rest: see `weights.blocks`."""

    def unpacked(self) -> InBlocks:
        return InBlocks(self.tensor, self.unit, self.bits, self.block_rows)

    def _store_codes(self, editor: Editor) -> Value:
        store = editor.deferred(round(_UNPACKING_SHARE * math.prod(self.tensor.shape)))
        quarters = np.split(self._packed_codes(), HOSTS + 1)
        hosts = [store(quarter) for quarter in quarters[:HOSTS]]

        def shifted(codes: Value, direction: str, bits: int) -> Value:
            return editor.op("BitShift", codes, np.uint8(bits), direction=direction)

        at_the_top = [shifted(host, "LEFT", self.bits - GUEST_BITS_PER_HOST) for host in hosts]
        guests = at_the_top[0]
        for place in range(1, HOSTS):
            in_place = shifted(at_the_top[place], "RIGHT", place * GUEST_BITS_PER_HOST)
            guests = editor.op("Add", guests, in_place)
        return editor.op("Concat", *hosts, guests, axis=0)


class Blocks(Storage):
    """Codes of 4 or 8 bits on an even grid, in the layout of MatMulNBits."""

    gives = (Form.BLOCKS,)
    encoding: ClassVar[type[InBlocks]] = InBlocks
    node_bytes: ClassVar[int] = _NODE_BYTES

    def nbytes(self, layer: Layer) -> int:
        block_rows = rows_per_block(layer.rows)
        blocks = math.ceil(layer.rows / block_rows) * layer.columns
        block_bytes = block_rows * int(self.bits) // 8 + _SCALE_BYTES
        return blocks * block_bytes + self.node_bytes

    def encode(self, matrix: Matrix) -> Encoding:
        bits = int(self.bits)
        block_rows = rows_per_block(matrix.layer.rows)
        tensor, unit = round_blocks(matrix.values, bits, matrix.gptq, block_rows)
        return self.encoding(tensor, unit, code_bits(bits), block_rows)


class HostedBlocks(Blocks):
    """Weights of 6 bits, which a few shifts widen to the operator's 8 as the model loads."""

    unpacks = True
    least_opset = _UINT8_ADD_SINCE
    encoding = _Hosted
    node_bytes = _HOSTED_NODE_BYTES

    def takes(self, layer: Layer) -> bool:
        return super().takes(layer) and layer.columns % (HOSTS + 1) == 0
