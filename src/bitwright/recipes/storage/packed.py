"""Weights of 2 to 6 bits, with the standard operators that unpack them straight to int8.

One or two codes make a symbol, stored as a byte and the bits left over, and one Gather turns it and its
block's size into two or four weights. The runtime keeps every step's result until its pass of folding ends,
and pays for each index and each short broadcast. So the chain is short and narrow, and blocks are dealt
across a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage, shaped_like
from bitwright.recipes.storage.int8 import ByColumn
from bitwright.records import Array, Layer
from bitwright.tensor.packing import pack_bits
from bitwright.weights.codebook import (
    BLOCK,
    OFFSETS,
    SIZES,
    Coded,
    column_scales,
    in_order,
    round_coded,
    spiral_parts,
)
from bitwright.weights.int8 import Grid, by_column

# By width: the weights in a symbol, and its bits beyond a byte.
_SYMBOLS = {2: (4, 0), 3: (4, 4), 4: (2, 0), 5: (2, 2), 6: (2, 4)}
# At the lowest widths GPTQ moves weights by much of their size, and layers' errors more than add up.
# Set by hand, from whole models' losses.
_OVERLOAD = {2: 1.5, 3: 1.1}
# By width: the memory that unpacking a weight takes, over that of a 4-bit one. Counted from the steps below.
_WORKING_ROOM = {2: 0.7, 3: 1.0, 4: 1.0, 5: 1.5, 6: 1.6}
_OCTAVES = (2.0 ** np.arange(-31, 1)).astype(np.float32)[:, None]
_STEPS = (2.0 ** (np.arange(-7, 1) / 8)).astype(np.float32)
_POWERS = (_OCTAVES * _STEPS).ravel()
_INT32 = ir.DataType.INT32
Select = Callable[[Array], Value]
"""Stores an array with one entry for each row, and gives the entries that are wanted."""


@dataclass(frozen=True, eq=False)
class _Factors:
    """Positive numbers, each a byte: rounded up to eight to the octave."""

    codes: Array
    largest: np.float32

    @classmethod
    def above(cls, values: Array) -> "_Factors":
        largest = np.float32(max(values.max(), 1e-27))
        return cls(np.searchsorted(_POWERS[:-1] * largest, values).astype(np.uint8), largest)

    @property
    def values(self) -> Array:
        return np.asarray(_POWERS[self.codes] * self.largest)

    def nodes(self, editor: Editor, select: Select) -> Value:
        powers = editor.once("powers", lambda: editor.reshape(editor.op("Mul", _OCTAVES, _STEPS), -1))
        chosen = editor.op("Gather", powers, editor.cast(select(self.codes), _INT32))
        return editor.op("Mul", chosen, self.largest)


def _digits(editor: Editor, bits: int, count: int) -> Value:
    """[numbers, count]: every number's digits of `bits` bits, the lowest first. Computed, not stored."""

    def make() -> Value:
        numbers = editor.op("Range", np.int32(0), np.int32(2 ** (bits * count)), np.int32(1))
        shifted = editor.op(
            "Div", editor.reshape(numbers, -1, 1), 2 ** (bits * np.arange(count, dtype=np.int32))
        )
        return editor.op("Mod", shifted, np.int32(2**bits))

    return editor.once(("digits", bits, count), make)


def _codebook(editor: Editor, bits: int) -> Value:
    """int8 [sizes * symbols, weights in a symbol]."""
    real, along, imaginary, across, middles, rise, place = spiral_parts(bits)
    turns = editor.op("Add", editor.op("Mul", real, along), editor.op("Mul", imaginary, across))
    points = editor.op(
        "Mul", turns, editor.op("Sqrt", editor.op("Add", middles, editor.op("Mul", rise, place)))
    )
    points = editor.op("Round", editor.op("Mul", editor.reshape(points, -1), SIZES[:, None]))
    book = editor.cast(editor.op("Clip", points, np.float32(-127), np.float32(127)), ir.DataType.INT8)
    if _SYMBOLS[bits][0] == 4:
        book = editor.op(
            "Gather", editor.reshape(book, len(SIZES), -1, 2), _digits(editor, 2 * bits, 2), axis=1
        )
    return editor.reshape(book, -1, _SYMBOLS[bits][0])


