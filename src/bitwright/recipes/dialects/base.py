"""What every dialect can answer."""

from dataclasses import dataclass
from typing import ClassVar

import onnx

from bitwright.graph.editor import Editor
from bitwright.model.prepared import Prepared
from bitwright.recipes.catalog import Recipe
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form
from bitwright.records import Layer
from bitwright.support.scratch import Scratch


@dataclass(frozen=True)
class Dialect:
    """The habits of one family of runtimes. This base has none, and leaves a graph as it is."""

    needs_ranges: ClassVar[bool] = False
    """Whether it holds every tensor in a narrow type, and so must know their ranges."""
    fixes_shapes: ClassVar[bool] = False
    """Whether its graphs take only one shape of each input."""

    def check(self, prepared: Prepared) -> None:
        """Refuse a model that it cannot write.

        Raises:
            InputError: If this is one.
        """

    def admits(self, recipe: Recipe) -> bool:
        """Whether it has a use for a recipe whose operator the back end has."""
        is_for_cpu_kernels = recipe.kernel.reads is Form.SCALED  # other runtimes lay weights out ahead
        return not recipe.kernel.in_integer_graph and not is_for_cpu_kernels

    def takes(self, layer: Layer, recipe: Recipe, smoothed: Smoothed) -> bool:
        """Whether the runtime would run a recipe as intended in this layer."""
        return True

    def adapt(self, model: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        """Rewrite a prepared float graph, before anything is measured.

        It must compute the same, and its layers' tensors must keep their names.
        """
        return model

    def tune(self, editor: Editor, smoothed: Smoothed) -> None:
        """Change a graph whose layers have been written, or a slice of one that probes a layer."""

    def finish(self, editor: Editor, smoothed: Smoothed) -> None:
        """After `tune`, make the changes that a probe is spared, such as those that cost accuracy."""
