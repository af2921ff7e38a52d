"""A 1-D Conv as a product of its input's patches, with a range for each patch.

Sound has loud and quiet passages, and one range for both drowns the quiet ones in rounding noise. Unlike the
runtime's integer Conv, a product also leaves its result in float.
"""

import math
from collections.abc import Sequence
from functools import partial

from bitwright.backends.cost_model import Work, total
from bitwright.graph.editor import TO_THE_END, Editor, Value, ints, operand
from bitwright.recipes.kernels.base import Encoded
from bitwright.recipes.kernels.edits import corrected_bias, sites_in_graph
from bitwright.recipes.kernels.int8_matmul import QuantizedInput
from bitwright.recipes.kernels.per_token import PerToken, quantized_by_peaks, row_peaks
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import IntegerEncoding, Storage
from bitwright.records import Layer, Window

_SWAP_STEPS_AND_CHANNELS = [0, 2, 1]
# About what its nodes come to, once and for each tap: their bytes in a file, and their calls in a run.
_NODE_BYTES = 500
_TAP_BYTES = 250
_CALLS = 10
_TAP_CALLS = 4
_PASSES_OVER_PATCHES = 2  # to cut them, and to divide them by their peaks
_PASSES_FOR_PEAKS = 1.5  # over the input


class PerPatch(PerToken):
    """Each patch is a token to the product."""

    reason = "a range for each step of the sound loses {gain} less than a fixed one"

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        window = layer.window
        if window is None or not smoothed.observed(layer):
            return False
        return len(window.kernel) == 1 and window.groups == 1 and window.has_stated_pads

    def nbytes(self, layer: Layer) -> int:
        return _NODE_BYTES + _TAP_BYTES * _taps(layer)

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        patch_values = positions * layer.rows
        around_product = {
            "move": positions * layer.columns,
            "pass": _PASSES_OVER_PATCHES * patch_values,
            "quantize": patch_values,
            "call": _CALLS + _TAP_CALLS * _taps(layer),
        }
        return total([super().work(layer, storage, positions), around_product])

    def input_work(self, layer: Layer, smoothed: Smoothed, values: float) -> Work:
        return {"move": values, "pass": _PASSES_FOR_PEAKS * values}

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        window = encoded.layer.window
        assert window is not None and isinstance(encoded.weights, IntegerEncoding)
        for site, conv in sites_in_graph(editor, encoded.layer.sites):
            sound = operand(conv, 0)
            patches = editor.once((sound, window, self), partial(_quantized_patches, editor, sound, window))
            bias = corrected_bias(editor, site, encoded)
            result, bias_due = self.multiply(editor, patches, encoded.weights, bias)
            editor.rename_like(result, conv)
            if bias_due is not None:
                result = editor.op("Add", result, bias_due)
            editor.replace(conv.outputs[0], editor.op("Transpose", result, perm=_SWAP_STEPS_AND_CHANNELS))


def _taps(conv: Layer) -> int:
    return math.prod(conv.shape[2:])


def _quantized_patches(editor: Editor, sound: Value, window: Window) -> QuantizedInput:
    """From [samples, channels, steps] to codes of [samples, patches, taps * channels].

    Each tap is rounded before they are joined, since all patches in float would be the largest tensor.
    """
    steps = editor.op("Transpose", sound, perm=_SWAP_STEPS_AND_CHANNELS)
    if any(window.pads):
        before, after = window.pads
        steps = editor.op("Pad", steps, ints(0, before, 0, 0, after, 0))
    peaks_by_tap = _by_tap(editor, row_peaks(editor, steps), window)
    peaks = editor.op("Max", *peaks_by_tap) if len(peaks_by_tap) > 1 else peaks_by_tap[0]
    return quantized_by_peaks(editor, _by_tap(editor, steps, window), peaks)


def _by_tap(editor: Editor, steps: Value, window: Window) -> list[Value]:
    """What each tap reads of a padded [samples, steps, ...], as [samples, patches, ...]."""
    if window.kernel == window.strides == (1,):
        return [steps]
    offsets = [tap * window.dilations[0] for tap in range(window.kernel[0])]
    slices = []
    for offset in offsets:
        end = offset - offsets[-1] or TO_THE_END
        slices.append(editor.op("Slice", steps, ints(offset), ints(end), ints(1), ints(*window.strides)))
    return slices
