"""Takes what calibration keeps from one batch's activations."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from bitwright.calibration.activations import Sample, sample_rows
from bitwright.calibration.rows import IDS, drawn, finite, layer_rows, positions
from bitwright.records import Array, Batch, Layer, Tensors
from bitwright.support.scratch import DiskCache

Samples = dict[str, Sample | None]
"""By tensor name. None where a batch showed nothing of the tensor."""


@dataclass(frozen=True, eq=False)
class Sampler:
    """For one slice. Its random draws are keyed by batch, so ranks do not change them."""

    channel_axes: dict[str, int]
    """Of the tensors to sample."""
    layers: list[Layer]
    """One for each input that needs a Hessian."""
    total_weight: float
    """Of all the batches. Each gives rows in proportion to its own."""
    seed: int
    rows_taken: DiskCache[tuple[int, int], list[Array]]
    """Rows for the Hessians, by the layer's place and the batch's. They wait on disk to be multiplied out."""

    def take(self, tensors: Tensors, batch: Batch, index: int) -> Samples:
        """Store the rows for the Hessians, and return a sample of each tensor."""
        for place, layer in enumerate(self.layers):
            names = [name for name in dict.fromkeys(layer.inputs) if name in self.channel_axes]
            inputs = [tensors[name] for name in names if tensors[name].size]
            self.rows_taken[place, index] = [self._rows(layer, tensor, batch, index) for tensor in inputs]
        return {name: self._sample(name, tensors[name], batch, index) for name in self.channel_axes}

    def _rng(self, key: str, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(key.encode()), index])

    def _rows(self, layer: Layer, tensor: Array, batch: Batch, index: int) -> Array:
        shares = max(round(self.total_weight / batch.weight), 1)
        return finite(layer_rows(layer, tensor, batch, shares, self._rng(layer.source, index)))

    def _sample(self, name: str, tensor: Array, batch: Batch, index: int) -> Sample | None:
        axis = self.channel_axes[name]
        if not tensor.size:
            return None
        if batch.stress and axis == IDS:  # ids tell how common a word is, which stress samples would distort
            return None

        grid = positions(tensor, axis, batch)  # [samples, positions, channels]
        low, high = _extremes(grid)
        if not np.isfinite((low, high)).all():
            grid = finite(grid.reshape(-1, grid.shape[-1]))[None]
            if not grid.size:
                return None
            low, high = _extremes(grid)

        count = math.prod(grid.shape[:2])
        most = math.ceil(sample_rows(grid.shape[2]) * batch.weight / self.total_weight)
        places = np.divmod(drawn(count, most, self._rng(name, index)), grid.shape[1])
        return Sample(low, high, grid[places], np.array(count))


def _extremes(grid: Array) -> tuple[Array, Array]:
    return grid.min(axis=(0, 1)), grid.max(axis=(0, 1))
