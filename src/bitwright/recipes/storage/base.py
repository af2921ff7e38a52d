"""What every storage, and every matrix encoded in one, can answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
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

# What looking rows up in a table takes, for the cost model: passes over their values, and calls of nodes.
# Set by hand, for rows that are only cast and scaled, and for rows that are unpacked.
_CAST_PASSES = 1.2
_CAST_CALLS = 5
_UNPACK_PASSES = 4
_UNPACK_CALLS = 30
_UNPACK_INDICES = 0.4  # into a codebook, for each value


class Form(Enum):
    """How a storage hands its weights to a kernel."""

    FLOATS = "float32"
    INTEGERS = "int8, with a scale for each column"
    SCALED = "one or more such matrices, which are widened and added up"
    BLOCKS = "the runtime's packed blocks"
    ACTIVATIONS = "none: the kernel rounds an activation in their place"


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights to encode."""

    layer: Layer
    values: Array
    """[rows, columns], or some of them."""
    gptq: Gptq
    """How much each row matters, and how its rounding error is passed on to the others."""
    grid: Grid | None = None
    """The int8 grid that the values must land on, if the kernel reads integers."""


class Encoding(ABC):
    """An encoded matrix. The nodes that it adds are constant, so runtimes fold them at load."""

    @abstractmethod
    def restore(self) -> Array:
        """Return the values that its nodes compute, [rows, columns]."""

    @abstractmethod
    def floats(self, editor: Editor) -> Value:
        """Add the nodes that give the whole matrix, as float32 [rows, columns]."""

    @property
    def parts(self) -> Sequence["IntegerEncoding"]:
        """The int8 matrices that add up to it, if it was made for `Form.SCALED`."""
        raise NotImplementedError

    def floats_in_layout(self, editor: Editor, layer: Layer) -> Value:
        """Add the nodes that give the layer's own weight. Each that moves floats costs a copy at load."""
        return in_layout(editor, layer, self.floats(editor))

    def rows(self, editor: Editor, indices: Value) -> Value:
        """Add the nodes that give some rows as Gather would: float32 [*indices' shape, columns]."""
        whole = editor.once((id(self), "floats"), lambda: self.floats(editor))
        return editor.op("Gather", whole, indices)

    def columns(self, editor: Editor, indices: Value) -> Value | None:
        """Add the nodes that give some columns, each as a row.

        Returns:
            float32 [*indices' shape, rows], or None if they may as well be read from `floats`.
        """
        return None

    def unpacked(self) -> "Encoding":
        """Return what the runtime holds after folding, if writing that gives the same and loads sooner."""
        return self


class IntegerEncoding(Encoding):
    """An encoding that unfolds to int8 codes, with a scale for each column."""

    @property
    @abstractmethod
    def scale(self) -> Array:
        """float32 [columns]."""

    @abstractmethod
    def integers(self, editor: Editor) -> Value:
        """Add the nodes that give the codes, as int8 [rows, columns]."""

    @property
    def parts(self) -> Sequence["IntegerEncoding"]:
        return (self,)

    def scales(self, editor: Editor) -> Value:
        """Add the nodes that give `scale`."""
        return editor.constant(self.scale)

    def integers_in_layout(self, editor: Editor, layer: Layer) -> Value:
        """Add the nodes that give the codes in the shape of the layer's own weight."""
        return in_layout(editor, layer, self.integers(editor))

    def floats(self, editor: Editor) -> Value:
        # Not DequantizeLinear: runtimes keep that for fusing, and would run it on every call.
        codes = editor.cast(self.integers(editor))
        return editor.op("Mul", codes, self.scales(editor))

    def floats_in_layout(self, editor: Editor, layer: Layer) -> Value:
        if layer.kind not in ("conv", "constant") or layer.order[0] == 0:
            return super().floats_in_layout(editor, layer)
        # The weight's first axes are the matrix's columns.
        row_axes = layer.order.index(0)
        scales = editor.reshape(self.scales(editor), *layer.shape[:-row_axes], *[1] * row_axes)
        return editor.op("Mul", editor.cast(self.integers_in_layout(editor, layer)), scales)

    def columns(self, editor: Editor, indices: Value) -> Value:
        def transposed() -> Value:
            return editor.op("Transpose", self.integers(editor), perm=[1, 0])

        table = editor.once((id(self), "table"), transposed)
        return scaled_rows(editor, table, self.scales(editor), indices)


