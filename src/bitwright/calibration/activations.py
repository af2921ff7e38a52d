"""What calibration keeps of a model's activations. None of it grows with the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitwright.records import Array, Batch, Tensors
from bitwright.support.scratch import DiskCache

MAX_HESSIAN_WIDTH = 8192
"""Wider inputs keep only the diagonal of XᵀX, since the whole would take over 256 MiB."""
_SAMPLE_VALUES = 1 << 18  # 1 MiB for each tensor
_LOUD = 8  # times the median norm; set by hand, between ordinary tokens and those with massive activations


def sample_rows(channels: int) -> int:
    return int(np.clip(_SAMPLE_VALUES // channels, 256, 8192))


def row_weights(rows: Array) -> Array:
    """[count] for [count, width]: turns down the few massive tokens, which would drown out the rest."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    limit = _LOUD * np.median(norms[norms > 0]) if norms.any() else 1.0
    return np.asarray(limit / np.maximum(norms, limit), np.float32)


@dataclass(frozen=True, eq=False)
class Sample:
    """Values of one tensor, kept by channel so that they can be observed after smoothing."""

    low: Array
    high: Array
    """[channels]: the extremes of all positions."""
    rows: Array
    """[positions, channels]: drawn uniformly."""
    count: Array
    """Positions seen."""

    @property
    def peak(self) -> Array:
        return np.maximum(-self.low, self.high)

    def divided(self, factors: Array | np.float32) -> "Sample":
        return replace(self, low=self.low / factors, high=self.high / factors, rows=self.rows / factors)

    @staticmethod
    def merge(parts: Sequence["Sample"]) -> "Sample":
        total = sum(int(part.count) for part in parts)
        room = sample_rows(len(parts[0].low))
        kept = []
        for part in parts:
            share = min(len(part.rows), -(-room * int(part.count) // total))
            kept.append(part.rows[np.linspace(0, len(part.rows), share, endpoint=False).astype(int)])
        low, high = np.min([p.low for p in parts], axis=0), np.max([p.high for p in parts], axis=0)
        return Sample(low, high, np.concatenate(kept), np.array(total))


@dataclass(frozen=True, eq=False)
class Moments:
    """The rows that a layer multiplies by its weights: the mean of XᵀX, and the mean row of each group."""

    hessian: Array
    """[width, width], or only the diagonal."""
    mean: Array
    """[groups, width]."""
    count: Array

    @classmethod
    def of(cls, rows: Array, groups: int) -> "Moments":
        """`rows` is [count, groups * width], and is overwritten."""
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32).reshape(groups, -1)
        rows *= row_weights(rows)[:, None]
        unit = np.float32(max(rows.max(), -rows.min(), 1e-30))  # squares would overflow
        rows /= unit * np.float32(len(rows) ** 0.5)
        if groups > 1 or rows.shape[1] > MAX_HESSIAN_WIDTH:
            hessian = np.einsum("ij,ij->j", rows, rows).reshape(groups, -1).mean(axis=0)
        else:
            hessian = rows.T @ rows
        hessian *= np.clip(unit, 1e-15, 1e15) ** 2
        return cls(hessian, mean, np.array(len(rows)))

    def divided(self, factors: Array) -> "Moments":
        """`factors` has one row for each group."""
        inverse = 1 / factors
        if self.hessian.ndim == 1:
            hessian = self.hessian * (inverse**2).mean(axis=0)
        else:
            hessian = self.hessian * inverse * inverse.T
        return Moments(hessian, self.mean * inverse, self.count)

    @staticmethod
    def merge(parts: Sequence["Moments"]) -> "Moments":
        total = sum(int(part.count) for part in parts)
        shares = [np.float32(int(part.count) / total) for part in parts]
        hessian = sum(
            (part.hessian * share for part, share in zip(parts, shares, strict=True)), np.float32(0)
        )
        mean = sum((part.mean * share for part, share in zip(parts, shares, strict=True)), np.float32(0))
        return Moments(np.asarray(hessian), np.asarray(mean), np.array(total))


@dataclass(frozen=True, eq=False)
class Statistics:
    """Samples by tensor name, and moments by layer source."""

    tensors: DiskCache[str, Sample]
    sources: DiskCache[str, Moments]
    factors: Mapping[str, Array] = field(default_factory=dict)
    """What each tensor's channels have been divided by since they were observed."""

    def sample(self, names: Sequence[str]) -> Sample:
        """Of these tensors together."""
        parts = [self.tensors[name].divided(self.factors.get(name, np.float32(1))) for name in names]
        return parts[0] if len(parts) == 1 else Sample.merge(parts)

    def moments(self, source: str, tensor: str) -> Moments:
        found = self.sources[source]
        if tensor not in self.factors:
            return found
        grouped = self.factors[tensor].reshape(len(found.mean), -1)
        return found.divided(np.tile(grouped, found.mean.shape[1] // grouped.shape[1]))


@dataclass(frozen=True)
class Origin:
    """Which samples of which data were observed, so that they are never used to judge the result."""

    data: str
    seed: int
    samples: tuple[int, ...]
    keys: tuple[int, ...] | None = None
    """Of their content, which finds them in edited data. Version 1 files have none."""


@dataclass(frozen=True, eq=False)
class Calibrated:
    statistics: Statistics
    origins: tuple[Origin, ...]
    unseen: Sequence[Batch] = ()
    """Calibration batches that the statistics did not see. Plans are tried on these: GPTQ fits the others."""
    answers: Sequence[Tensors] = ()
    """The float model's decisions on those others, if the pass was made. They are not saved."""

    @property
    def samples(self) -> int:
        return sum(len(origin.samples) for origin in self.origins)
