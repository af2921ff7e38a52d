"""Weights of 2 to 6 bits, with the standard operators that unpack them.

Two neighbouring codes make one symbol, stored in planes of 8, 4 and 2 bits, and one Gather turns a symbol
into both levels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.numerics.packing import pack_bits
from bitwright.numerics.rounding import to_codes
from bitwright.recipes.encoding import Encoding, IntegerEncoding
from bitwright.records.batch import Array
from bitwright.weights.codebook import BLOCK, MULTIPLIERS, Coded, levels

_PLANES = {4: (4,), 6: (4, 2), 8: (8,), 10: (8, 2), 12: (8, 4)}
Select = Callable[[Array], Value]
"""Stores an array with one entry for each row, and gives the entries that are wanted."""


def nbytes(rows: int, columns: int, bits: int) -> int:
    blocks = -(-columns // BLOCK)
    nodes = 700 + 300 * len(_PLANES[2 * bits])
    return rows * (blocks * BLOCK * bits // 8 + -(-blocks // 2) + 2) + 6 * columns + nodes


def _digits(editor: Editor, bits: int, count: int) -> Value:
    """A table of every number's `count` digits of `bits` bits, the lowest first: computed, not stored."""

    def make() -> Value:
        numbers = editor.op("Range", np.int32(0), np.int32(2 ** (bits * count)), np.int32(1))
        shifted = editor.op(
            "Div", editor.reshape(numbers, -1, 1), 2 ** (bits * np.arange(count, dtype=np.int32))
        )
        return editor.op("Mod", shifted, np.int32(2**bits))

    return editor.once(("digits", bits, count), make)


def _plane(editor: Editor, select: Select, symbols: Array, bits: int, shift: int) -> Value:
    """Some bits of each symbol, as int32 in their place. Rows are padded to whole bytes."""
    packed = pack_bits(((symbols >> shift) & (2**bits - 1)).astype(np.uint8), bits)
    indices = editor.cast(select(packed), ir.DataType.INT32)
    if bits == 8:
        return indices
    table = digits = _digits(editor, bits, 8 // bits)
    if shift:
        table = editor.once(("plane", bits, shift), lambda: editor.op("Mul", digits, np.int32(2**shift)))
    return editor.reshape(editor.op("Gather", table, indices), -1, packed.shape[1] * 8 // bits)


def _first(editor: Editor, value: Value, columns: int, present: int) -> Value:
    return value if columns == present else editor.op("Slice", value, ints(0), ints(columns), ints(1))


def _normalised(editor: Editor, coded: Coded, select: Select) -> Value:
    """The nodes for `coded.normalised()`."""
    bits, blocks = coded.bits, coded.picks.shape[1]
    pairs = coded.codes[:, ::2] | coded.codes[:, 1::2].astype(np.uint16) << bits
    symbols, shift = None, 0
    for width in _PLANES[2 * bits]:
        plane = _plane(editor, select, pairs, width, shift)
        symbols, shift = plane if symbols is None else editor.op("Add", symbols, plane), shift + width
    table = editor.once(("levels", bits), lambda: editor.op("Gather", levels(bits), _digits(editor, bits, 2)))
    picks = _first(editor, _plane(editor, select, coded.picks, 4, 0), blocks, blocks + blocks % 2)
    scales = editor.op(
        "Mul", editor.op("Gather", MULTIPLIERS, picks), editor.cast(select(coded.gain[:, None]))
    )
    assert symbols is not None
    values = editor.op("Gather", table, editor.reshape(symbols, -1, BLOCK // 2))
    return editor.reshape(editor.op("Mul", values, editor.reshape(scales, -1, 1, 1)), -1, blocks * BLOCK)


@dataclass(frozen=True, eq=False)
class PackedFloats(Encoding):
    coded: Coded
    offset: Array | None = None
    """Added to every row: embedding tables have a large common part."""

    def restore(self) -> Array:
        values = self.coded.normalised()[:, : len(self.coded.unit)] * self.coded.unit
        return np.asarray(values if self.offset is None else values + self.offset)

    def _decode(self, editor: Editor, select: Select) -> Value:
        coded = self.coded
        values = _first(editor, _normalised(editor, coded, select), len(coded.unit), coded.codes.shape[1])
        values = editor.op("Mul", values, coded.unit)
        return values if self.offset is None else editor.op("Add", values, self.offset)

    def floats(self, editor: Editor) -> Value:
        return self._decode(editor, editor.constant)

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Only the rows asked for are unpacked, on each call, so the table stays small in memory too."""
        flat, turns = editor.reshape(indices, -1), iter(range(8))

        def select(array: Array) -> Value:
            return editor.op(
                "Gather", editor.once((id(self), next(turns)), lambda: editor.constant(array)), flat
            )

        shape = editor.op("Concat", editor.op("Shape", indices), ints(len(self.coded.unit)), axis=0)
        # Reshape reads a 0 as "copy this axis", unless it is told otherwise, which opset 13 cannot do.
        zero = {"allowzero": 1} if editor.opset >= 14 else {}
        return editor.op("Reshape", self._decode(editor, select), shape, **zero)


@dataclass(frozen=True, eq=False)
class PackedIntegers(IntegerEncoding):
    coded: Coded
    scale: Array

    @classmethod
    def of(cls, coded: Coded) -> "PackedIntegers":
        assert coded.step is not None
        return cls(coded, coded.step[: len(coded.unit)].astype(np.float32) * coded.unit)

    def whole(self) -> Array:
        assert self.coded.step is not None
        return to_codes(self.coded.normalised(), self.coded.step, -128, 127)[:, : len(self.scale)].astype(
            np.int8
        )

    def integers(self, editor: Editor) -> Value:
        def make() -> Value:
            width = self.coded.codes.shape[1]
            zeros = editor.op("Expand", np.int8(0), ints(width))
            values = _normalised(editor, self.coded, editor.constant)
            codes = editor.op("QuantizeLinear", values, editor.cast(self.coded.step), zeros, axis=1)
            return _first(editor, codes, len(self.scale), width)

        return editor.once((id(self), "codes"), make)
