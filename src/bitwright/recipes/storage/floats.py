"""Weights as they are, or in half precision."""

from dataclasses import dataclass

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.storage.base import Encoding, Form, Matrix, Storage
from bitwright.records import Array, Layer

_GATHER_PASSES = 0.3  # what copying a table's rows costs, in passes over their values. Set by hand
_CAST_BYTES = 80  # about what the node that widens float16 takes in a file

# Weights whose peak is outside this range are scaled, to a peak just under 2 to the power below.
_SMALLEST_HALF_PEAK = 2**-7  # under it, many of them would be subnormal
_LARGEST_HALF = 65504
_SCALED_PEAK_EXPONENT = 8
_HALF_RELATIVE_ERROR = 2.0**-22 / 6  # about the mean squared one, of rounding to 11 significant bits


@dataclass(frozen=True, eq=False)
class _Floats(Encoding):
    values: Array
    """[rows, columns], in the stored type."""
    unit: np.float32
    """A power of two, which they are multiplied by."""

    def restore(self) -> Array:
        return np.asarray(self.values.astype(np.float32) * self.unit)

    def floats(self, editor: Editor) -> Value:
        return self._widen(editor, editor.constant(self.values))

    def floats_in_layout(self, editor: Editor, layer: Layer) -> Value:
        return self._widen(editor, editor.constant(layer.from_matrix(self.values)))

    def rows(self, editor: Editor, indices: Value) -> Value:
        table = editor.once(id(self), lambda: editor.constant(self.values))
        return self._widen(editor, editor.op("Gather", table, indices))

    def _widen(self, editor: Editor, stored: Value) -> Value:
        widened = editor.cast(stored)
        if self.unit == 1:
            return widened
        return editor.op("Mul", widened, self.unit)


class Float32(Storage):
    """The float model's own weights."""

    quantized = False
    is_original = True

    def recipe_name(self, kernel: str) -> str:
        return "float"

    def nbytes(self, layer: Layer) -> int:
        return layer.size * layer.itemsize

    def lookup_work(self, positions: float, columns: int) -> Work:
        return {"pass": _GATHER_PASSES * positions * columns, "index": positions, "call": 1}

    def encode(self, matrix: Matrix) -> Encoding:
        return _Floats(matrix.values, np.float32(1))


class Float16(Storage):
    """Half precision, times a power of two where the weights would leave its range."""

    quantized = False

    def recipe_name(self, kernel: str) -> str:
        return "float16"

    def nbytes(self, layer: Layer) -> int:
        return 2 * layer.size + _CAST_BYTES

    def encode(self, matrix: Matrix) -> Encoding:
        unit = _unit_for_half(matrix.values)
        return _Floats((matrix.values / unit).astype(np.float16), unit)

    def error(self, matrix: Matrix) -> float:
        power_by_row = np.square(matrix.values, dtype=np.float64).sum(axis=1)
        return _HALF_RELATIVE_ERROR * float(matrix.gptq.pivots @ power_by_row)


class Weightless(Storage):
    """For a product of two activations, which has nothing to store."""

    gives = (Form.ACTIVATIONS,)
    quantized = False

    def nbytes(self, layer: Layer) -> int:
        return 0

    def encode(self, matrix: Matrix) -> Encoding:
        return _Floats(matrix.values, np.float32(1))


def _unit_for_half(weights: Array) -> np.float32:
    peak = np.abs(weights[np.isfinite(weights)]).max(initial=0)
    if peak == 0 or _SMALLEST_HALF_PEAK < peak <= _LARGEST_HALF:
        return np.float32(1)
    _, exponent = np.frexp(peak)
    return np.float32(2.0 ** (exponent - _SCALED_PEAK_EXPONENT))
