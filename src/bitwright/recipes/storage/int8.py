"""One byte a weight, held as an `NdArrayQTensor`."""

from dataclasses import dataclass

import numpy as np

from bitwright.graph.editor import Editor, Value
from bitwright.recipes.storage.base import Encoding, Form, IntegerEncoding, Matrix, Storage, scaled_rows
from bitwright.records import Array, Layer
from bitwright.tensor.qtensor import NdArrayQTensor
from bitwright.weights.int8 import Grid, round_int8

_NODE_BYTES = 150  # about what a layer's nodes take in a file

# When rows get scales of their own. A row's size is its largest share of a column's peak. Set by hand.
_FAINT_ROW = 0.02  # such a row would keep only the codes from -2 to 2
_DEAD_ROW = 1e-12  # such a row is taken for zeros
_LEAST_COLUMNS = 16  # with fewer, a float32 for each row would add over a quarter to the codes
_SMALLEST_PEAK = 1e-30  # keeps a column of zeros from a division by zero


@dataclass(frozen=True, eq=False)
class ByColumn(IntegerEncoding):
    """Codes with a scale for each column, which integer kernels read as they are."""

    tensor: NdArrayQTensor
    """[rows, columns]."""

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
    """[rows]."""

    def restore(self) -> Array:
        return np.asarray(self.inner.restore() * self.factors[:, None])

    def floats(self, editor: Editor) -> Value:
        return editor.op("Mul", self.inner.floats(editor), self.factors[:, None])


@dataclass(frozen=True, eq=False)
class _ByRow(Encoding):
    """An embedding table, with a scale for each row."""

    tensor: NdArrayQTensor
    """[rows, columns]."""

    def restore(self) -> Array:
        return self.tensor.dequantize()

    def floats(self, editor: Editor) -> Value:
        codes, scales = self._stored(editor)
        return editor.op("Mul", editor.cast(codes), editor.reshape(scales, -1, 1))

    def rows(self, editor: Editor, indices: Value) -> Value:
        codes, scales = self._stored(editor)
        return scaled_rows(editor, codes, scales, indices)

    def _stored(self, editor: Editor) -> tuple[Value, Value]:
        def store() -> tuple[Value, Value]:
            codes = editor.constant(self.tensor.qtensor)
            scales = editor.constant(self.tensor.qparams.scales.ravel())
            return codes, scales

        return editor.once(id(self), store)


class Int8(Storage):
    """Symmetric codes, with a scale for each row of a table and for each column of any other weight."""

    gives = (Form.FLOATS, Form.INTEGERS, Form.SCALED)

    def nbytes(self, layer: Layer) -> int:
        scales = layer.rows if layer.kind == "table" else layer.columns
        return layer.size + 4 * scales + _NODE_BYTES

    def encode(self, matrix: Matrix) -> Encoding:
        weights = matrix.values
        if matrix.layer.kind == "table":
            return _ByRow(NdArrayQTensor.quantize(weights, "q8s,block=row"))
        if matrix.grid is not None:
            return ByColumn(round_int8(weights, matrix.grid, matrix.gptq))

        # The kernel reads floats, so the grid is free. But a tied embedding is looked up in the codes.
        row_sizes = None if matrix.layer.lookups else _sizes_if_uneven(weights)
        if row_sizes is None:
            return ByColumn(round_int8(weights, Grid.around(weights, paired=False), matrix.gptq))
        even = weights / row_sizes[:, None]
        codes = round_int8(even, Grid.around(even, paired=False), matrix.gptq.rescaled(1 / row_sizes))
        return _RowScaled(ByColumn(codes), row_sizes)


def _sizes_if_uneven(weights: Array) -> Array | None:
    """[rows]: each row's size beside its columns' peaks. None unless some row would keep few codes."""
    if weights.shape[1] < _LEAST_COLUMNS:
        return None
    magnitudes = np.abs(weights)
    column_peaks = np.maximum(magnitudes.max(axis=0), _SMALLEST_PEAK)
    sizes = (magnitudes / column_peaks).max(axis=1)
    live_sizes = sizes[sizes > _DEAD_ROW]
    if not live_sizes.size or live_sizes.min() > _FAINT_ROW:
        return None
    return np.asarray(np.maximum(sizes, live_sizes.min()), np.float32)
