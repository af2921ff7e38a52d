"""For WebGPU, where each node that falls back to the CPU costs two copies."""

import onnx
import onnx_ir as ir

from bitwright.graph.editor import MICROSOFT, Editor
from bitwright.graph.passes.softmax import unwrap_softmaxes
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.dialects.base import Dialect
from bitwright.recipes.smoothed import Smoothed
from bitwright.records import Layer
from bitwright.support.scratch import Scratch


class Gpu(Dialect):
    """Computes in float32, which every device has."""

    def takes(self, layer: Layer, recipe: Recipe, smoothed: Smoothed) -> bool:
        """The device cannot look up bytes, and not every one has float16. So a table unfolds at load."""
        return layer.kind != "table" or recipe.storage.is_original or recipe.kernel.unfolds_tables

    def adapt(self, model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        return unwrap_softmaxes(model, scratch)

    def finish(self, editor: Editor, smoothed: Smoothed) -> None:
        """Keep MatMulNBits from rounding its input, which only some GPUs would, and not as the CPU does."""
        for node in editor.nodes():
            if node.domain == MICROSOFT and node.op_type == "MatMulNBits":
                node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", 0)