@dataclass(frozen=True)
class Storage(ABC):
    """One way to keep a weight in a file."""

    bits: float
    """For each weight. It is whole, unless rows differ."""
    gives: ClassVar[tuple[Form, ...]] = (Form.FLOATS,)
    """It makes a recipe with each kernel that reads one of these forms."""
    quantized: ClassVar[bool] = True
    """Whether it holds codes, which are fitted to the calibration set."""
    unpacks: ClassVar[bool] = False
    """Whether it is widened at load, which takes time and memory."""
    least_opset: ClassVar[int] = 0
    """What its nodes need, if that is more than every prepared graph has."""
    is_original: ClassVar[bool] = False
    """Whether it holds the weights as the float graph does, so that loading converts nothing."""
    starves_unread_rows: ClassVar[bool] = False
    """Whether it gives the fewest bits to the rows of a table that the calibration set never read."""

    @abstractmethod
    def nbytes(self, layer: Layer) -> int:
        """Count a layer's bytes in a file: exactly for the tensors, and roughly for the nodes around them."""

    @abstractmethod
    def encode(self, matrix: Matrix) -> Encoding:
        """Round a matrix. If it has a grid, the result is an `IntegerEncoding`, or has such `parts`."""

    @property
    def shared_bytes(self) -> int:
        """About what a file holds once for all layers in this storage, such as a codebook."""
        return 0

    def takes(self, layer: Layer) -> bool:
        """Whether it can hold this layer. A product of two activations has no weights to quantize."""
        return not (self.quantized and layer.product)

    def recipe_name(self, kernel: str) -> str:
        """Return what plans and reports call its recipe with the kernel of this name."""
        return f"{self.bits:g}bit-{kernel}"

    def lookup_work(self, positions: float, columns: int) -> Work:
        """Count what looking up `positions` rows of a table takes, if each has so many columns."""
        if not self.unpacks:
            return {"pass": _CAST_PASSES * positions * columns, "index": positions, "call": _CAST_CALLS}
        return {
            "pass": _UNPACK_PASSES * positions * columns,
            "index": positions * (1 + _UNPACK_INDICES * columns),
            "call": _UNPACK_CALLS,
        }

    def error(self, matrix: Matrix) -> float:
        """Estimate the squared error that encoding a matrix leaves in its layer's output.

        The pivots say what GPTQ would leave of each row's error.
        """
        difference = self.encode(matrix).restore() - matrix.values
        error_by_row = np.square(difference, dtype=np.float64).sum(axis=1)
        return float(matrix.gptq.pivots @ error_by_row)


def scaled_rows(editor: Editor, codes: Value, scale: Value, indices: Value) -> Value:
    """Add the nodes that look rows up in int8 `codes`, [rows, columns], which have a `scale`, [rows]."""
    row_scales = editor.op("Gather", scale, indices)
    row_scales = editor.op("Unsqueeze", row_scales, ints(-1))
    row_codes = editor.op("Gather", codes, indices)
    return editor.op("Mul", editor.cast(row_codes), row_scales)


def shaped_like(editor: Editor, rows: Value, indices: Value, columns: int) -> Value:
    """Reshape `rows`, [count, columns], to what Gather gives: [*indices' shape, columns]."""
    shape = editor.op("Concat", editor.op("Shape", indices), ints(columns), axis=0)
    return reshaped(editor, rows, shape)


def in_layout(editor: Editor, layer: Layer, matrix: Value) -> Value:
    """Add the nodes that turn a matrix, [rows, columns], back to the shape of the layer's own weight."""
    if layer.window:
        return _as_filters(editor, layer, matrix)
    ordered_shape = tuple(layer.shape[axis] for axis in layer.order)
    if len(ordered_shape) != 2 or ordered_shape[1] != layer.columns:
        matrix = editor.reshape(matrix, *ordered_shape)
    if list(layer.order) != sorted(layer.order):
        matrix = editor.op("Transpose", matrix, perm=np.argsort(layer.order).tolist())
    return matrix


def _as_filters(editor: Editor, layer: Layer, matrix: Value) -> Value:
    """The runtime moves one axis at a time about ten times as fast as all at once."""
    filters = editor.op("Transpose", matrix, perm=[1, 0])
    taps = math.prod(layer.shape[2:])
    if taps > 1:
        by_tap = editor.reshape(filters, layer.columns, taps, -1)
        filters = editor.op("Transpose", by_tap, perm=[0, 2, 1])
    return editor.reshape(filters, *layer.shape)
