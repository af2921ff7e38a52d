"""A 1-D Conv as a product of its input's patches, with a range for each patch.

Sound has loud and quiet passages, and one range for both drowns the quiet ones in rounding noise. Unlike the
runtime's integer Conv, a product also leaves its result in float.
"""

from collections.abc import Sequence

import numpy as np

from bitwright.backends.cost_model import Work, total
from bitwright.graph.editor import Editor, Value, ints, operand
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.edits import corrected_bias, sites_in_graph
from bitwright.recipes.kernels.per_token import PerToken
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Storage
from bitwright.records import Layer, Window

_SWAP_STEPS_AND_CHANNELS = [0, 2, 1]
_PATCH_NODE_BYTES = 900  # about what its nodes take in a file
_PATCH_CALLS = 12  # the nodes that cut the patches, and that turn the input and the result
_FLOAT_COPIES_OF_PATCHES = 2  # as they are cut, and divided by their peaks


class PerPatch(PerToken):
    """Each patch is a token to the product."""

    reason = "a range for each step of the sound loses {gain} less than a fixed one"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        window = layer.window
        if window is None or not smoothed.observed(layer):
            return False
        return len(window.kernel) == 1 and window.groups == 1 and window.has_stated_pads

    def nbytes(self, layer: Layer) -> int:
        return _PATCH_NODE_BYTES

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        patch_values = positions * layer.rows
        around_product = {
            "move": positions * (layer.shape[1] + layer.columns),
            "pass": (1 + self.range_passes) * patch_values,
            "quantize": patch_values,
            "call": _PATCH_CALLS + 2 * self.range_passes,
        }
        return total([super().work(layer, storage, positions), around_product])

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        """It follows the size of the patches, and is part of `work`."""
        return {}

    def working_bytes(self, layer: Layer, positions: float) -> float:
        return _FLOAT_COPIES_OF_PATCHES * 4 * positions * layer.rows

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer = encoded.layer
        for site, conv in sites_in_graph(editor, layer.sites):
            patches = _patches(editor, operand(conv, 0), layer)
            bias = corrected_bias(editor, site, encoded)
            result, bias_due = self.product(editor, patches, encoded, bias, smoothed.input_of(layer))
            editor.rename_like(result, conv)
            if bias_due is not None:
                result = editor.op("Add", result, bias_due)
            editor.replace(conv.outputs[0], editor.op("Transpose", result, perm=_SWAP_STEPS_AND_CHANNELS))


def _patches(editor: Editor, sound: Value, layer: Layer) -> Value:
    """From [samples, channels, steps] to [samples, patches, taps * channels]. Like layers share them."""
    window = layer.window
    assert window is not None

    def cut() -> Value:
        steps = editor.op("Transpose", sound, perm=_SWAP_STEPS_AND_CHANNELS)
        if any(window.pads):
            before, after = window.pads
            steps = editor.op("Pad", steps, ints(0, before, 0, 0, after, 0))
        if window.kernel == window.strides == (1,):
            return steps
        by_tap = editor.op("Gather", steps, _places(editor, steps, window), axis=1)
        return editor.reshape(by_tap, 0, 0, layer.rows)

    return editor.once((sound, window, "patches"), cut)


def _places(editor: Editor, steps: Value, window: Window) -> Value:
    """[patches, taps]: the step that each tap reads of a padded [samples, steps, channels]."""
    offsets = np.arange(window.kernel[0]) * window.dilations[0]
    length = editor.op("Gather", editor.op("Shape", steps), np.int64(1))
    past_last_start = editor.op("Sub", length, offsets[-1])
    starts = editor.op("Range", np.int64(0), past_last_start, np.int64(window.strides[0]))
    return editor.op("Add", editor.op("Unsqueeze", starts, ints(1)), offsets)
