"""Weights as they are, or in half precision."""

from dataclasses import dataclass

import numpy as np

from bitwright.graph.editor import Editor, Value
from bitwright.recipes.storage.base import Encoding, Form, Matrix, Storage
from bitwright.records import Array, Layer


@dataclass(frozen=True, eq=False)
class _Floats(Encoding):
    values: Array
    unit: np.float32

    def restore(self) -> Array:
        return np.asarray(self.values.astype(np.float32) * self.unit)

    def _widen(self, editor: Editor, values: Value) -> Value:
        return editor.cast(values) if self.unit == 1 else editor.op("Mul", editor.cast(values), self.unit)

    def floats(self, editor: Editor) -> Value:
        return self._widen(editor, editor.constant(self.values))

    def rows(self, editor: Editor, indices: Value) -> Value:
        table = editor.once(id(self), lambda: editor.constant(self.values))
        return self._widen(editor, editor.op("Gather", table, indices))


class Float32(Storage):
    quantized = False

    def recipe_name(self, kernel: str) -> str:
        return "float"

    def nbytes(self, layer: Layer) -> int:
        return layer.size * layer.itemsize

    def encode(self, matrix: Matrix) -> Encoding:
        return _Floats(matrix.values, np.float32(1))


class Weightless(Storage):
    """For a product of two activations."""

    gives, quantized = (Form.ACTIVATIONS,), False

    def nbytes(self, layer: Layer) -> int:
        return 0

    def encode(self, matrix: Matrix) -> Encoding:
        return _Floats(matrix.values, np.float32(1))


class Float16(Storage):
    quantized = False

    def recipe_name(self, kernel: str) -> str:
        return "float16"

    def nbytes(self, layer: Layer) -> int:
        return 2 * layer.size + 80

    def encode(self, matrix: Matrix) -> Encoding:
        """Times a power of two, where the weights would leave float16's range."""
        peak = np.abs(matrix.values[np.isfinite(matrix.values)]).max(initial=0)
        unit = np.float32(1 if peak == 0 or 2**-7 < peak <= 65504 else 2.0 ** (np.frexp(peak)[1] - 8))
        return _Floats((matrix.values / unit).astype(np.float16), unit)

    def error(self, matrix: Matrix) -> float:
        """Rounding to 11 significant bits."""
        power = np.square(matrix.values, dtype=np.float64).sum(axis=1)
        return 2.0**-22 / 6 * float(matrix.gptq.pivots @ power)
