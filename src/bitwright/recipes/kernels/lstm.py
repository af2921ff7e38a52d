"""LSTM on the runtime's DynamicQuantizeLSTM, which finds a range for the input and for each step's state."""

from collections.abc import Sequence

import numpy as np
import onnx

from bitwright.backends.cost_model import Work
from bitwright.graph import protos
from bitwright.graph.editor import MICROSOFT, Editor, Value
from bitwright.model.prepared import Prepared
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Array, Layer
from bitwright.tensor.rounding import to_codes
from bitwright.weights.int8 import PAIR_LIMIT

_SCALES = 8  # the place of the first of four inputs that LSTM does not have


def _reader(layer: Layer, prepared: Prepared) -> onnx.NodeProto | None:
    """The LSTM whose W or R this is, if both are constants that nothing else reads."""
    model = prepared.graph_of(layer).proto
    nodes = list(protos.all_nodes(model)) if layer.op == "LSTM" and layer.itemsize == 4 else []
    node = next((node for node in nodes if node.op_type == "LSTM" and layer.weight in node.input[1:3]), None)
    if node is None or any(attribute.name == "layout" and attribute.i for attribute in node.attribute):
        return None
    read = [name for other in nodes for name in other.input if name in node.input[1:3]]
    constants = {tensor.name for tensor in model.graph.initializer}
    return node if len(read) == 2 and constants.issuperset(read) else None


def _operands(editor: Editor, weight: Array, encoded: Encoded | None) -> list[Value]:
    """From [directions, gates, inputs] to codes with those two swapped, their scales and zero points."""
    if encoded is None:  # too small to be a layer, or timed apart: codes of 7 bits cannot saturate
        scale = np.maximum(np.abs(weight).max(axis=2, keepdims=True), 1e-30) * 2 / PAIR_LIMIT
        codes = editor.constant(to_codes(weight, scale, -127, 127).astype(np.int8))
    else:
        assert isinstance(encoded.weights, IntegerEncoding)
        codes, scale = encoded.weights.integers_in_layout(editor, encoded.layer), encoded.weights.scale
    scales = np.resize(scale, weight.shape[:2])
    zeros = editor.zero_point(*scales.shape)
    return [editor.op("Transpose", codes, perm=[0, 2, 1]), editor.constant(scales), zeros]


class DynamicLstm(Kernel):
    name, operator, domain = "dynamic", "DynamicQuantizeLSTM", MICROSOFT
    batch_invariant, joint = False, True
    reason = "the runtime's int8 LSTM is faster than its float one"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        pinned = any(other.name in smoothed.prepared.pinned for other in self.partners(layer, smoothed))
        return not pinned and _reader(layer, smoothed.prepared) is not None

    def partners(self, layer: Layer, smoothed: Smoothed) -> list[Layer]:
        weights = node.input[1:3] if (node := _reader(layer, smoothed.prepared)) else ()
        return [other for other in smoothed.prepared.layers if other.weight in weights and other != layer]

    def nbytes(self, layer: Layer) -> int:
        return 5 * layer.shape[0] * layer.shape[1] - 4 * layer.columns + 150

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return {"int8 step": positions * layer.size, "byte": layer.size, "call": 1}

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> float:
        """Narrow weights share one scale, and their matrix does not pair them as the kernel does."""
        return float(np.abs(smoothed.prepared.matrix(layer)).max()) * 2 / PAIR_LIMIT * (layer.columns == 1)

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        prepared, encodings = smoothed.prepared, {encoded.layer.weight: encoded for encoded in layers}
        readers = (_reader(encoded.layer, prepared) for encoded in layers)
        for result, names in {max(n.output): n.input[1:3] for n in readers if n}.items():
            node = editor.values[result].producer()
            assert node is not None
            w, r = (_operands(editor, prepared.constant(name), encodings.get(name)) for name in names)
            node.op_type, node.domain = self.operator, MICROSOFT
            editor.model.opset_imports.setdefault(MICROSOFT, 1)
            node.attributes.pop("layout", None)
            node.resize_inputs(_SCALES + 4)
            for place, x in zip(
                (1, 2, *range(_SCALES, _SCALES + 4)), (w[0], r[0], *w[1:], *r[1:]), strict=True
            ):
                node.replace_input_with(place, x)
