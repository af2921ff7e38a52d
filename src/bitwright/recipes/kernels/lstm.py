"""LSTM on the runtime's DynamicQuantizeLSTM, which finds a range for the input and for each step's state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph import walk
from bitwright.graph.editor import MICROSOFT, Editor, Value, attribute, users
from bitwright.model.prepared import Prepared
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Array, Layer
from bitwright.tensor.rounding import to_codes
from bitwright.weights.int8 import PAIR_LIMIT

# The places of W and R among the inputs of either operator.
_W = 1
_R = 2
# The kernel has four more inputs than LSTM: a scale and a zero point for W, and then the same for R.
_LSTM_INPUTS = 8
_BYTES_PER_GATE = 5  # a float32 scale and an int8 zero point
_BYTES_PER_SCALE = 4
# What the nodes and names of one weight add to the file. Set by hand.
_NODE_BYTES = 150
_TINY = 1e-30  # keeps a gate of zeros from having a scale of zero


class _Operands(NamedTuple):
    """One weight as the kernel takes it."""

    codes: Value
    """[directions, inputs, gates]"""
    scales: Value
    """[directions, gates]"""
    zero_points: Value
    """[directions, gates]"""


class DynamicLstm(Kernel):
    """Computes an LSTM's two weights in int8. Each is a layer, and both must have this kernel or neither."""

    name = "dynamic"
    operator = "DynamicQuantizeLSTM"
    domain = MICROSOFT
    batch_invariant = False
    joint = True
    reason = "the runtime's int8 LSTM is faster than its float one"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        prepared = smoothed.prepared
        if _lstm_of(layer, prepared) is None:
            return False
        return not any(partner.name in prepared.pinned for partner in self.partners(layer, smoothed))

    def partners(self, layer: Layer, smoothed: Smoothed) -> list[Layer]:
        lstm = _lstm_of(layer, smoothed.prepared)
        if lstm is None:
            return []
        weights = walk.names(_weights(lstm))
        return [other for other in smoothed.prepared.layers if other.weight in weights and other != layer]

    def nbytes(self, layer: Layer) -> int:
        """The kernel's scales take the place of the storage's own."""
        directions, gates = layer.shape[:2]
        return _BYTES_PER_GATE * directions * gates - _BYTES_PER_SCALE * layer.columns + _NODE_BYTES

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return {"int8 step": positions * layer.size, "byte": layer.size, "call": 1}

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> float:
        """A weight with few inputs has one scale, and its matrix does not pair them as the kernel does."""
        if layer.columns != 1:
            return 0.0
        largest = float(np.abs(smoothed.prepared.matrix(layer)).max())
        return largest * 2 / PAIR_LIMIT

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        prepared = smoothed.prepared
        encodings = {encoded.layer.weight: encoded for encoded in layers}
        originals = dict.fromkeys(_lstm_of(encoded.layer, prepared) for encoded in layers)
        for original in originals:
            if original is None:
                continue
            node = editor.values[walk.names(original.outputs)[0]].producer()
            assert node is not None
            w_name, r_name = walk.names(_weights(original))
            w = _operands(editor, prepared.constant(w_name), encodings.get(w_name))
            r = _operands(editor, prepared.constant(r_name), encodings.get(r_name))
            self._convert(editor, node, w, r)

    def _convert(self, editor: Editor, node: ir.Node, w: _Operands, r: _Operands) -> None:
        node.op_type = self.operator
        node.domain = MICROSOFT
        editor.model.opset_imports.setdefault(MICROSOFT, 1)
        node.attributes.pop("layout", None)

        added = (w.scales, w.zero_points, r.scales, r.zero_points)
        node.resize_inputs(_LSTM_INPUTS + len(added))
        node.replace_input_with(_W, w.codes)
        node.replace_input_with(_R, r.codes)
        for place, value in enumerate(added, _LSTM_INPUTS):
            node.replace_input_with(place, value)


def _weights(lstm: ir.Node) -> list[Value]:
    return walk.present(lstm.inputs[_W : _R + 1])


def _lstm_of(layer: Layer, prepared: Prepared) -> ir.Node | None:
    """The LSTM whose W or R this layer is, if both are constants that nothing else reads."""
    if layer.op != "LSTM" or layer.itemsize != 4:
        return None
    weight = prepared.graph_of(layer).view.graph.initializers.get(layer.weight)
    if weight is None or len(users(weight)) != 1:
        return None
    (node,) = users(weight)
    if node.op_type != "LSTM" or weight not in _weights(node) or attribute(node, "layout", 0) != 0:
        return None
    distinct = set(_weights(node))
    uses = sum(len(value.uses()) for value in distinct)
    if uses == 2 and all(value.is_initializer() for value in distinct):
        return node
    return None


def _operands(editor: Editor, weight: Array, encoded: Encoded | None) -> _Operands:
    """`weight` is [directions, gates, inputs]. It has no encoding if it is small, or is timed apart."""
    if encoded is None:  # codes of 7 bits cannot saturate
        largest = np.maximum(np.abs(weight).max(axis=2, keepdims=True), _TINY)
        scale = largest * 2 / PAIR_LIMIT
        codes = editor.constant(to_codes(weight, scale, -127, 127).astype(np.int8))
    else:
        assert isinstance(encoded.weights, IntegerEncoding)
        codes = encoded.weights.integers_in_layout(editor, encoded.layer)
        scale = encoded.weights.scale
    scales = np.resize(scale, weight.shape[:2])
    zero_points = editor.zero_point(*scales.shape)
    transposed = editor.op("Transpose", codes, perm=[0, 2, 1])
    return _Operands(transposed, editor.constant(scales), zero_points)
