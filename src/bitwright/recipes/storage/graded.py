"""A vocabulary whose rows get bits by how often they are read."""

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

LEAST_ROWS = 4096  # smaller tables hold positions or types more often than words


@dataclass(frozen=True, eq=False)
class _Tiers(Encoding):
    tiers: tuple[Encoding, ...]
    ends: Array
    """[tiers]: where each ends, if their rows are laid end to end."""
    place: Array
    """[rows]: each row's place among those."""
    width: int

    def restore(self) -> Array:
        return np.asarray(np.concatenate([tier.restore() for tier in self.tiers])[self.place])

    def _places(self, editor: Editor, indices: Value | None = None) -> Value:
        digits = editor.once(id(self), lambda: editor.constant(to_bytes(self.place)))
        wanted = digits if indices is None else editor.op("Gather", digits, indices)
        return from_bytes(editor, wanted, bytes_for(len(self.place) - 1))

    def floats(self, editor: Editor) -> Value:
        whole = editor.op("Concat", *(tier.floats(editor) for tier in self.tiers), axis=0)
        return editor.op("Gather", whole, self._places(editor))

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Each distinct row is unpacked once. Sorted by place, those of one tier lie together."""
        distinct, _, inverse = editor.node("Unique", [self._places(editor, indices)], 3, "").outputs
        below = editor.op("Less", distinct, self.ends[:, None].astype(np.int64))
        stops = editor.op("ReduceSum", editor.cast(below, ir.DataType.INT64), ints(1), keepdims=0)
        parts, start, first = [], editor.constant(ints(0)), 0
        for number, (tier, end) in enumerate(zip(self.tiers, self.ends.tolist(), strict=True)):
            stop = editor.op("Gather", stops, ints(number))
            parts.append(
                tier.rows(
                    editor, editor.op("Sub", editor.op("Slice", distinct, start, stop), np.int64(first))
                )
            )
            start, first = stop, end
        found = editor.op("Gather", editor.op("Concat", *parts, axis=0), inverse)
        return shaped_like(editor, found, indices, self.width)


class Graded(Storage):
    """`bits` is the mean over the rows."""

    unpacks = True

    def takes(self, layer: Layer) -> bool:
        return layer.kind == "table" and layer.rows >= LEAST_ROWS

    def nbytes(self, layer: Layer) -> int:
        per_bit, index = layer.rows * -(-layer.columns // BLOCK) * BLOCK / 8, bytes_for(layer.rows - 1)
        wider = int((self.bits - 2) * per_bit) + layer.rows * index
        return Packed(2).nbytes(layer) + wider + (len(WIDTHS) - 1) * (5 * layer.columns + 1200)

    @property
    def shared_bytes(self) -> int:
        return Packed(4).shared_bytes

    def lookup_work(self, positions: float, columns: int) -> Work:
        """Tokens repeat, and the commonest are not packed."""
        return {**super().lookup_work(positions / 2, columns), "call": 30 * len(WIDTHS)}

    def encode(self, matrix: Matrix) -> Encoding:
        width = widths(matrix.gptq.pivots, self.bits)
        members = {bits: rows for bits in WIDTHS if len(rows := np.flatnonzero(width == bits))}
        tiers = tuple(
            (Int8 if bits == 8 else Packed)(bits).encode(
                replace(matrix, values=matrix.values[rows], gptq=Gptq.none(matrix.gptq.pivots[rows]))
            )
            for bits, rows in members.items()
        )
        ends, order = (
            np.cumsum([len(rows) for rows in members.values()]),
            np.concatenate(list(members.values())),
        )
        return _Tiers(tiers, ends, np.argsort(order), matrix.values.shape[1])
