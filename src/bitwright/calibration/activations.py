"""What calibration keeps of a model's activations. None of it grows with the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright import tuning
from bitwright.records import Array, Batch, Tensors
from bitwright.support.scratch import DiskCache

MAX_HESSIAN_WIDTH = 8192
"""Wider inputs keep only the diagonal of XᵀX, since the whole would take over 256 MiB."""
# The values that are kept of each tensor: 1 MiB. Set by hand, as are the two limits on their rows.
_SAMPLE_VALUES = 1 << 18
_LEAST_SAMPLE_ROWS = 256
_MOST_SAMPLE_ROWS = 8192

_SMALLEST_PEAK = 1e-30  # keeps rows of zeros from a division by zero
# The peaks whose squares float32 holds with room to spare. A Hessian beyond them keeps only its proportions.
_HESSIAN_PEAK_RANGE = (1e-15, 1e15)


def sample_rows(channels: int) -> int:
    """Return how many positions a `Sample` keeps of a tensor with so many channels."""
    return int(np.clip(_SAMPLE_VALUES // channels, _LEAST_SAMPLE_ROWS, _MOST_SAMPLE_ROWS))


def row_weights(rows: Array) -> Array:
    """Find the factors that scale down the few tokens with massive activations, which would swamp the rest.

    Args:
        rows: [count, width].

    Returns:
        float32 [count]: 1 for an ordinary row, and less for a massive one.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    if not norms.any():
        return np.ones(len(rows), np.float32)
    limit = tuning.MASSIVE_NORM * np.median(norms[norms > 0])
    return np.asarray(limit / np.maximum(norms, limit), np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    """Values of one tensor, kept by channel so that they can be observed after smoothing.

    Attributes:
        low: [channels]: the least values of all positions.
        high: [channels]: the greatest values of all positions.
        rows: [positions, channels]: some positions, drawn uniformly.
        count: []: the number of positions seen.
    """

    low: Array
    high: Array
    rows: Array
    count: Array

    @property
    def peak(self) -> Array:
        """[channels]: the largest magnitudes."""
        return np.maximum(-self.low, self.high)

    def divided(self, factors: Array | np.float32) -> "Sample":
        """Return the sample of the tensor divided by `factors`: one number, or [channels]."""
        return replace(self, low=self.low / factors, high=self.high / factors, rows=self.rows / factors)

    @staticmethod
    def merge(parts: Sequence["Sample"]) -> "Sample":
        """Join samples of the same channels. Each keeps rows in proportion to the positions that it saw."""
        total = sum(int(part.count) for part in parts)
        capacity = sample_rows(len(parts[0].low))
        kept_rows = []
        for part in parts:
            share = -(-capacity * int(part.count) // total)  # rounded up
            taken = min(len(part.rows), share)
            evenly_spaced = np.linspace(0, len(part.rows), taken, endpoint=False).astype(int)
            kept_rows.append(part.rows[evenly_spaced])
        low = np.min([part.low for part in parts], axis=0)
        high = np.max([part.high for part in parts], axis=0)
        return Sample(low, high, np.concatenate(kept_rows), np.array(total))


@dataclass(frozen=True, eq=False)
class Moments:
    """The first two moments of X, the rows that a layer multiplies by its weights.

    Attributes:
        hessian: [width, width]: the mean of XᵀX. Only its diagonal, [width], if X is wide or has groups.
        mean: [groups, width]: the mean row of each group.
        count: []: the number of rows.
    """

    hessian: Array
    mean: Array
    count: Array

    @classmethod
    def of(cls, rows: Array, groups: int) -> "Moments":
        """Measure some rows. In the Hessian, those with massive activations are scaled down.

        Args:
            rows: float32 [count, groups * width]. It is overwritten.
            groups: Those of a convolution, or 1.
        """
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32).reshape(groups, -1)
        rows *= row_weights(rows)[:, None]
        # The rows are divided by their peak, since their squares could overflow.
        peak = np.float32(max(rows.max(), -rows.min(), _SMALLEST_PEAK))
        rows /= peak * np.float32(len(rows) ** 0.5)
        if groups > 1 or rows.shape[1] > MAX_HESSIAN_WIDTH:
            hessian = np.einsum("ij,ij->j", rows, rows).reshape(groups, -1).mean(axis=0)
        else:
            hessian = rows.T @ rows
        hessian *= np.clip(peak, *_HESSIAN_PEAK_RANGE) ** 2
        return cls(hessian, mean, np.array(len(rows)))

    def divided(self, factors: Array) -> "Moments":
        """Return the moments of the rows divided by `factors`, [groups, width]."""
        inverse = 1 / factors
        if self.hessian.ndim == 1:
            hessian = self.hessian * (inverse**2).mean(axis=0)
        else:
            hessian = self.hessian * inverse * inverse.T
        return Moments(hessian, self.mean * inverse, self.count)

    @staticmethod
    def merge(parts: Sequence["Moments"]) -> "Moments":
        """Return the moments of all the parts' rows together."""
        total = sum(int(part.count) for part in parts)
        hessian: Array | np.float32 = np.float32(0)
        mean: Array | np.float32 = np.float32(0)
        for part in parts:
            share = np.float32(int(part.count) / total)
            hessian = hessian + part.hessian * share
            mean = mean + part.mean * share
        return Moments(np.asarray(hessian), np.asarray(mean), np.array(total))


@dataclass(frozen=True, eq=False)
class Statistics:
    """All that was measured of a model's activations.

    Attributes:
        tensors: Samples, by the tensor's name.
        sources: Moments, by `Layer.source`.
        factors: By a tensor's name, [channels]: what smoothing has divided it by since it was observed.
    """

    tensors: DiskCache[str, Sample]
    sources: DiskCache[str, Moments]
    factors: Mapping[str, Array] = field(default_factory=dict)

    def sample(self, names: Sequence[str]) -> Sample:
        """Return one sample of all the named tensors, as they are after smoothing."""
        parts = [self.tensors[name].divided(self.factors.get(name, np.float32(1))) for name in names]
        if len(parts) == 1:
            return parts[0]
        return Sample.merge(parts)

    def moments(self, source: str, tensor: str) -> Moments:
        """Return the moments of a layer's input, as it is after smoothing.

        Args:
            source: The layer's `source`.
            tensor: The name of its input.
        """
        observed = self.sources[source]
        if tensor not in self.factors:
            return observed
        groups, width = observed.mean.shape
        factors_by_group = self.factors[tensor].reshape(groups, -1)
        taps = width // factors_by_group.shape[1]  # a convolution sees each channel once for each tap
        return observed.divided(np.tile(factors_by_group, taps))


@dataclass(frozen=True)
class Origin:
    """Which samples of which data were observed, so that they are never used to check the result.

    Attributes:
        data: The data's fingerprint.
        seed: The seed of the split.
        samples: The samples' places in the data.
        keys: Hashes of their content, which find them in edited data. Version 1 files have none.
    """

    data: str
    seed: int
    samples: tuple[int, ...]
    keys: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Calibrated:
    """The result of calibration.

    Attributes:
        statistics: What was measured.
        origins: The samples that it was measured on.
        unseen: Calibration batches that the statistics did not see. Plans are tried on these, since GPTQ fits
            the others.
        answers: The float model's decisions on the batches that were seen, if the pass was made. They are not
            saved.
    """

    statistics: Statistics
    origins: tuple[Origin, ...]
    unseen: Sequence[Batch] = ()
    answers: Sequence[Tensors] = ()

    @property
    def samples(self) -> int:
        """The number of samples that the statistics saw."""
        return sum(len(origin.samples) for origin in self.origins)
