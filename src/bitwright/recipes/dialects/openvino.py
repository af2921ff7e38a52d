"""For OpenVINO, which fuses attention only in its plain form, and folds constants before it seeks int8."""

import numpy as np
import onnx

from bitwright.graph.editor import Editor, is_op, operand
from bitwright.graph.passes.softmax import unwrap_softmaxes
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.dialects.base import Dialect
from bitwright.recipes.empty import keep_softmax_axes
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer
from bitwright.support.scratch import Scratch


class OpenVino(Dialect):
    def takes(self, layer: Layer, recipe: Recipe, smoothed: Smoothed) -> bool:
        """A Conv whose codes are computed stays in float there, if its input has a zero point."""
        if layer.kind != "conv" or not recipe.integer or not recipe.storage.unpacks:
            return True
        return not smoothed.input_of(layer).params.zero_point

    def adapt(self, model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        return unwrap_softmaxes(model, scratch)

    def tune(self, editor: Editor, smoothed: Smoothed) -> None:
        keep_softmax_axes(editor)
        _mark_computed_codes(editor)


def _mark_computed_codes(editor: Editor) -> None:
    """Pass a Conv's unpacked codes through a QuantizeLinear that changes nothing.

    Without one they are folded to floats together with their DequantizeLinear, and the Conv runs in float.
    """
    for node in editor.nodes():
        restoring = operand(node, 1).producer() if is_op(node, "Conv") else None
        if restoring is None or not is_op(restoring, "DequantizeLinear"):
            continue
        codes = operand(restoring, 0)
        if codes.const_value is None:
            marked = editor.op("QuantizeLinear", editor.cast(codes), np.float32(1), editor.zero_point())
            restoring.replace_input_with(0, marked)
