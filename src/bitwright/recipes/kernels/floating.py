"""Float compute on small storage, which works for any operator."""

from collections.abc import Sequence

import onnx_ir as ir

from bitwright.backends.cost_model import Work
from bitwright.graph.editor import Editor, is_op, other_operand, sole_user
from bitwright.recipes.kernels.base import Encoded, Kernel, corrected_bias, present, write_lookups
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, Storage, in_layout
from bitwright.recipes.storage.floats import Float32
from bitwright.records import Layer

RECURRENT = ("LSTM", "GRU", "RNN")


class Floating(Kernel):
    name, operator, reason, reads = "float", "", "", Form.FLOATS

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return True

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        if layer.kind == "table":
            return storage.lookup_work(positions, layer.columns)
        kind = (
            "step"
            if layer.op in RECURRENT
            else "depthwise"
            if layer.depthwise
            else "conv"
            if layer.window
            else "product"
        )
        biased = layer.kind == "matmul" and layer.sites[0].bias is not None
        return {
            f"float {kind}": positions * layer.size,
            "byte": 4 * layer.size,
            "pass": biased * positions * layer.columns,
            "call": 1 + biased,
        }

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        if (weight := editor.values.get((layer := encoded.layer).weight)) is None:
            return
        sites = layer.sites + tuple(site for site in layer.cached_sites if site.bias)
        for site, node in present(editor, sites if encoded.shift is not None else ()):
            bias = corrected_bias(editor, site, encoded)
            assert bias is not None
            if is_op(node, "Conv"):
                node.resize_inputs(3)
                node.replace_input_with(2, editor.constant(bias))
            elif add := sole_user(node.outputs[0]):
                place = add.inputs.index(other_operand(add, node.outputs[0]))
                add.replace_input_with(place, editor.constant(bias))
        if not self.unfolds_tables:
            write_lookups(editor, encoded)
        if weight.uses():
            value = in_layout(editor, layer, encoded.weights.floats(editor))
            weight.replace_all_uses_with(
                editor.cast(value, ir.DataType.DOUBLE) if layer.itemsize == 8 else value
            )


class Unpacked(Floating):
    """A table that unfolds to floats at load, where that costs less than unpacking its rows on each call."""

    name, unfolds_tables = "unpacked", True

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "table"

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return super().work(layer, Float32(32), positions)
