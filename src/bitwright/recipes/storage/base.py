"""What every storage, and every matrix encoded in one, can answer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, Value, ints
from bitwright.recipes.empty import reshaped
from bitwright.records import Array, Layer
from bitwright.weights.gptq import Gptq
from bitwright.weights.int8 import Grid


class Form(Enum):
    """How a storage hands its weights to a kernel."""

    FLOATS = "float32"
    INTEGERS = "int8, with a scale for each column"
    BLOCKS = "the runtime's packed blocks"
    ACTIVATIONS = "none: the kernel rounds an activation in their place"


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights to encode."""

    layer: Layer
    values: Array
    """[rows, columns], or some of them."""
    gptq: Gptq
    grid: Grid | None = None
    """The int8 grid that the values must land on, if the kernel reads integers."""


class Encoding(ABC):
    """An encoded matrix. The nodes that it adds are constant, so runtimes fold them at load."""

    @abstractmethod
    def restore(self) -> Array:
        """[rows, columns]: the values that the nodes compute."""

    @abstractmethod
    def floats(self, editor: Editor) -> Value: ...

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Some of the rows, as Gather gives them."""
        return editor.op("Gather", editor.once((id(self), "floats"), lambda: self.floats(editor)), indices)

    def columns(self, editor: Editor, indices: Value) -> Value | None:
        """Some of the columns, each as a row; None if they may as well be read from the floats."""
        return None

    def unpacked(self) -> "Encoding":
        """What the runtime holds after folding, if writing that gives the same and loads sooner."""
        return self


class IntegerEncoding(Encoding):
    """One that unfolds to int8 codes."""

    @property
    @abstractmethod
    def scale(self) -> Array:
        """[columns]."""

    @abstractmethod
    def integers(self, editor: Editor) -> Value:
        """[rows, columns]."""

    def scales(self, editor: Editor) -> Value:
        return editor.constant(self.scale)

    def integers_in_layout(self, editor: Editor, layer: Layer) -> Value:
        return in_layout(editor, layer, self.integers(editor))

    def floats(self, editor: Editor) -> Value:
        # Not DequantizeLinear: runtimes keep that for fusing, and would run it on every call.
        return editor.op("Mul", editor.cast(self.integers(editor)), self.scales(editor))

    def columns(self, editor: Editor, indices: Value) -> Value:
        table = editor.once(
            (id(self), "table"), lambda: editor.op("Transpose", self.integers(editor), perm=[1, 0])
        )
        return scaled_rows(editor, table, self.scales(editor), indices)


def scaled_rows(editor: Editor, codes: Value, scale: Value, indices: Value) -> Value:
    factors = editor.op("Unsqueeze", editor.op("Gather", scale, indices), ints(-1))
    return editor.op("Mul", editor.cast(editor.op("Gather", codes, indices)), factors)


def shaped_like(editor: Editor, rows: Value, indices: Value, columns: int) -> Value:
    """From [count, columns] to what Gather gives for these indices."""
    return reshaped(editor, rows, editor.op("Concat", editor.op("Shape", indices), ints(columns), axis=0))


def in_layout(editor: Editor, layer: Layer, matrix: Value) -> Value:
    """From [rows, columns] back to the weight's own shape."""
    if layer.window:  # the runtime moves one axis at a time about ten times as fast as all at once
        matrix, taps = editor.op("Transpose", matrix, perm=[1, 0]), math.prod(layer.shape[2:])
        if taps > 1:
            matrix = editor.op("Transpose", editor.reshape(matrix, layer.columns, taps, -1), perm=[0, 2, 1])
        return editor.reshape(matrix, *layer.shape)
    if len(layer.shape) != 2 or layer.columns != layer.shape[layer.order[1]]:
        matrix = editor.reshape(matrix, *(layer.shape[axis] for axis in layer.order))
    if list(layer.order) != sorted(layer.order):
        matrix = editor.op("Transpose", matrix, perm=np.argsort(layer.order).tolist())
    return matrix


@dataclass(frozen=True)
class Storage(ABC):
    bits: float
    """Whole, unless rows differ."""
    gives: ClassVar[tuple[Form, ...]] = (Form.FLOATS,)
    quantized: ClassVar[bool] = True
    """Whether it holds codes, which are fitted to the calibration set."""
    unpacks: ClassVar[bool] = False
    """Whether it is widened at load, which takes time and memory."""

    @abstractmethod
    def nbytes(self, layer: Layer) -> int:
        """Exact for the tensors, and approximate for the nodes around them."""

    @abstractmethod
    def encode(self, matrix: Matrix) -> Encoding: ...

    @property
    def shared_bytes(self) -> int:
        """About what a file holds once for all layers in this storage, such as a codebook."""
        return 0

    def lookup_work(self, positions: float, columns: int) -> Work:
        """To read so many rows of a table."""
        passes, calls = (4, 30) if self.unpacks else (1.2, 5) if self.bits < 32 else (0.3, 1)
        return {
            "pass": passes * positions * columns,
            "index": positions * (1 + self.unpacks * 0.4 * columns),
            "call": calls,
        }

    def takes(self, layer: Layer) -> bool:
        return not (self.quantized and layer.product)

    def recipe_name(self, kernel: str) -> str:
        return f"{self.bits:g}bit-{kernel}"

    def error(self, matrix: Matrix) -> float:
        """The squared error in the layer's output: the pivots say what GPTQ would leave of each row's."""
        lost = self.encode(matrix).restore() - matrix.values
        return float(matrix.gptq.pivots @ np.square(lost, dtype=np.float64).sum(axis=1))
