"""What the integer kernels for a MatMul by a weight have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from bitwright.calibration.static import Activation
from bitwright.graph.editor import MICROSOFT, Editor, Value, operand
from bitwright.recipes.kernels.base import Encoded, Kernel, carried_error
from bitwright.recipes.kernels.edits import corrected_bias, sites_in_graph, write_lookups
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Form
from bitwright.records import Array, Layer


class Multiplied(NamedTuple):
    """The result of a kernel's product."""

    value: Value
    """[..., columns]."""
    bias_due: Array | None
    """[columns]: the bias, if the kernel could not take it in."""


class MatMulKernel(Kernel):
    """Rounds a MatMul's input, and multiplies in integers."""

    domain = MICROSOFT

    @abstractmethod
    def rounded(self, inputs: Array, observed: Activation) -> Array:
        """Round an input as the kernel does. This is its reference implementation in NumPy.

        Args:
            inputs: [positions, rows], already smoothed.
            observed: What calibration saw of that input.

        Returns:
            [positions, rows]: the values that the kernel's codes stand for.
        """

    @abstractmethod
    def product(
        self, editor: Editor, inputs: Value, encoded: Encoded, bias: Array | None, observed: Activation
    ) -> Multiplied:
        """Add the nodes that compute one site of a layer.

        Args:
            editor: The graph.
            inputs: [..., rows], in float and not yet smoothed.
            encoded: The weights.
            bias: [columns], for the kernel to take in if it can.
            observed: What calibration saw of the input.
        """

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "matmul" and smoothed.observed(layer)

    def activation_error(self, layer: Layer, smoothed: Smoothed) -> float:
        """Round the sampled input, and let the weights carry each channel's error on."""
        sample = smoothed.statistics.sample(layer.inputs).rows
        factors: Array | int = 1
        if self.reads is Form.INTEGERS and self.smooths:
            factors = smoothed.factors.get(layer.source, 1)
        even = sample / factors
        rounded = self.rounded(even, smoothed.input_of(layer, self.smooths))
        error = (rounded - even) * factors
        return carried_error(error, sample, layer, smoothed)

    def write(self, editor: Editor, layers: Sequence[Encoded], smoothed: Smoothed, alone: bool) -> None:
        (encoded,) = layers
        layer = encoded.layer
        for site, matmul in sites_in_graph(editor, layer.sites + layer.cached_sites):
            bias = corrected_bias(editor, site, encoded)
            observed = smoothed.input_of(layer, self.smooths)
            result, bias_due = self.product(editor, operand(matmul, 0), encoded, bias, observed)
            editor.rename_like(result, matmul)
            if bias_due is not None:
                result = editor.op("Add", result, bias_due)
            editor.replace(editor.values[site.end], result)
        write_lookups(editor, encoded)
