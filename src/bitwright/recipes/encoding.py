"""What every way of storing a weight matrix can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bitwright.graph.editor import Editor, Value, ints
from bitwright.records.batch import Array


class Encoding(ABC):
    """A matrix of rows by columns. The nodes that it adds are constant, so runtimes fold them at load."""

    @abstractmethod
    def restore(self) -> Array:
        """The values that the nodes compute."""

    @abstractmethod
    def floats(self, editor: Editor) -> Value: ...

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Some of the rows, as Gather gives them."""
        return editor.op("Gather", editor.once((id(self), "floats"), lambda: self.floats(editor)), indices)


class IntegerEncoding(Encoding):
    """One that unfolds to int8 codes with a scale for each column."""

    scale: Array

    @abstractmethod
    def whole(self) -> Array: ...

    @abstractmethod
    def integers(self, editor: Editor) -> Value: ...

    def restore(self) -> Array:
        return np.asarray(self.whole() * self.scale)

    def floats(self, editor: Editor) -> Value:
        # Not DequantizeLinear: runtimes keep that for fusing, and would run it on every call.
        return editor.op("Mul", editor.cast(self.integers(editor)), self.scale)

    def columns(self, editor: Editor, indices: Value) -> Value:
        """Some of the columns, each as a row."""
        table = editor.once(
            (id(self), "table"), lambda: editor.op("Transpose", self.integers(editor), perm=[1, 0])
        )
        return scaled_rows(editor, table, editor.constant(self.scale), indices)


def scaled_rows(editor: Editor, codes: Value, scale: Value, indices: Value) -> Value:
    factors = editor.op("Unsqueeze", editor.op("Gather", scale, indices), ints(-1))
    return editor.op("Mul", editor.cast(editor.op("Gather", codes, indices)), factors)


@dataclass(frozen=True, eq=False)
class Int8(IntegerEncoding):
    codes: Array
    scale: Array

    @staticmethod
    def nbytes(rows: int, columns: int) -> int:
        return rows * columns + 4 * columns + 150

    def whole(self) -> Array:
        return self.codes

    def integers(self, editor: Editor) -> Value:
        return editor.once((id(self), "codes"), lambda: editor.constant(self.codes))


@dataclass(frozen=True, eq=False)
class RowScaled(Encoding):
    """For rows of very unequal size, such as the weights of raw features, which one grid cannot serve."""

    inner: Encoding
    factors: Array

    def restore(self) -> Array:
        return np.asarray(self.inner.restore() * self.factors[:, None])

    def floats(self, editor: Editor) -> Value:
        return editor.op("Mul", self.inner.floats(editor), self.factors[:, None])


@dataclass(frozen=True, eq=False)
class Int8Rows(Encoding):
    """An embedding table, with a scale for each row."""

    codes: Array
    scale: Array

    def restore(self) -> Array:
        return np.asarray(self.codes * self.scale[:, None])

    def _stored(self, editor: Editor) -> tuple[Value, Value]:
        return editor.once(id(self), lambda: (editor.constant(self.codes), editor.constant(self.scale)))

    def floats(self, editor: Editor) -> Value:
        codes, scale = self._stored(editor)
        return editor.op("Mul", editor.cast(codes), editor.reshape(scale, -1, 1))

    def rows(self, editor: Editor, indices: Value) -> Value:
        return scaled_rows(editor, *self._stored(editor), indices)


@dataclass(frozen=True, eq=False)
class Half(Encoding):
    """float16, times a power of two where the weights would leave its range."""

    values: Array
    unit: np.float32

    @classmethod
    def of(cls, weights: Array) -> "Half":
        peak = np.abs(weights[np.isfinite(weights)]).max(initial=0)
        unit = np.float32(1 if peak == 0 or 2**-7 < peak <= 65504 else 2.0 ** (np.frexp(peak)[1] - 8))
        return cls((weights / unit).astype(np.float16), unit)

    @staticmethod
    def nbytes(rows: int, columns: int) -> int:
        return 2 * rows * columns + 80

    def restore(self) -> Array:
        return np.asarray(self.values.astype(np.float32) * self.unit)

    def _widen(self, editor: Editor, values: Value) -> Value:
        return editor.cast(values) if self.unit == 1 else editor.op("Mul", editor.cast(values), self.unit)

    def floats(self, editor: Editor) -> Value:
        return self._widen(editor, editor.constant(self.values))

    def rows(self, editor: Editor, indices: Value) -> Value:
        table = editor.once(id(self), lambda: editor.constant(self.values))
        return self._widen(editor, editor.op("Gather", table, indices))
