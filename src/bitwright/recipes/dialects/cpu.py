"""For ONNX Runtime's CPU kernels, native or in WebAssembly."""

from bitwright.graph.editor import Editor
from bitwright.graph.passes.fusions import avoid_skip_norms, floor_scores
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.dialects.base import Dialect
from bitwright.recipes.empty import keep_softmax_axes
from bitwright.recipes.smoothed import Smoothed


class Cpu(Dialect):
    def admits(self, recipe: Recipe) -> bool:
        return not recipe.kernel.in_integer_graph

    def tune(self, editor: Editor, smoothed: Smoothed) -> None:
        keep_softmax_axes(editor)
        floor_scores(editor, smoothed.prepared.masked)
        avoid_skip_norms(editor)


class Standard(Dialect):
    """For any runtime, so without what only steers ONNX Runtime's fusions."""

    def tune(self, editor: Editor, smoothed: Smoothed) -> None:
        keep_softmax_axes(editor)
        floor_scores(editor, smoothed.prepared.masked)
