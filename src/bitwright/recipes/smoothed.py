"""What recipes work from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bitwright.calibration.activations import Statistics
from bitwright.calibration.static import Activation
from bitwright.model.prepared import Prepared
from bitwright.records import Array, Layer


@dataclass(frozen=True, eq=False)
class Smoothed:
    """A float model whose activations are evened out, with their statistics."""

    prepared: Prepared
    statistics: Statistics
    factors: Mapping[str, Array]
    """By layer source, [rows]: those that could not be folded away, and cost an integer layer one Mul."""
    activations: Mapping[str, Activation]
    """By tensor name; by layer source too, where that has factors or several tensors."""
    _powers: dict[str, Array] = field(default_factory=dict, init=False)

    def row_powers(self, layer: Layer) -> Array:
        """[rows]: the sum of each one's squared weights."""
        if layer.name not in self._powers:
            weights = self.prepared.matrix(layer)
            self._powers[layer.name] = np.einsum("kn,kn->k", weights, weights, dtype=np.float64)
        return self._powers[layer.name]

    def observed(self, layer: Layer) -> bool:
        """Whether the data gave the layer finite inputs."""
        ends = [site.end for site in layer.sites if layer.kind == "conv"]
        known = all(name in self.activations for name in (*layer.inputs, *ends))
        return known and layer.source in self.statistics.sources

    def input_of(self, layer: Layer, with_factors: bool = True) -> Activation:
        return (self.activations.get(layer.source) if with_factors else None) or self.activations[
            layer.inputs[0]
        ]
