"""Float compute on small storage, which works for any operator."""

from collections.abc import Sequence

import onnx_ir as ir

from bitwright.graph.editor import Editor, is_op, other_operand, sole_user
from bitwright.recipes.kernels.base import Encoded, Kernel, corrected_bias, present, write_lookups
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, in_layout
from bitwright.records import Layer


class Floating(Kernel):
    name, operator, reason, reads = "float", "", "", Form.FLOATS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return True

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer, weight = encoded.layer, editor.values[encoded.layer.weight]
        for site, node in present(editor, layer.sites if encoded.shift is not None else ()):
            bias = corrected_bias(editor, site, encoded)
            assert bias is not None
            if is_op(node, "Conv"):
                node.resize_inputs(3)
                node.replace_input_with(2, editor.constant(bias))
            elif add := sole_user(node.outputs[0]):
                place = add.inputs.index(other_operand(add, node.outputs[0]))
                add.replace_input_with(place, editor.constant(bias))
        write_lookups(editor, encoded)
        if weight.uses():
            value = in_layout(editor, layer, encoded.weights.floats(editor))
            weight.replace_all_uses_with(
                editor.cast(value, ir.DataType.DOUBLE) if layer.itemsize == 8 else value
            )
