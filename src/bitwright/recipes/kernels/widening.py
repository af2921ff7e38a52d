"""A 1-D Conv in float, on weights that stay int8 in memory and are widened on each call."""

from collections.abc import Sequence

from bitwright.backends.cost_model import Work, total
from bitwright.graph.editor import Editor
from bitwright.recipes.kernels.base import Encoded, Kernel
from bitwright.recipes.kernels.edits import correct_biases, sites_in_graph
from bitwright.recipes.kernels.floating import Floating
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, IntegerEncoding, Storage
from bitwright.records import Layer


class Widening(Kernel):
    """The runtime lays out no 1-D Conv's weights ahead, so widening them late costs only one pass."""

    name = "widened"
    operator = ""
    reason = "Its weights are widened on each call, which keeps them small in memory."
    reads = Form.SCALED

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.window is not None and len(layer.window.kernel) == 1

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        widening = {"pass": layer.size, "call": 2}
        return total([Floating().work(layer, storage, positions), widening])

    def memory(self, layer: Layer, storage: Storage) -> int:
        unpacked = layer.size if storage.unpacks else 0
        return storage.nbytes(layer) + layer.size + unpacked

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer = encoded.layer
        weights = encoded.weights
        assert isinstance(weights, IntegerEncoding)
        if encoded.shift is not None:
            correct_biases(editor, encoded)
        for _, conv in sites_in_graph(editor, layer.sites):
            # Runtimes do not fold a DequantizeLinear. Right before the Conv, they might fuse the two.
            codes = editor.reshape(weights.integers_in_layout(editor, layer), layer.columns, -1)
            zero_points = editor.zero_point(layer.columns)
            widened = editor.op("DequantizeLinear", codes, weights.scales(editor), zero_points, axis=0)
            conv.replace_input_with(1, editor.reshape(widened, *layer.shape))
