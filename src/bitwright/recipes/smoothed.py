"""The model and the statistics that recipes work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bitwright.calibration.activations import Statistics
from bitwright.calibration.static import Activation
from bitwright.model.prepared import Prepared
from bitwright.records import Array, Layer

Ranges = Mapping[str, tuple[float, float]]
"""The least and the greatest value of tensors, by their names."""


@dataclass(frozen=True, eq=False)
class Smoothed:
    """A float model whose activations are evened out, with their statistics."""

    prepared: Prepared
    statistics: Statistics
    factors: Mapping[str, Array]
    """By layer source, [rows]: those that could not be folded away, and cost an integer layer one Mul."""
    activations: Mapping[str, Activation]
    """By tensor name; by layer source too, where that has factors or several tensors."""
    ranges: Ranges = field(default_factory=dict)
    """Of every float tensor, if the target needs those."""
    _row_powers: dict[str, Array] = field(default_factory=dict, init=False)

    def row_powers(self, layer: Layer) -> Array:
        """Return the sum of each row's squared weights, as float64 [rows]."""
        if layer.name not in self._row_powers:
            weights = self.prepared.matrix(layer)
            self._row_powers[layer.name] = np.einsum("kn,kn->k", weights, weights, dtype=np.float64)
        return self._row_powers[layer.name]

    def observed(self, layer: Layer) -> bool:
        """Whether the data gave the layer finite inputs and, if it is a convolution, finite outputs."""
        tensors = list(layer.inputs)
        if layer.kind == "conv":
            tensors += [site.end for site in layer.sites]
        has_ranges = all(name in self.activations for name in tensors)
        return has_ranges and layer.source in self.statistics.sources

    def input_of(self, layer: Layer, with_factors: bool = True) -> Activation:
        """Return what calibration saw of a layer's input.

        Args:
            layer: One that was `observed`.
            with_factors: Whether the input is first divided by its `factors`, if it has any.
        """
        if with_factors and layer.source in self.activations:
            return self.activations[layer.source]
        return self.activations[layer.inputs[0]]
