"""Weights of 2 to 6 bits, with the standard operators that unpack them.

Two neighbouring codes make one symbol, stored in planes of 8, 4 and 2 bits, and one Gather turns a symbol
into both levels. The runtime keeps every step's result until it has folded them all, so planes are stored in
shapes that need no Reshape, and the chain is as short as it can be.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage
from bitwright.recipes.storage.int8 import ByColumn
from bitwright.records import Array, Layer
from bitwright.tensor.packing import pack_bits
from bitwright.tensor.rounding import to_codes
from bitwright.weights.codebook import BLOCK, MULTIPLIERS, Coded, levels, round_coded
from bitwright.weights.int8 import by_column

_PLANES = {4: (4,), 6: (4, 2), 8: (8,), 10: (8, 2), 12: (8, 4)}
# At the lowest widths GPTQ moves weights by much of their size, and layers' errors more than add up.
# Set by hand, from whole models' losses.
_OVERLOAD = {2: 2.0, 3: 1.4}
Select = Callable[[Array], Value]
"""Stores an array with one entry for each row, and gives the entries that are wanted."""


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
    """Some bits of each symbol, as int32 in their place. The last axes of `symbols` have length 2."""
    inner = (2,) * {8: 0, 4: 1, 2: 2}[bits]
    outer = symbols.shape[: symbols.ndim - len(inner)]
    packed = pack_bits(((symbols >> shift) & (2**bits - 1)).astype(np.uint8).reshape(-1), bits)
    indices = editor.cast(select(packed.reshape(outer)), ir.DataType.INT32)
    if not inner:
        return indices

    def table() -> Value:
        return editor.reshape(
            editor.op("Mul", _digits(editor, bits, 8 // bits), np.int32(2**shift)), -1, *inner
        )

    return editor.op("Gather", editor.once(("plane", bits, shift), table), indices)


def _first(editor: Editor, value: Value, columns: int, present: int) -> Value:
    return value if columns == present else editor.op("Slice", value, ints(0), ints(columns), ints(1))


def _levels(editor: Editor, coded: Coded, select: Select, *leading: int) -> Value:
    """Each weight's level. The axes after `leading` cover one block."""
    bits = coded.bits
    pairs = coded.codes[:, ::2] | coded.codes[:, 1::2].astype(np.uint16) << bits
    symbols, shift = None, 0
    for width in _PLANES[2 * bits]:
        plane = _plane(editor, select, pairs.reshape(*leading, BLOCK // 8, 2, 2), width, shift)
        symbols, shift = plane if symbols is None else editor.op("Add", symbols, plane), shift + width
    table = editor.once(("levels", bits), lambda: editor.op("Gather", levels(bits), _digits(editor, bits, 2)))
    return editor.op("Gather", table, symbols)


def _scales(editor: Editor, coded: Coded, select: Select) -> Value:
    """The nodes for `coded.scales()`."""
    rows, blocks = coded.picks.shape
    padded = np.pad(coded.picks, ((0, 0), (0, blocks % 2)))
    picks = editor.reshape(_plane(editor, select, padded.reshape(rows, -1, 2), 4, 0), -1, padded.shape[1])
    multipliers = editor.op("Gather", MULTIPLIERS, _first(editor, picks, blocks, padded.shape[1]))
    return editor.op("Mul", multipliers, editor.cast(select(coded.gain[:, None])))


@dataclass(frozen=True, eq=False)
class _Floats(Encoding):
    coded: Coded
    offset: Array | None = None
    """Added to every row: embedding tables have a large common part."""

    def restore(self) -> Array:
        coded = self.coded
        values = (coded.blocks() * coded.scales()[..., None]).reshape(coded.codes.shape)
        values = values[:, : len(coded.unit)] * coded.unit
        return np.asarray(values if self.offset is None else values + self.offset)

    def _decode(self, editor: Editor, select: Select) -> Value:
        coded, (rows, blocks) = self.coded, self.coded.picks.shape
        scales = editor.reshape(_scales(editor, coded, select), -1, blocks, 1, 1, 1, 1)
        values = editor.op("Mul", _levels(editor, coded, select, rows, blocks), scales)
        values = _first(editor, editor.reshape(values, -1, blocks * BLOCK), len(coded.unit), blocks * BLOCK)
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
        zero: dict[str, Any] = {"allowzero": 1} if editor.opset >= 14 else {}
        return editor.op("Reshape", self._decode(editor, select), shape, **zero)


@dataclass(frozen=True, eq=False)
class _Integers(IntegerEncoding):
    coded: Coded
    step: Array
    place: Array
    portable: bool
    """Spell out the rounding, since other runtimes do not fold QuantizeLinear or take a negative scale."""

    @property
    def scale(self) -> Array:
        return np.asarray(self.step[self.place // BLOCK] * self.coded.unit)

    def unpacked(self) -> ByColumn:
        codes = to_codes(self.coded.blocks(), (self.step / self.coded.scales())[..., None], -128, 127)
        whole = codes.astype(np.int8).reshape(self.coded.codes.shape).take(self.place, 1)
        return ByColumn(by_column(whole, self.scale))

    def restore(self) -> Array:
        return self.unpacked().restore()

    def _unpack(self, editor: Editor) -> Value:
        coded = self.coded
        divisors = editor.op("Div", self.step, _scales(editor, coded, editor.constant))
        values = _levels(editor, coded, editor.constant, coded.picks.size)
        if self.portable:
            values = editor.op("Div", values, editor.reshape(divisors, -1, 1, 1, 1, 1))
            codes = editor.cast(
                editor.op("Clip", editor.op("Round", values), np.float32(-128), np.float32(127)),
                ir.DataType.INT8,
            )
        else:
            zeros = editor.op("Expand", np.int8(0), ints(coded.picks.size))
            codes = editor.op("QuantizeLinear", values, editor.reshape(divisors, -1), zeros, axis=0)
        place = editor.cast(self.place.astype(np.min_scalar_type(len(self.place))), ir.DataType.INT32)
        return editor.op("Gather", editor.reshape(codes, *coded.codes.shape), place, axis=1)

    def integers(self, editor: Editor) -> Value:
        return editor.once((id(self), "codes"), lambda: self._unpack(editor))


class Packed(Storage):
    gives, unpacks = (Form.FLOATS, Form.INTEGERS), True

    def nbytes(self, layer: Layer) -> int:
        blocks, nodes = -(-layer.columns // BLOCK), 700 + 300 * len(_PLANES[2 * self.bits])
        return (
            layer.rows * (blocks * BLOCK * self.bits // 8 + -(-blocks // 2) + 2) + 6 * layer.columns + nodes
        )

    def encode(self, matrix: Matrix) -> Encoding:
        if matrix.layer.kind == "table":
            offset = matrix.values.mean(axis=0)
            return _Floats(round_coded(matrix.values - offset, self.bits, matrix.gptq), offset)
        coded = round_coded(matrix.values, self.bits, matrix.gptq, matrix.grid)
        if coded.step is None or coded.place is None:
            return _Floats(coded)
        return _Integers(coded, coded.step, coded.place, matrix.portable)

    def error(self, matrix: Matrix) -> float:
        return super().error(matrix) * (_OVERLOAD.get(self.bits, 1) if matrix.layer.sites else 1)
