"""Weights of 2 to 6 bits, which unpack to int8 as the model loads."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bitwright import tuning
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage, shaped_like
from bitwright.recipes.storage.int8 import ByColumn
from bitwright.recipes.storage.unpacking import SYMBOLS, Store, unpack
from bitwright.records import Array, Layer
from bitwright.weights.codebook import BLOCK, Coded, column_scales, round_coded
from bitwright.weights.int8 import Grid, by_column

# By width: the memory that unpacking a weight takes, over that of a 4-bit one. Counted from `unpack`'s steps.
_WORKING_ROOM = {2: 0.7, 3: 1.0, 4: 1.0, 5: 1.5, 6: 1.6}
# The bytes of a layer's nodes in a file, without and with a second plane of bits.
_NODE_BYTES = 580
_NODE_BYTES_WITH_UPPER_BITS = 730
# The 256 factors that a byte can stand for: eight to the octave, up to 1.
_OCTAVES = (2.0 ** np.arange(-31, 1)).astype(np.float32)[:, None]
_STEPS = (2.0 ** (np.arange(-7, 1) / 8)).astype(np.float32)
_POWERS = (_OCTAVES * _STEPS).ravel()


@dataclass(frozen=True, eq=False)
class _Factors:
    """Positive numbers, each stored as a byte."""

    codes: Array
    largest: np.float32

    @classmethod
    def above(cls, values: Array) -> "_Factors":
        """Round up, so that nothing that is divided by them overflows."""
        largest = np.float32(max(values.max(), 1e-27))
        return cls(np.searchsorted(_POWERS[:-1] * largest, values).astype(np.uint8), largest)

    @property
    def values(self) -> Array:
        return np.asarray(_POWERS[self.codes] * self.largest)

    def nodes(self, editor: Editor, store: Store) -> Value:
        powers = editor.once("powers", lambda: editor.reshape(editor.op("Mul", _OCTAVES, _STEPS), -1))
        codes = editor.cast(store(self.codes), ir.DataType.INT32)
        return editor.op("Mul", editor.op("Gather", powers, codes), self.largest)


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
            weights = 2 * self.coded.codes.size
            store_gated = editor.deferred(round(weights * _WORKING_ROOM[self.coded.bits]))
            return unpack(editor, self.coded, len(self.scale), editor.constant, store_gated)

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
        if self.offset is not None:
            values = values + self.offset
        return np.asarray(values)

    def floats(self, editor: Editor) -> Value:
        return self._with_row_factors(editor, self.inner.floats(editor), editor.constant)

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Only the rows asked for are unpacked, on each call, so the table stays small in memory too."""
        flat_indices = editor.reshape(indices, -1)
        columns = len(self.inner.scale)
        array_numbers = itertools.count()

        def store_and_look_up(array: Array) -> Value:
            """Every lookup of this table stores the same arrays in the same order, so they share them."""
            stored = editor.once((id(self), next(array_numbers)), lambda: editor.constant(array))
            return editor.op("Gather", stored, flat_indices)

        integers = unpack(editor, self.inner.coded, columns, store_and_look_up, store_and_look_up)
        values = editor.op("Mul", editor.cast(integers), self.inner.scales(editor))
        values = self._with_row_factors(editor, values, store_and_look_up)
        return shaped_like(editor, values, indices, columns)

    def _with_row_factors(self, editor: Editor, values: Value, store: Store) -> Value:
        scaled = editor.op("Mul", values, self.by_row.nodes(editor, store))
        if self.offset is None:
            return scaled
        return editor.op("Add", scaled, self.offset)


class Packed(Storage):
    """Pairs of weights as points of a spiral: see `weights.codebook`."""

    gives = (Form.FLOATS, Form.INTEGERS)
    unpacks = True

    def nbytes(self, layer: Layer) -> int:
        bits = int(self.bits)
        blocks = math.ceil(layer.columns / BLOCK)
        code_bytes = blocks * BLOCK * bits // 8
        pick_bytes = math.ceil(blocks / 2)
        per_row = code_bytes + pick_bytes + 1  # and the gain
        if not layer.sites:
            per_row += 1  # its factor
        per_column = 5 if layer.kind == "table" else 1  # a scale, and a table's float offset
        nodes = _NODE_BYTES_WITH_UPPER_BITS if SYMBOLS[bits].upper_bits else _NODE_BYTES
        return layer.rows * per_row + layer.columns * per_column + nodes

    @property
    def shared_bytes(self) -> int:
        return 1800 + (36 << int(self.bits))  # the codebook's nodes, and the spiral's parts

    def encode(self, matrix: Matrix) -> Encoding:
        if matrix.grid:
            return self._on_grid(matrix, matrix.grid)
        values = matrix.values
        offset = None
        if matrix.layer.kind == "table":
            offset = values.mean(axis=0)
            values = values - offset

        column_peaks = np.maximum(np.abs(values).max(axis=0), np.float32(1e-30))
        row_sizes = np.sqrt(np.square(values / column_peaks).mean(axis=1, keepdims=True))
        by_row = _Factors.above(row_sizes)
        even = replace(
            matrix, values=values / by_row.values, gptq=matrix.gptq.rescaled(1 / by_row.values[:, 0])
        )
        return _Floats(self._on_grid(even, Grid.around(even.values, paired=False)), by_row, offset)

    def _on_grid(self, matrix: Matrix, grid: Grid) -> _Integers:
        bits = int(self.bits)
        wanted_scales, spiky = column_scales(matrix.values, bits, grid)
        scales = _Factors.above(wanted_scales)
        grid = replace(grid, scale=scales.values)
        return _Integers(
            round_coded(matrix.values, bits, SYMBOLS[bits].run, matrix.gptq, grid, spiky), scales
        )

    def error(self, matrix: Matrix) -> float:
        overload = tuning.NARROW_OVERLOAD.get(int(self.bits), 1) if matrix.layer.sites else 1
        return super().error(matrix) * overload
