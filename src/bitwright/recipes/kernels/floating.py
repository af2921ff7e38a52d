"""Float compute on small storage, which works for any operator."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.kernels.edits import correct_biases, write_lookups
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage
from bitwright.records import Layer

_RECURRENT = ("LSTM", "GRU", "RNN")
_PASSES_OVER_PATCHES = 0.5  # what copying them costs, by convolutions of 64 to 512 channels

# The copies of a weight at the peak of loading, when the process holds the file and the runtime a packed
# copy. From the peaks of chains of products and of convolutions.
_COPIES_OF_A_TABLE = 2  # as it is stored, since its rows are widened on each call
_COPIES_IF_UNCHANGED = 1.1
_FLOAT_COPIES_IF_CAST = 1.2
_FLOAT_COPIES_IF_SCALED = 2.1  # codes are cast and then scaled, and a pass of folding keeps both
# A tied embedding is widened, scaled and turned twice in one pass of folding, which keeps all four.
_FLOAT_COPIES_IF_TIED = 4


class Floating(Kernel):
    """The layer's own operator, on weights that are widened at load. A table is widened row by row."""

    name = "float"
    operator = ""
    reason = ""
    reads = Form.FLOATS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return True

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        if layer.kind == "table":
            return storage.lookup_work(positions, layer.columns)
        if layer.window and len(layer.window.kernel) != 2 and not layer.depthwise:
            return work_without_layout(layer, positions)
        has_bias_node = layer.kind == "matmul" and layer.sites[0].bias is not None
        bias_nodes = 1 if has_bias_node else 0
        return {
            _kind_of_work(layer): positions * layer.size,
            "byte": 4 * layer.size,
            "pass": bias_nodes * positions * layer.columns,
            "call": 1 + bias_nodes,
        }

    def memory(self, layer: Layer, storage: Storage) -> int:
        stored = storage.nbytes(layer)
        if layer.kind == "table":
            return _COPIES_OF_A_TABLE * stored
        if storage.is_original:
            return int(_COPIES_IF_UNCHANGED * stored)
        return stored + widened_bytes(layer, storage)

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer = encoded.layer
        original = editor.values.get(layer.weight)
        if original is None:
            return
        if encoded.shift is not None:
            correct_biases(editor, encoded)
        if not self.unfolds_tables:
            write_lookups(editor, encoded)
        if original.uses():
            widened = self.weight(editor, encoded)
            if layer.itemsize == 8:
                widened = editor.cast(widened, ir.DataType.DOUBLE)
            original.replace_all_uses_with(widened)

    def weight(self, editor: Editor, encoded: Encoded) -> Value:
        """Add the nodes that give the layer's own weight in float32."""
        return encoded.weights.floats_in_layout(editor, encoded.layer)


def work_without_layout(conv: Layer, positions: float) -> Work:
    """Count the work of a Conv whose weights the runtime does not lay out ahead: it multiplies patches."""
    is_pointwise = math.prod(conv.shape[2:]) == 1
    return {
        "float conv": positions * conv.size,
        "pass": 0 if is_pointwise else _PASSES_OVER_PATCHES * positions * conv.rows,
        "byte": 4 * conv.size,
        "call": 1,
    }


def widened_bytes(layer: Layer, storage: Storage) -> int:
    """Estimate the memory that a weight takes in floats while the runtime widens it at load."""
    if layer.lookups and layer.sites:
        copies: float = _FLOAT_COPIES_IF_TIED
    else:
        copies = _FLOAT_COPIES_IF_SCALED if storage.quantized else _FLOAT_COPIES_IF_CAST
    return int(layer.size * layer.itemsize * copies)


def _kind_of_work(layer: Layer) -> str:
    if layer.op in _RECURRENT:
        return "float step"
    if layer.depthwise:
        return "float depthwise"
    if layer.window:
        return "float conv"
    return "float product"
