"""Products and convolutions on an NPU, which has int8 weights and activations of 8 or 16 bits."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor
from bitwright.recipes.integer_graph import IntegerLayer, quantize_around
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.kernels.conv import least_scale_for_bias
from bitwright.recipes.kernels.edits import correct_biases, sites_in_graph
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage, in_layout
from bitwright.records import Array, Layer


class OnNpu(Kernel):
    """Writes the weights, and notes the width on the node. The whole graph's activations are done at once."""

    name = "a8"
    operator = "QDQ"
    reason = "activations of 8 bits take half the work of 16"
    smooths = False
    in_integer_graph = True
    activation_bits: ClassVar[int] = 8

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind in ("matmul", "conv") and smoothed.observed(layer)

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        kind = "int8 conv" if layer.window else "int8 product"
        return {kind: self.activation_bits / 8 * positions * layer.size, "byte": layer.size, "call": 1}

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """Each further bit halves the step. Wide ranges spend some of theirs on room to spare."""
        return 4.0 ** (8 - self.activation_bits + (2 if self.is_wide else 0))

    def least_scale(self, layer: Layer, smoothed: Smoothed) -> Array | float:
        """Both widths share their encodings, so each leaves room for the finer step of the input."""
        if layer.kind != "conv":
            return 0.0
        return np.asarray(2**8 * least_scale_for_bias(layer, smoothed))

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer = encoded.layer
        weights = encoded.weights
        assert isinstance(weights, IntegerEncoding)
        nodes = [node for _, node in sites_in_graph(editor, layer.sites)]
        if encoded.shift is not None:
            correct_biases(editor, encoded)
        for node in nodes:
            codes = weights.integers_in_layout(editor, layer) if layer.window else weights.integers(editor)
            scales = weights.scales(editor)
            axis = 0 if layer.window else 1
            zero_points = editor.zero_point(layer.columns)
            node.replace_input_with(1, editor.op("DequantizeLinear", codes, scales, zero_points, axis=axis))
            IntegerLayer(self.activation_bits, scales, weights.scale).note_on(node)
        original = editor.values.get(layer.weight)
        if original is not None and original.uses():  # a tied embedding unfolds at load, as a table does
            original.replace_all_uses_with(in_layout(editor, layer, weights.floats(editor)))
        if alone:
            quantize_around(editor, nodes, smoothed)


class WideOnNpu(OnNpu):
    name = "a16"
    reason = "activations of 16 bits lose {gain} less than those of 8"
    is_wide = True
    activation_bits = 16
