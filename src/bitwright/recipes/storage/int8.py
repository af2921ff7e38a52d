"""One byte a weight, held as an `NdArrayQTensor`."""

from dataclasses import dataclass

import numpy as np

from bitwright.graph.editor import Editor, Value
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage, scaled_rows
from bitwright.records import Array, Layer
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.int8 import Grid, round_int8

_FAINT_ROW = 0.02  # such a row would keep the codes from -2 to 2


@dataclass(frozen=True, eq=False)
class ByColumn(IntegerEncoding):
    tensor: NdArrayQTensor

    @property
    def scale(self) -> Array:
        return self.tensor.qparams.scales.ravel()

    def restore(self) -> Array:
        return self.tensor.dequantize()

    def integers(self, editor: Editor) -> Value:
        return editor.once((id(self), "codes"), lambda: editor.constant(self.tensor.qtensor))

    def integers_in_layout(self, editor: Editor, layer: Layer) -> Value:
        return editor.constant(layer.from_matrix(self.tensor.qtensor))


@dataclass(frozen=True, eq=False)
class _RowScaled(Encoding):
    """For rows of very unequal size, such as the weights of raw features, which one grid cannot serve."""

    inner: Encoding
    factors: Array

    def restore(self) -> Array:
        return np.asarray(self.inner.restore() * self.factors[:, None])

    def floats(self, editor: Editor) -> Value:
        return editor.op("Mul", self.inner.floats(editor), self.factors[:, None])


@dataclass(frozen=True, eq=False)
class _ByRow(Encoding):
    """An embedding table, with a scale for each row."""

    tensor: NdArrayQTensor

    def restore(self) -> Array:
        return self.tensor.dequantize()

    def _stored(self, editor: Editor) -> list[Value]:
        parts = self.tensor.qtensor, self.tensor.qparams.scales.ravel()
        return editor.once(id(self), lambda: [editor.constant(part) for part in parts])

    def floats(self, editor: Editor) -> Value:
        codes, scale = self._stored(editor)
        return editor.op("Mul", editor.cast(codes), editor.reshape(scale, -1, 1))

    def rows(self, editor: Editor, indices: Value) -> Value:
        codes, scale = self._stored(editor)
        return scaled_rows(editor, codes, scale, indices)


def _uneven_rows(weights: Array) -> Array | None:
    """[rows]: each row's size beside its columns' peaks, if some rows would keep only a few codes."""
    sizes = np.abs(weights)
    sizes = (sizes / np.maximum(sizes.max(axis=0), 1e-30)).max(axis=1)
    live = sizes[sizes > 1e-12]
    if weights.shape[1] < 16 or not live.size or live.min() > _FAINT_ROW:
        return None
    return np.asarray(np.maximum(sizes, live.min()), np.float32)


class Int8(Storage):
    gives = (Form.FLOATS, Form.INTEGERS)

    def nbytes(self, layer: Layer) -> int:
        return layer.size + 4 * (layer.rows if layer.kind == "table" else layer.columns) + 150

    def encode(self, matrix: Matrix) -> Encoding:
        layer, weights, gptq, grid = matrix.layer, matrix.values, matrix.gptq, matrix.grid
        if layer.kind == "table":
            return _ByRow(NdArrayQTensor.quantize(weights, "q8s,block=row"))
        if grid is None and not layer.lookups and (sizes := _uneven_rows(weights)) is not None:
            grid = Grid.around(even := weights / sizes[:, None], paired=False)
            return _RowScaled(ByColumn(round_int8(even, grid, gptq.rescaled(1 / sizes))), sizes)
        return ByColumn(round_int8(weights, grid or Grid.around(weights, paired=False), gptq))
