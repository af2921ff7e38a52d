"""A vocabulary whose rows get bits by how often they are read."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, Value, ints
from bitwright.graph.passes.exact import bytes_for, from_bytes, to_bytes
from bitwright.recipes.storage.base import Encoding, Matrix, Storage, shaped_like
from bitwright.recipes.storage.int8 import Int8
from bitwright.recipes.storage.packed import Packed
from bitwright.records import Array, Layer
from bitwright.weights.codebook import BLOCK
from bitwright.weights.frequency import WIDTHS, widths
from bitwright.weights.gptq import Gptq

LEAST_ROWS = 4096
"""Of a vocabulary. Smaller tables hold positions or types more often than words."""

# What each tier after the first adds to a file: an offset and a scale for each column, and about so many
# bytes of nodes.
_TIER_BYTES_PER_COLUMN = 5
_TIER_NODE_BYTES = 1200
# For the cost model, set by hand. Tokens repeat, and the commonest are not packed.
_SHARE_UNPACKED = 0.5
_CALLS_PER_TIER = 30


@dataclass(frozen=True, eq=False)
class _Tiers(Encoding):
    """The rows of each width, encoded apart."""

    tiers: tuple[Encoding, ...]
    ends: Array
    """[tiers]: where each ends, if their rows are laid end to end."""
    places: Array
    """[rows]: each row's place among those."""
    column_count: int

    def restore(self) -> Array:
        end_to_end = np.concatenate([tier.restore() for tier in self.tiers])
        return np.asarray(end_to_end[self.places])

    def floats(self, editor: Editor) -> Value:
        tiers = [tier.floats(editor) for tier in self.tiers]
        end_to_end = editor.op("Concat", *tiers, axis=0)
        return editor.op("Gather", end_to_end, self._places_of(editor))

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Each distinct row is unpacked once. Sorted by place, those of one tier lie together."""
        places = self._places_of(editor, indices)
        distinct, _, inverse = editor.node("Unique", [places], 3, "").outputs
        is_before_end = editor.op("Less", distinct, self.ends[:, None].astype(np.int64))
        stops = editor.op("ReduceSum", editor.cast(is_before_end, ir.DataType.INT64), ints(1), keepdims=0)

        rows_by_tier = []
        first_places = [0, *self.ends.tolist()]
        start = editor.constant(ints(0))
        for number, tier in enumerate(self.tiers):
            stop = editor.op("Gather", stops, ints(number))
            places_in_tier = editor.op("Slice", distinct, start, stop)
            indices_in_tier = editor.op("Sub", places_in_tier, np.int64(first_places[number]))
            rows_by_tier.append(tier.rows(editor, indices_in_tier))
            start = stop
        distinct_rows = editor.op("Concat", *rows_by_tier, axis=0)
        rows = editor.op("Gather", distinct_rows, inverse)
        return shaped_like(editor, rows, indices, self.column_count)

    def _places_of(self, editor: Editor, indices: Value | None = None) -> Value:
        """The places of these rows, or of all. They are stored in as few bytes as hold them."""
        stored = editor.once(id(self), lambda: editor.constant(to_bytes(self.places)))
        if indices is not None:
            stored = editor.op("Gather", stored, indices)
        return from_bytes(editor, stored, bytes_for(len(self.places) - 1))


class Graded(Storage):
    """Rows of several widths in one table. `bits` is the mean over the rows."""

    unpacks = True
    starves_unread_rows = True

    def takes(self, layer: Layer) -> bool:
        return layer.kind == "table" and layer.rows >= LEAST_ROWS

    def nbytes(self, layer: Layer) -> int:
        at_two_bits = Packed(2).nbytes(layer)
        padded_columns = math.ceil(layer.columns / BLOCK) * BLOCK
        bytes_per_bit = layer.rows * padded_columns / 8
        wider_rows = int((self.bits - 2) * bytes_per_bit)
        places = layer.rows * bytes_for(layer.rows - 1)
        other_tiers = (len(WIDTHS) - 1) * (_TIER_BYTES_PER_COLUMN * layer.columns + _TIER_NODE_BYTES)
        return at_two_bits + wider_rows + places + other_tiers

    @property
    def shared_bytes(self) -> int:
        return Packed(4).shared_bytes

    def lookup_work(self, positions: float, columns: int) -> Work:
        work = dict(super().lookup_work(_SHARE_UNPACKED * positions, columns))
        work["call"] = _CALLS_PER_TIER * len(WIDTHS)
        return work

    def encode(self, matrix: Matrix) -> Encoding:
        frequencies = matrix.gptq.pivots
        width_of_row = widths(frequencies, self.bits)
        tiers = []
        rows_by_tier = []
        for bits in WIDTHS:
            rows = np.flatnonzero(width_of_row == bits)
            if not len(rows):
                continue
            storage = Int8(bits) if bits == 8 else Packed(bits)
            part = replace(matrix, values=matrix.values[rows], gptq=Gptq.none(frequencies[rows]))
            tiers.append(storage.encode(part))
            rows_by_tier.append(rows)
        ends = np.cumsum([len(rows) for rows in rows_by_tier])
        places = np.argsort(np.concatenate(rows_by_tier))
        return _Tiers(tuple(tiers), ends, places, matrix.values.shape[1])
