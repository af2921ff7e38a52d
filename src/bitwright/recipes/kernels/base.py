"""What every kernel can answer, and the edits that kernels share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, Value, operand
from bitwright.recipes.empty import reshaped
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Encoding, Form, Storage
from bitwright.records import OLDEST_RUNTIME, Array, Layer, Site
from bitwright.weights.rotation import BLOCK, FACTORS, rotate_rows


@dataclass(frozen=True, eq=False)
class Encoded:
    layer: Layer
    weights: Encoding
    shift: Array | None = None
    """[columns]: the mean output that rounding took away, to be added to the bias."""
    factors: Array | None = None
    """[rows]: what the weights were multiplied by, and their input must be divided by."""
    rotated: bool = False
    """Whether they were then rotated, as their input must be."""

    def restore(self) -> Array:
        """[rows, columns]: what stands in for the float model's weights."""
        stored = rotate_rows(self.weights.restore()) if self.rotated else self.weights.restore()
        return stored if self.factors is None else stored / self.factors[:, None]


@dataclass(frozen=True)
class Kernel(ABC):
    name: ClassVar[str]
    """Its part of a recipe's name. Kernels for other layers or targets may share it."""
    operator: ClassVar[str]
    """What ONNX Runtime runs, once it has optimized the graph."""
    reason: ClassVar[str]
    """Why a layer would get it. {gain} is its gain in accuracy over the layer's first integer kernel."""
    reads: ClassVar[Form] = Form.INTEGERS
    domain: ClassVar[str] = ""
    smooths: ClassVar[bool] = True
    """Whether it pays a Mul for smoothing factors that could not be folded, if it reads int8."""
    rotates: ClassVar[bool] = False
    """Whether it rotates its input, and so reads rotated weights."""
    batch_invariant: ClassVar[bool] = True
    """Whether a sample's result is the same beside any others."""
    for_decoding: ClassVar[bool] = False
    """Whether it only pays in language models, which read weights for one token and have wild outliers."""
    unfolds_tables: ClassVar[bool] = False
    """Whether a table is widened at load too, and not row by row."""
    joint: ClassVar[bool] = False
    """Whether all its layers must be written in one call."""

    @abstractmethod
    def takes(self, layer: Layer, smoothed: Smoothed) -> bool: ...

    @abstractmethod
    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        """`alone` says that one layer stands in for a run of such layers, to be measured."""

    @abstractmethod
    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        """What it does for so many rows of input, or of a table."""

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        """What it does to an input of so many values: once, for all layers that read it with this kernel."""
        return {}

    def partners(self, layer: Layer, smoothed: Smoothed) -> list[Layer]:
        """The other layers that its one node computes: all of them have this kernel, or none."""
        return []

    def since(self, storage: Storage) -> tuple[int, int]:
        """The oldest ONNX Runtime that has it."""
        return OLDEST_RUNTIME

    def nbytes(self, layer: Layer) -> int:
        """What it adds to the storage's."""
        return 0

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> Array | float:
        """A floor under the int8 scale of each column."""
        return 0.0

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """What rounding the input costs. Only its ratio to that of the layer's other kernels counts."""
        return float(self.reads is not Form.FLOATS)


def present(editor: Editor, sites: tuple[Site, ...]) -> list[tuple[Site, ir.Node]]:
    """The sites that this graph has, with their nodes. A slice may have only some."""
    nodes = [(site, editor.values[site.output].producer()) for site in sites if site.output in editor.values]
    return [(site, node) for site, node in nodes if node is not None]


def corrected_bias(editor: Editor, site: Site, encoded: Encoded) -> Array | None:
    bias = None if site.bias is None else editor.array(editor.values[site.bias])
    if encoded.shift is None:
        return bias
    return np.asarray(encoded.shift if bias is None else bias + encoded.shift, np.float32)


def rotation(editor: Editor, x: Value) -> Value:
    """The nodes for `weights.rotation.rotate`."""

    def matrix() -> Value:
        outer, inner = FACTORS
        return editor.reshape(editor.op("Mul", outer[:, None, :, None], inner[:, None]), BLOCK, BLOCK)

    blocks = editor.op("MatMul", editor.reshape(x, -1, BLOCK), editor.once("hadamard", matrix))
    return reshaped(editor, blocks, editor.op("Shape", x))


def write_lookups(editor: Editor, encoded: Encoded) -> None:
    """Read an embedding from the one stored copy. A tied MatMul holds its rows as columns."""
    weights, factors = encoded.weights, encoded.factors
    read = weights.rows if encoded.layer.kind == "table" else weights.columns
    for _, node in present(editor, encoded.layer.lookups):
        if (rows := read(editor, operand(node, 1))) is not None:
            editor.rename_like(rows, node)
            rows = rotation(editor, rows) if encoded.rotated else rows
            editor.replace(node.outputs[0], rows if factors is None else editor.op("Div", rows, factors))
