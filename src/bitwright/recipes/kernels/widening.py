"""Float compute on weights that stay int8 in memory, and are widened on each call."""

import math
from dataclasses import replace
from functools import partial, reduce

from bitwright.backends.cost_model import Work, total
from bitwright.graph.editor import Editor, Value
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.floating import Floating, work_without_layout
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form, IntegerEncoding, Storage
from bitwright.records import Layer

# At the peak, from chains of products and of convolutions.
_COPIES_AS_STORED = 1.2
_BYTES_IF_UNPACKED = 2.2  # of a weight's part that is unpacked at load
_NODE_BYTES = 300  # about what its nodes take in a file
_PASSES_TO_WIDEN = 4  # a DequantizeLinear with a scale for each column, as timed on a Zen 4


class Widening(Floating):
    """As accurate as weights that widen at load, in a fraction of their memory, and a little slower."""

    name = "widened"
    reason = "Its weights are widened on each call, which keeps them small in memory."
    reads = Form.SCALED
    for_memory = True

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return bool(layer.sites) and not layer.lookups and not layer.depthwise

    def nbytes(self, layer: Layer) -> int:
        return _NODE_BYTES + layer.columns  # and its zero points

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        parts = _part_count(storage)
        additions = parts - 1
        passes = _PASSES_TO_WIDEN * parts + additions
        widening = {"pass": passes * layer.size, "call": parts + additions + 1}
        if not layer.window:
            return total([super().work(layer, storage, positions), widening])
        has_neighbours_in_layout = len(layer.window.kernel) == 2
        reordering = {"move": positions * layer.columns if has_neighbours_in_layout else 0}
        return total([work_without_layout(layer, positions), widening, reordering])

    def memory(self, layer: Layer, storage: Storage) -> int:
        unpacked_parts = _part_count(storage) - 1
        return int(
            _COPIES_AS_STORED * storage.nbytes(layer) + _BYTES_IF_UNPACKED * unpacked_parts * layer.size
        )

    def weight(self, editor: Editor, encoded: Encoded) -> Value:
        """Runtimes do not fold a DequantizeLinear. The Reshape keeps them from fusing it with the layer."""
        layer = encoded.layer
        widened = [_widened(editor, part, layer) for part in encoded.weights.parts]
        whole = reduce(partial(editor.op, "Add"), widened)
        weight = editor.reshape(whole, *layer.shape)
        _put_off(editor, weight)
        return weight


def _put_off(editor: Editor, weight: Value) -> None:
    """Keep a weight from being widened before its layer's input is ready.

    Of a node's inputs, the runtime first computes the one whose maker stands last in the graph. Were that the
    weight, it would widen every layer's before it ran any. So the weight's maker goes to the front.
    """
    maker = weight.producer()
    assert maker is not None
    editor.scope.remove(maker)
    editor.scope.insert_before(editor.scope[0], maker)


def _part_count(storage: Storage) -> int:
    return math.ceil(storage.bits / 8)


def _widened(editor: Editor, part: IntegerEncoding, layer: Layer) -> Value:
    """Its values as [1, *the weight's own shape]. They are stored so, as a Reshape is a copy at load."""
    order = (0, *(axis + 1 for axis in layer.order))
    codes = part.integers_in_layout(editor, replace(layer, shape=(1, *layer.shape), order=order))
    zero_points = editor.zero_point(layer.columns)
    return editor.op("DequantizeLinear", codes, part.scales(editor), zero_points, axis=order[-1])