def _upper_places(editor: Editor, upper: int) -> Value:
    """[sizes * 256, symbols in a byte]: from a size and a byte of upper bits to places in the codebook."""
    sizes = np.arange(len(SIZES), dtype=np.int32)[:, None, None] << upper
    places = editor.op("Mul", editor.op("Add", _digits(editor, upper, 8 // upper), sizes), np.int32(256))
    return editor.reshape(places, -1, 8 // upper)


def _columns(editor: Editor, value: Value, wanted: int, present: int) -> Value:
    value = editor.reshape(value, -1, present)
    return value if wanted == present else editor.op("Slice", value, ints(0), ints(wanted), ints(1))


def _sizes(editor: Editor, coded: Coded, select: Select) -> Value:
    """[rows, 1, blocks]: each block's size, times 256."""
    blocks = coded.picks.shape[1]
    offsets = editor.once("offsets", lambda: editor.op("Gather", 256 * OFFSETS, _digits(editor, 4, 2)))
    picks = editor.op("Gather", offsets, editor.cast(select(pack_bits(coded.picks, 4)[:, None]), _INT32))
    if blocks % 2:
        picks = _columns(editor, picks, blocks, blocks + 1)
    gain = editor.cast(select(coded.gain.astype(np.uint8)[:, None, None]), _INT32)
    return editor.op("Add", editor.reshape(picks, -1, 1, blocks), editor.op("Mul", gain, np.int32(256)))


def _unpack(editor: Editor, coded: Coded, columns: int, select: Select, planes: Select) -> Value:
    """int8 [rows, columns]. `planes` stores the large arrays, and `select` the others."""
    bits, (width, upper) = coded.bits, _SYMBOLS[coded.bits]
    symbols = coded.codes if width == 2 else coded.codes[..., ::2] | coded.codes[..., 1::2] << 2 * bits
    symbols = in_order(symbols, coded.run // width)
    lead = pack_bits((symbols >> 8).astype(np.uint8).ravel(), upper) if upper else symbols.astype(np.uint8)
    places = editor.op(
        "Add", editor.cast(planes(lead.reshape(symbols.shape[:3])), _INT32), _sizes(editor, coded, select)
    )
    if upper:
        places = editor.op(
            "Gather", editor.once(("upper", upper), lambda: _upper_places(editor, upper)), places
        )
        places = editor.op("Add", places, editor.cast(planes(symbols.astype(np.uint8)), _INT32))
    weights = editor.op("Gather", editor.once(("codebook", bits), lambda: _codebook(editor, bits)), places)
    weights = _columns(editor, weights, columns, coded.picks.shape[1] * BLOCK)
    if not coded.spiky.size:
        return weights
    exact = select(coded.exact)
    places = editor.op("Expand", coded.spiky.astype(np.int32), editor.op("Shape", exact))
    return editor.op("ScatterElements", weights, places, exact, axis=1)


@dataclass(frozen=True, eq=False)
class _Integers(IntegerEncoding):
    coded: Coded
    by_column: _Factors

    @property
    def scale(self) -> Array:
        return self.by_column.values

    def scales(self, editor: Editor) -> Value:
        return editor.once((id(self), "scales"), lambda: self.by_column.nodes(editor, editor.constant))

    def unpacked(self) -> ByColumn:
        return ByColumn(by_column(self.coded.integers(len(self.scale)), self.scale))

    def restore(self) -> Array:
        return np.asarray(self.coded.integers(len(self.scale)) * self.scale)

    def integers(self, editor: Editor) -> Value:
        def make() -> Value:
            planes = editor.deferred(round(self.coded.codes.size * 2 * _WORKING_ROOM[self.coded.bits]))
            return _unpack(editor, self.coded, len(self.scale), editor.constant, planes)

        return editor.once((id(self), "codes"), make)


@dataclass(frozen=True, eq=False)
class _Floats(Encoding):
    """With a factor for each row too, so that int8 holds rows of any size."""

    inner: _Integers
    by_row: _Factors
    offset: Array | None = None
    """[columns], added to every row: embedding tables have a large common part."""

    def restore(self) -> Array:
        values = self.inner.restore() * self.by_row.values
        return np.asarray(values if self.offset is None else values + self.offset)

    def _finish(self, editor: Editor, values: Value, select: Select) -> Value:
        values = editor.op("Mul", values, self.by_row.nodes(editor, select))
        return values if self.offset is None else editor.op("Add", values, self.offset)

    def floats(self, editor: Editor) -> Value:
        return self._finish(editor, self.inner.floats(editor), editor.constant)

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Only the rows asked for are unpacked, on each call, so the table stays small in memory too."""
        flat, turns, columns = editor.reshape(indices, -1), iter(range(8)), len(self.inner.scale)

        def select(array: Array) -> Value:
            return editor.op(
                "Gather", editor.once((id(self), next(turns)), lambda: editor.constant(array)), flat
            )

        values = editor.cast(_unpack(editor, self.inner.coded, columns, select, select))
        values = self._finish(editor, editor.op("Mul", values, self.inner.scales(editor)), select)
        return shaped_like(editor, values, indices, columns)


class Packed(Storage):
    gives, unpacks = (Form.FLOATS, Form.INTEGERS), True

    def nbytes(self, layer: Layer) -> int:
        blocks, nodes = -(-layer.columns // BLOCK), 730 if _SYMBOLS[int(self.bits)][1] else 580
        by_row = blocks * BLOCK * int(self.bits) // 8 + -(-blocks // 2) + 1 + (not layer.sites)
        return layer.rows * by_row + layer.columns * (5 if layer.kind == "table" else 1) + nodes

    @property
    def shared_bytes(self) -> int:
        return 1800 + (36 << int(self.bits))

    def _on_grid(self, matrix: Matrix, grid: Grid) -> _Integers:
        bits, (width, upper) = int(self.bits), _SYMBOLS[int(self.bits)]
        wanted, spiky = column_scales(matrix.values, bits, grid)
        scales = _Factors.above(wanted)
        run = width * (8 // upper if upper else 1)  # the weights that one leading byte serves
        return _Integers(
            round_coded(matrix.values, bits, run, matrix.gptq, replace(grid, scale=scales.values), spiky),
            scales,
        )

    def encode(self, matrix: Matrix) -> Encoding:
        if matrix.grid:
            return self._on_grid(matrix, matrix.grid)
        offset = matrix.values.mean(axis=0) if matrix.layer.kind == "table" else None
        values = matrix.values if offset is None else matrix.values - offset
        peaks = np.maximum(np.abs(values).max(axis=0), np.float32(1e-30))
        by_row = _Factors.above(np.sqrt(np.square(values / peaks).mean(axis=1, keepdims=True)))
        even = replace(
            matrix, values=values / by_row.values, gptq=matrix.gptq.rescaled(1 / by_row.values[:, 0])
        )
        return _Floats(self._on_grid(even, Grid.around(even.values, paired=False)), by_row, offset)

    def error(self, matrix: Matrix) -> float:
        return super().error(matrix) * (_OVERLOAD.get(int(self.bits), 1) if matrix.layer.sites else 1)
