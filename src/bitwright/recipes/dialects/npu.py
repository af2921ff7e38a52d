"""For Qualcomm's NPUs, which run a graph of fixed shapes wholly in integers."""

from typing import ClassVar

import onnx

from bitwright.graph.editor import Editor
from bitwright.graph.passes.softmax import unwrap_softmaxes
from bitwright.graph.passes.whole_operators import with_whole_operators
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.dialects.base import Dialect
from bitwright.recipes.integer_graph import quantize_graph
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form
from bitwright.records import Layer
from bitwright.support.scratch import Scratch


class Npu(Dialect):
    needs_ranges: ClassVar[bool] = True
    fixes_shapes: ClassVar[bool] = True

    def admits(self, recipe: Recipe) -> bool:
        return recipe.kernel.in_integer_graph or recipe.kernel.reads is Form.FLOATS

    def takes(self, layer: Layer, recipe: Recipe, smoothed: Smoothed) -> bool:
        """A table unfolds at load, to 16 bits. Small weights with float compute would only be slow."""
        if recipe.integer or recipe.storage.is_original:
            return True
        if layer.kind == "table":
            return recipe.kernel.unfolds_tables
        return layer.kind == "constant" or not recipe.storage.quantized

    def adapt(self, model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        return with_whole_operators(unwrap_softmaxes(model, scratch), scratch)

    def finish(self, editor: Editor, smoothed: Smoothed) -> None:
        quantize_graph(editor, smoothed)
