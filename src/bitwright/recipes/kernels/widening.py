"""Float compute on weights that stay int8 in memory, and are widened on each call."""

from bitwright.backends.cost_model import Work, total
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.floating import Floating, work_without_layout
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, IntegerEncoding, Storage
from bitwright.records import Layer

_COPIES_AT_LOAD = 2  # the file's, and the runtime's
_NODE_BYTES = 300  # about what its nodes take in a file


class Widening(Floating):
    """As accurate as weights that widen at load, in a fraction of their memory, and a little slower."""

    name = "widened"
    reason = "Its weights are widened on each call, which keeps them small in memory."
    reads = Form.SCALED
    for_memory = True

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return bool(layer.sites) and not layer.lookups and not layer.depthwise

    def nbytes(self, layer: Layer) -> int:
        return _NODE_BYTES

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        own = (
            work_without_layout(layer, positions) if layer.window else super().work(layer, storage, positions)
        )
        return total([own, {"pass": layer.size, "call": 2}])

    def memory(self, layer: Layer, storage: Storage) -> int:
        return _COPIES_AT_LOAD * storage.nbytes(layer)

    def weight(self, editor: Editor, encoded: Encoded) -> Value:
        """Runtimes do not fold a DequantizeLinear. The Reshape keeps them from fusing it with the layer."""
        layer = encoded.layer
        weights = encoded.weights
        assert isinstance(weights, IntegerEncoding)
        codes = weights.integers_in_layout(editor, layer)
        if layer.order[-1] == 0:
            codes = editor.reshape(codes, 1, layer.columns, layer.rows)
            axis = 1
        else:
            codes = editor.reshape(codes, 1, layer.rows, layer.columns)
            axis = 2
        widened = editor.op("DequantizeLinear", codes, weights.scales(editor), axis=axis)
        return editor.reshape(widened, *layer.shape)
